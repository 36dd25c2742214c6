"""The protocol that all backends follow, their names, and outputs fed back as inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol, TypeVar

import numpy as np

from ptq.data import Data, Sample, Samples, load_samples
from ptq.errors import DataError, Error, ModelError, listing, suggestion
from ptq.files import Scratch
from ptq.formats import model_bytes, read_model
from ptq.graph import Array, Model
from ptq.graph.segments import feedback_problems
from ptq.isolation import RuntimeFailure, isolated
from ptq.ops.recurrent import is_beyond_litert
from ptq.threads import CORES

Key = TypeVar("Key")

BACKENDS = {
    "litert": "ptq.runtime.litert:default_kernels",
    "litert-ref": "ptq.runtime.litert:reference_kernels",
    "tflite-micro": "ptq.runtime.micro:Micro",
    "numpy": "ptq.reference.interpreter:like_litert",
    "numpy-micro": "ptq.reference.interpreter:like_micro",
}
"""By name, the function that opens a model with some threads. It is imported when it is used."""
_MAPPED = "ptq.runtime.litert:mapped_kernels"


class Backend(Protocol):
    model: Model

    def run(self, entry: int, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """Calls `model.entries[entry]` on stored values. The result lasts until the next call."""

    def reset(self) -> None:
        """Clears the state tensors of recurrent operators."""


class LazyArrays(Mapping[Key, Array]):
    """Arrays that stay in the runtime until they are asked for."""

    def __init__(self, keys: Collection[Key], fetch: Callable[[Key], Array]) -> None:
        self._keys, self._fetch = keys, fetch

    def __getitem__(self, key: Key) -> Array:
        if key not in self._keys:
            raise KeyError(key)
        return self._fetch(key)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@contextmanager
def refusals() -> Iterator[None]:
    """Turns a native runtime's errors into RuntimeFailure. Wrap only the calls into it."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise RuntimeFailure(str(error)) from None


def backend_for(model: Model) -> str:
    """The backend that can run a model: LiteRT, else TFLite Micro, else its numpy reference."""
    if not any(map(is_beyond_litert, model.operators)):
        return "litert"
    [entry, *others] = model.entries
    is_fixed = all(-1 not in tensor.open_shape for tensor in entry.inputs.values())
    if is_fixed and not others and entry.subgraph is model.subgraphs[0]:
        with suppress(Error):  # Its package may be missing, or it may lack another operator.
            list(isolated(_load, "tflite-micro", model.path or model_bytes(model)))
            return "tflite-micro"
    return "numpy-micro"


def _load(name: str, model: Path | bytes) -> tuple[()]:
    open_backend(name, read_model(model))
    return ()


def open_backend(name: str | None, model: Model, threads: int = CORES) -> Backend:
    """Loads a model in this process. A runtime can abort it, so call this under `isolated`.

    Without a name, it takes LiteRT's kernels that need the least memory.
    Where `model.path` is set, that file must hold the model as it is now.
    """
    if name is not None and name not in BACKENDS:
        raise Error(f"unknown backend {name!r}; {suggestion(name, BACKENDS)}")
    backend: Backend = resolve_name(BACKENDS[name] if name else _MAPPED)(model, threads)
    return backend


def run_real(backend: Backend, entry: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Runs one sample from real values to real values. State carries over, as in a stream."""
    signature = backend.model.entries[entry]
    found = backend.run(entry, signature.encoded(inputs))
    return {name: tensor.form.decode(found[name]) for name, tensor in signature.outputs.items()}


class Feedback:
    """Feeds a model's outputs back to its state inputs, from one sample to the next."""

    def __init__(self, samples: Samples) -> None:
        self._pairs, self._values = samples.feedback, dict[str, Array]()

    @property
    def outputs(self) -> Iterable[str]:
        return self._pairs.values()

    def inputs(self, sample: Sample) -> dict[str, Array]:
        return {name: self._values.get(name, values) for name, values in sample.inputs.items()}

    def keep(self, outputs: Mapping[str, Array]) -> None:
        for name, output in self._pairs.items():
            if output in outputs:
                self._values[name] = np.array(outputs[output])


def load_stream(
    data: Data, model: Model, state: Mapping[str, str], backend: str = "litert"
) -> Samples:
    """Loads samples, and fills in the inputs that `state` names by running the model from zeros.

    Whatever takes one sample at a time, as calibration does, then sees the values of the loop.
    """
    if not state:
        return load_samples(data, model)
    if problems := list(feedback_problems(model, state)):
        raise DataError(listing("the state is named wrongly", problems))
    entries = [
        replace(entry, inputs={name: t for name, t in entry.inputs.items() if name not in state})
        for entry in model.entries
    ]
    samples = replace(load_samples(data, replace(model, signatures=entries)), feedback=state)
    scratch = Scratch()
    if (path := model.path) is None:
        assert model.source is not None
        path = scratch.put("model.tflite", model.source.read().data)
    try:
        whole = Samples.spool(isolated(_with_state, path, backend, samples))
        return replace(whole, feedback=state, origin=samples.origin)
    except RuntimeFailure as failure:
        raise ModelError(f"the model does not run on {backend}: {failure}") from None


def _with_state(path: Path, backend: str, samples: Samples) -> Iterator[Sample]:
    runner, loop = open_backend(backend, read_model(path), 1), Feedback(samples)
    for sample in samples:
        zeros = {
            name: tensor.form.decode(tensor.form.encode(np.zeros(tensor.shape, np.float32)))
            for name, tensor in runner.model.entries[sample.entry].inputs.items()
            if name in samples.feedback
        }
        inputs = loop.inputs(sample._replace(inputs=sample.inputs | zeros))
        loop.keep(run_real(runner, sample.entry, inputs))
        yield sample._replace(inputs=inputs)
