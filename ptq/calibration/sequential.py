"""Measures, layer by layer, how a quantized model's activations drift from the float model's."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.calibration.calibrator import activations, running_the_float_model
from ptq.calibration.decode_only import extended
from ptq.calibration.drift import Drift, DriftSums
from ptq.data import Samples
from ptq.files import Scratch
from ptq.formats import read_model, save_model
from ptq.graph import Array, Model, Operator, Tensor
from ptq.graph.segments import Segment, Walk, WalkStep, as_model
from ptq.isolation import isolated
from ptq.ops import Weights
from ptq.ops.weights import Patches
from ptq.progress import listening
from ptq.runtime.activations import ActivationCache, Call, Runner, fed_states
from ptq.threads import CORES

_BATCH_ROWS = 1024
_LOUD = 4
"""A row counts at most as one of this many times the median size."""


class Tap(NamedTuple):
    """Where one subgraph feeds the layer, by the names that segments give to tensors."""

    input: str
    patches: Patches
    residual: str | None = None
    outputs: int = 0
    """The width of the residual stream."""


Taps = Mapping[int, Tap]
_Operands = Mapping[int, Tensor]
"""Float constants for an operator to read, by the positions of its inputs."""


class ModelStream(NamedTuple):
    """Segments of the float or of the quantized model, and the activations that they run on."""

    segments: Path
    cache: ActivationCache


def observe_drift(
    streams: Sequence[ModelStream],
    stored: Sequence[str],
    taps: Mapping[int, Tap],
    matrix: Array | None,
    threads: int,
) -> Iterator[Drift]:
    """Measures the drift, in a child process. Without `matrix`, the weights are the identity."""
    sums, half = DriftSums(of_inputs=matrix is None), 1
    waiting: tuple[list[list[Array]], ...] = [], []

    def add(half: int) -> None:
        if waiting[half]:
            sums.add(half, *_joined(waiting[half], matrix, next(iter(taps.values())).patches))
            waiting[half].clear()

    with np.errstate(all="ignore"):
        for exact, rounded in zip(*(_run(each, stored, threads) for each in streams), strict=True):
            half ^= exact.is_first
            if tap := taps.get(exact.subgraph):
                for piece in _pieces(tap, exact.values, rounded.values):
                    sums.drift.variation.add(piece[0])
                    waiting[half].append(piece)
                    if sum(each[0].shape[1] for each in waiting[half]) >= _BATCH_ROWS:
                        add(half)
        add(0)
        add(1)
        yield sums.total()


def _run(stream: ModelStream, stored: Sequence[str], threads: int) -> Iterator[Call]:
    from ptq.runtime.litert import default_kernels

    model = read_model(stream.segments)
    runner = Runner(default_kernels(model, threads))
    kept = {int(e.key or 0): [n for n in stored if n in e.outputs] for e in model.entries}
    passage: list[Call] = []
    for call in map(runner.run, stream.cache):
        if call.is_first:
            stream.cache.put(*passage)
            passage.clear()
        passage.append(call.only(kept[call.subgraph]))
        yield call
    stream.cache.put(*passage)


def _pieces(
    tap: Tap, exact: Mapping[str, Array], rounded: Mapping[str, Array]
) -> Iterator[list[Array]]:
    """Rows of the input and of its error, then any of the residual stream and of its error."""
    x, patches, start = rounded[tap.input], tap.patches, 0
    residuals = []
    if tap.residual:
        stream = exact[tap.residual]
        shape = -1, patches.groups, tap.outputs // patches.groups
        residuals = [
            r.reshape(shape).swapaxes(0, 1) for r in (stream, stream - rounded[tap.residual])
        ]
    for rows, errors in zip(patches.pieces(x), patches.pieces(exact[tap.input] - x), strict=True):
        part = slice(start, start := start + rows.shape[1])
        yield [rows, errors, *(each[:, part] for each in residuals)]


def _joined(
    pieces: list[list[Array]], matrix: Array | None, patches: Patches
) -> tuple[Array, Array]:
    """The rows of some pieces, and their errors."""
    columns = zip(*pieces, strict=True)
    rows, errors, *residuals = pieces[0] if len(pieces) == 1 else map(np.hstack, columns)
    if matrix is not None:
        errors = errors @ matrix.swapaxes(1, 2)
    if residuals:
        # What is added may be a mask, whose infinities have no error.
        stream, stream_errors = (np.where(np.isfinite(each), each, 0) for each in residuals)
        errors += stream_errors
        if patches == Patches(patches.depth):
            # A transformer has a few huge tokens, which would take over the sums. Its norms
            # divide them by their size, so their errors count no more than those of others.
            sizes = np.maximum(_excess(rows), _excess(stream))
            rows, errors = rows / sizes, errors / sizes
    return rows, errors


def _excess(rows: Array) -> Array:
    sizes = np.sqrt(np.einsum("gni,gni->gn", rows, rows))[..., None]
    return np.asarray(np.maximum(sizes / (_LOUD * np.median(sizes) or np.inf), 1))


class Streams:
    """Runs the float model beside a copy with rounded weights. Both compute in float."""

    def __init__(self, model: Model, samples: Samples, layers: Sequence[Operator]) -> None:
        """Neither stream goes past one of the `layers` for good until it is settled."""
        self._order = {op: position for position, op in enumerate(model.operators)}
        model, self._stand_ins, decode = extended(model, samples)
        samples = samples if decode is None else samples.until(decode, 0)
        fed = {model.subgraphs.index(model.entries[entry].subgraph) for entry in samples.entries}
        self._walk = Walk(model, fed, fed_states(model, samples))
        rounded = {each.op for op in layers for each in self._stand_ins[op]}
        self._waiting = {
            number: [each for each in enumerate(graph.operators) if each[1] in rounded]
            for number, graph in enumerate(model.subgraphs)
            if number in fed
        }
        """In each subgraph, the layers from the first unsettled one on, with their places."""
        self._caches = [activations(model, samples, is_exact=False) for _ in range(2)]
        self._settled: dict[Operator, _Operands] = {}
        self._last: tuple[Taps, Callable[[], Drift]] | None = None
        self._to_run: deque[tuple[WalkStep, Model]] = deque()

    def settle(self, op: Operator, constants: _Operands) -> None:
        self._settled |= {each.op: constants for each in self._stand_ins[op]}

    def drift(self, readers: Sequence[Weights]) -> Callable[[], Drift]:
        """Measures, when called, the drift of a matrix that each subgraph reads at most once."""
        first, residuals = readers[0], [self._residual(weights) for weights in readers]
        taps: dict[int, Tap] = {}
        watched: dict[int, list[Tensor]] = {}
        for weights, residual in zip(readers, residuals, strict=True):
            assert weights.input and weights.patches
            old = [weights.input, residual] if residual and all(residuals) else [weights.input]
            for number, _, tensors in self._stand_ins[weights.op]:
                if number in watched and watched[number][0].size > tensors[weights.input].size:
                    continue
                watched[number] = [tensors[tensor] for tensor in old]
                x, *added = (self._walk.cuts[number].names[t] for t in watched[number])
                tap = Tap(x, weights.patches)
                taps[number] = Tap(x, tap.patches, added[0], weights.channels) if added else tap

        def matrix() -> Array:
            return first.matrix(first.tensor.stored())

        # The errors of the inputs serve all layers that read them. Those of few outputs cost less.
        if not self._last or self._last[0] != taps:
            self._last, run = None, self._planned(watched)
            patches = taps[min(taps)].patches
            if all(residuals) or 2 * first.channels < patches.groups * patches.width:
                return cache(lambda: run(taps, matrix()))
            self._last = taps, cache(lambda: run(taps, None))
        return self._last[1]

    def _residual(self, weights: Weights) -> Tensor | None:
        """What the layer's output is added to, if that is computed first."""
        op, [output] = weights.op, weights.op.outputs
        if op.fused != "NONE" or [reader.kind for reader in output.readers] != ["ADD"]:
            return None
        for other in output.readers[0].operands:
            is_earlier = not other.producer or self._order[other.producer] < self._order[op]
            if is_earlier and not other.is_constant and _extents(other) == _extents(output):
                return None if weights.patches and weights.patches.upsamples else other
        return None

    def _planned(
        self, watched: Mapping[int, list[Tensor]]
    ) -> Callable[[Taps, Array | None], Drift]:
        """Queues a step. It runs even if nothing is measured, to keep results bit-exact."""
        for number, ops in self._waiting.items():
            self._waiting[number] = list(dropwhile(lambda each: each[1] in self._settled, ops))
        limits = {number: ops[0][0] for number, ops in self._waiting.items() if ops}
        step = self._walk.step(watched, limits)
        self._to_run.append((step, self._quantized(step.segments)))

        def run(taps: Taps, matrix: Array | None) -> Drift:
            while self._to_run[0][0] is not step:
                self._run_next({}, None)
            return self._run_next(taps, matrix)

        return run

    def _run_next(self, taps: Taps, matrix: Array | None) -> Drift:
        (step, quantized), scratch = self._to_run.popleft(), Scratch()
        streams: list[ModelStream] = []
        for model, values in zip((as_model(*step.segments), quantized), self._caches, strict=True):
            with listening(None):
                save_model(model, path := scratch.path / f"{len(streams)}.tflite")
            streams.append(ModelStream(path, values.feeding(model)))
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
