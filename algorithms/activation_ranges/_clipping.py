"""What the methods share that clip rare values, to resolve the common ones better."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from ptq.plugin import (
    ActivationRange,
    Array,
    Context,
    DType,
    Histogram,
    Layer,
    Measure,
    Range,
    Request,
    Tensor,
)

Limits = tuple[float, float]
Cost = Callable[[Array, Array], Array]
"""Of each pair of a lower and an upper limit."""

_FRACTIONS = np.geomspace(1, 1 / 32, 96)
_LEAST_GAIN = 0.97
"""A narrower range must cut the cost to this share, since the samples are only samples."""


class Clipping(ActivationRange):
    def requests(self, tensor: Tensor, layer: Layer) -> Iterator[Request[Measure]]:
        yield Request(Histogram, tensor)

    def limits(self, tensor: Tensor, layer: Layer, context: Context) -> Limits:
        low, high = context.measurements[Request(Range, tensor)].limits
        if not low < high:
            return low, high
        return self.clipped(context.measurements[Request(Histogram, tensor)], low, high, layer)

    @abstractmethod
    def clipped(self, histogram: Histogram, low: float, high: float, layer: Layer) -> Limits:
        """A range within the true extremes, `low` and `high`."""


class Search(Clipping):
    def clipped(self, histogram: Histogram, low: float, high: float, layer: Layer) -> Limits:
        used, dtype = np.flatnonzero(histogram.counts), layer.precision.activations
        if not used.size or dtype is None:
            return low, high
        bins = slice(used[0], used[-1] + 1)
        centres = ((histogram.edges[:-1] + histogram.edges[1:]) / 2)[bins].clip(low, high)
        cost = self.cost(centres, histogram.counts[bins].astype(np.float64), dtype)
        return _search(cost, min(low, 0), max(high, 0))

    @abstractmethod
    def cost(self, centres: Array, counts: Array, dtype: DType) -> Cost: ...


def _search(cost: Cost, low: float, high: float) -> Limits:
    """Narrows one end at a time, after both together."""
    best = np.array([low, high])
    widest = least = cost(best[:1], best[1:])[0]
    for moves_low, moves_high in ((True, True), (True, False), (False, True), (True, False)):
        lows = low * _FRACTIONS if moves_low else np.full_like(_FRACTIONS, best[0])
        highs = high * _FRACTIONS if moves_high else np.full_like(_FRACTIONS, best[1])
        costs = cost(lows, highs)
        if costs[at := costs.argmin()] < least:
            least, best = costs[at], np.array([lows[at], highs[at]])
    return (float(best[0]), float(best[1])) if least < _LEAST_GAIN * widest else (low, high)


def steps(lows: Array, highs: Array, dtype: DType) -> Array:
    span = 2 * np.maximum(-lows, highs) if dtype is DType.INT16 else highs - lows
    return np.asarray(span / (2**dtype.bits - 1))
