"""Measures how a layer's inputs differ between the float model and a partly quantized one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.calibration.measures import Moments, Products
from ptq.graph import Array, read_model
from ptq.ops.patches import Patches
from ptq.runtime import ActivationCache, Call, Runner

_BATCH_ROWS = 1024
_LOUD = 4
"""A row counts at most as one of this many times the median size."""


@dataclass
class Drift:
    """Sums over the rows x that the quantized layers before it give to a layer.

    With e, the layer's float weights would miss the float model's output. Where that output is
    added to a residual stream, e includes the stream's error.
    """

    moments: Moments = field(default_factory=Moments)
    products: Products = field(default_factory=Products)
    errors: Array = field(default_factory=lambda: np.zeros(()))
    """Of e, as [groups, outputs]."""
    correlations: Array = field(default_factory=lambda: np.zeros((), np.float32))
    """Of e xT, as [groups, outputs, inputs]."""
    contrasts: Array = field(default_factory=lambda: np.zeros((), np.float32))
    """The same around the means, with half of the rows negated: what chance alone gives."""

    def add(self, rows: Array, errors: Array) -> None:
        self.moments.add(rows)
        self.products.merge(Products(rows.swapaxes(1, 2) @ rows))
        count, half = rows.shape[1], rows.shape[1] // 2
        first, second = (
            errors[:, part].swapaxes(1, 2) @ rows[:, part]
            for part in (slice(half), slice(half, None))
        )
        weights = np.ones((2, count), np.float32)
        weights[1, half:] = -1
        # Each is the plain sum and the signed one.
        of_errors, of_rows = weights @ errors, weights @ rows
        self.errors = self.errors + of_errors[:, 0]
        self.correlations = self.correlations + (first + second)
        first -= second
        first -= of_errors.swapaxes(1, 2) @ (of_rows[:, ::-1] / count)
        self.contrasts = self.contrasts + first

    def through(self, matrix: Array) -> Drift:
        """That of a layer with these weights, if this one's were the identity."""
        if not self.moments.count:
            return self
        errors = np.einsum("goi,gi->go", matrix, self.errors)
        sums = errors, matrix @ self.correlations, matrix @ self.contrasts
        return Drift(self.moments, self.products, *sums)


class Tap(NamedTuple):
    """Where one subgraph feeds the layer, by the names that segments give to tensors."""

    input: str
    patches: Patches
    residual: str | None


class Stream(NamedTuple):
    """Segments of the float or of the quantized model, and the activations that they run on."""

    segments: Path
    cache: ActivationCache


def observe_drift(
    streams: Sequence[Stream],
    stored: Sequence[str],
    taps: Mapping[int, Tap],
    matrix: Array | None,
    threads: int,
) -> Iterator[Drift]:
    """Runs beside the runtime, in a child process. Without `matrix`, the weights are identity."""
    drift, waiting, count = Drift(), [], 0
    with np.errstate(all="ignore"):
        for exact, rounded in zip(*(_run(each, stored, threads) for each in streams), strict=True):
            if tap := taps.get(exact.subgraph):
                for piece in _pieces(tap, exact.values, rounded.values):
                    waiting.append(piece)
                    if (count := count + piece[0].shape[1]) >= _BATCH_ROWS:
                        _add(drift, waiting, matrix, tap.patches)
                        waiting, count = [], 0
        if count:
            _add(drift, waiting, matrix, next(iter(taps.values())).patches)
    yield drift


def _run(stream: Stream, stored: Sequence[str], threads: int) -> Iterator[Call]:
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
        shape = -1, patches.groups, stream.shape[-1] // patches.groups
        residuals = [
            r.reshape(shape).swapaxes(0, 1) for r in (stream, stream - rounded[tap.residual])
        ]
    for rows, errors in zip(patches.pieces(x), patches.pieces(exact[tap.input] - x), strict=True):
        part = slice(start, start := start + rows.shape[1])
        yield [rows, errors, *(each[:, part] for each in residuals)]


def _add(drift: Drift, pieces: list[list[Array]], matrix: Array | None, patches: Patches) -> None:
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
    drift.add(rows, errors)


def _excess(rows: Array) -> Array:
    sizes = np.sqrt(np.einsum("gni,gni->gn", rows, rows))[..., None]
    return np.asarray(np.maximum(sizes / (_LOUD * np.median(sizes) or np.inf), 1))
