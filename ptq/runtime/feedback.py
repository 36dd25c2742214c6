"""Runs the loop that the caller of a model closes, by handing outputs back as inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ptq.data import Data, Sample, Samples, load_samples
from ptq.errors import DataError, ModelError, listing
from ptq.files import Scratch
from ptq.graph import Array, Model, read_model
from ptq.graph.states import feedback_problems
from ptq.isolation import RuntimeFailure, isolated
from ptq.runtime.backends import open_backend, run_real


class Feedback:
    """The real values that one model has handed back so far."""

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
    """The samples, with the inputs that `state` names as the model makes them from zeros.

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
        (path := scratch.path / "model.tflite").write_bytes(model.source.read().data)
    try:
        return replace(Samples.spool(isolated(_with_state, path, backend, samples)), feedback=state)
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
