"""Takes the samples through the float model and through a quantized one, layer by layer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import dropwhile

from ptq.calibration.calibrator import activations, running_the_float_model
from ptq.calibration.drift import Drift, Stream, Tap, observe_drift
from ptq.data import Samples
from ptq.files import Scratch
from ptq.graph import Array, Model, Operator, Tensor, save_model
from ptq.graph.segments import Segment, as_model
from ptq.graph.walk import Step, Walk
from ptq.isolation import isolated
from ptq.ops import Weights
from ptq.progress import listening
from ptq.runtime import fed_states
from ptq.threads import CORES

Taps = Mapping[int, Tap]
Constants = Mapping[int, Tensor]
"""Float constants for an operator to read, by the positions of its inputs."""


class Streams:
    """Only weights and biases differ between the two. Both compute in float."""

    def __init__(self, model: Model, samples: Samples, layers: Sequence[Operator]) -> None:
        """Neither stream goes past one of the `layers` for good until it is settled."""
        self._places = {
            op: (number, position)
            for number, graph in enumerate(model.subgraphs)
            for position, op in enumerate(graph.operators)
        }
        fed = {model.subgraphs.index(model.entries[entry].subgraph) for entry in samples.entries}
        self._walk = Walk(model, fed, fed_states(model, samples))
        self._waiting = {n: [op for op in layers if self._places[op][0] == n] for n in sorted(fed)}
        self._caches = [activations(model, samples, is_exact=False) for _ in range(2)]
        self._settled: dict[Operator, Constants] = {}
        self._last: tuple[Taps, Callable[[], Drift]] | None = None
        self._to_run: deque[tuple[Step, Model]] = deque()

    def settle(self, op: Operator, constants: Constants) -> None:
        self._settled[op] = constants

    def drift(self, readers: Sequence[Weights]) -> Callable[[], Drift]:
        """Of a matrix that each subgraph reads at most once. Nothing runs until it is called."""
        first, residuals = readers[0], [self._residual(weights) for weights in readers]
        taps, watched = {}, {}
        for weights, residual in zip(readers, residuals, strict=True):
            assert weights.input and weights.patches
            names = self._walk.cuts[number := self._places[weights.op][0]].names
            name = names[residual] if residual and all(residuals) else None
            watched[number] = [weights.input, residual] if residual and name else [weights.input]
            taps[number] = Tap(names[weights.input], weights.patches, name)

        def matrix() -> Array:
            return first.matrix(first.tensor.stored())

        # The errors of the inputs serve all layers that read them. Those of few outputs cost less.
        if not self._last or self._last[0] != taps:
            self._last, run = None, self._planned(watched)
            patches = taps[min(taps)].patches
            if all(residuals) or 2 * first.channels < patches.groups * patches.width:
                return cache(lambda: run(taps, matrix()))
            self._last = taps, cache(lambda: run(taps, None))
        of_inputs = self._last[1]
        return cache(lambda: of_inputs().through(matrix()))

    def _residual(self, weights: Weights) -> Tensor | None:
        """What the layer's output is added to, if that is computed first."""
        op, [output] = weights.op, weights.op.outputs
        is_linear = op.option("fused_activation_function", "NONE") == "NONE"
        if not is_linear or [reader.kind for reader in output.readers] != ["ADD"]:
            return None
        for other in output.readers[0].operands:
            is_earlier = not other.producer or self._places[other.producer] < self._places[op]
            if is_earlier and not other.is_constant and _extents(other) == _extents(output):
                return None if weights.patches and weights.patches.upsamples else other
        return None

    def _planned(
        self, watched: Mapping[int, list[Tensor]]
    ) -> Callable[[Taps, Array | None], Drift]:
        """The steps are the same whichever are measured, and so are the last bits of results."""
        for number, ops in self._waiting.items():
            self._waiting[number] = list(dropwhile(self._settled.__contains__, ops))
        limits = {n: self._places[ops[0]][1] for n, ops in self._waiting.items() if ops}
        step = self._walk.step(watched, limits)
        self._to_run.append((step, self._quantized(step.segments)))

        def run(taps: Taps, matrix: Array | None) -> Drift:
            while self._to_run[0][0] is not step:
                self._run_next({}, None)
            return self._run_next(taps, matrix)

        return run

    def _run_next(self, taps: Taps, matrix: Array | None) -> Drift:
        (step, quantized), scratch = self._to_run.popleft(), Scratch()
        streams: list[Stream] = []
        for model, values in zip((as_model(*step.segments), quantized), self._caches, strict=True):
            with listening(None):
                save_model(model, path := scratch.path / f"{len(streams)}.tflite")
            streams.append(Stream(path, values.feeding(model)))
        with running_the_float_model():
            [drift] = isolated(observe_drift, streams, step.stored, taps, matrix, CORES)
        for values in self._caches:
            values.discard(step.spent)
        return drift

    def _quantized(self, segments: Sequence[Segment]) -> Model:
        model = as_model(*segments)
        for segment, graph in zip(segments, model.subgraphs, strict=False):
            for op, copy in zip(segment.operators, graph.operators, strict=True):
                for position, tensor in self._settled.get(op, {}).items():
                    copy.inputs += [None] * (position + 1 - len(copy.inputs))
                    copy.inputs[position] = tensor.like(tensor.name, tensor.form, tensor.buffer)
            graph.tensors = []  # Or the float weights would be written too.
            graph.link()
        return model


def _extents(tensor: Tensor) -> list[int]:
    return [*dropwhile(lambda size: size == 1, tensor.open_shape[:-1]), *tensor.shape[-1:]]
