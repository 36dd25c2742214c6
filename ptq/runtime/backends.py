"""The protocol that all backends follow, and their names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

from ptq.errors import Error, suggestion
from ptq.graph import Array, Model, model_bytes, read_model
from ptq.isolation import RuntimeFailure, isolated
from ptq.ops.recurrent import is_beyond_litert
from ptq.threads import CORES

BACKENDS = {
    "litert": "ptq.runtime.litert:default_kernels",
    "litert-ref": "ptq.runtime.litert:reference_kernels",
    "tflite-micro": "ptq.runtime.micro:Micro",
    "numpy": "ptq.reference.evaluator:like_litert",
    "numpy-micro": "ptq.reference.evaluator:like_micro",
}
"""Each is a function of a model and a number of threads, imported only when it is used."""
_MAPPED = "ptq.runtime.litert:mapped_kernels"


class Backend(Protocol):
    model: Model

    def run(self, entry: int, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """Calls `model.entries[entry]` on stored values. The result lasts until the next call."""

    def reset(self) -> None:
        """Clears the state tensors of recurrent operators."""


@contextmanager
def refusals() -> Iterator[None]:
    """For calls into a native runtime, so that nothing else is taken for its failure."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise RuntimeFailure(str(error)) from None


def backend_for(model: Model) -> str:
    """LiteRT, unless only TFLite Micro has the kernels; failing that too, its numpy twin."""
    if not any(map(is_beyond_litert, model.operators)):
        return "litert"
    [entry, *others] = model.entries
    is_fixed = all(-1 not in tensor.open_shape for tensor in entry.inputs.values())
    if is_fixed and not others and entry.subgraph is model.subgraphs[0]:
        with suppress(Error):  # The package is missing, or another operator.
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
