"""Methods that choose the range of an activation: its extremes, or less to resolve it better."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from math import sqrt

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
    Reaches,
    Request,
    Tensor,
    gate_of,
    may_hold_tokens,
)

from .tails import span_of

PLUGINS = {
    "minmax": ":MinMaxLimits",
    "percentile": ":PercentileLimits",
    "mse": ":MseLimits",
    "entropy": ":EntropyLimits",
    "tails": ":TailLimits",
}

Limits = tuple[float, float]
Cost = Callable[[Array, Array], Array]
"""Maps arrays of lower and upper limits to the cost of each pair."""
_FRACTIONS = np.geomspace(1, 1 / 32, 96)
_LEAST_GAIN = 0.97
"""A narrower range must cut the cost to this share, since a smaller gain may be chance."""
_EXCEEDING = 64
"""Of tokens, more channels may exceed a limit, since `smooth` leaves room itself."""


class MinMaxLimits(ActivationRange):
    """The measured extremes."""

    def limits(self, tensor: Tensor, layer: Layer, context: Context) -> tuple[float, float]:
        return context.measurements[Request(Range, tensor)].limits


class Clipping(ActivationRange):
    """The base of methods that clip rare values, going by a histogram."""

    def requests(self, tensor: Tensor, layer: Layer) -> Iterator[Request[Measure]]:
        yield Request(Histogram, tensor)

    def limits(self, tensor: Tensor, layer: Layer, context: Context) -> Limits:
        low, high = context.measurements[Request(Range, tensor)].limits
        if not low < high:
            return low, high
        return self.clipped(context.measurements[Request(Histogram, tensor)], low, high, layer)

    @abstractmethod
    def clipped(self, histogram: Histogram, low: float, high: float, layer: Layer) -> Limits:
        """Returns a range within the measured extremes, `low` and `high`."""


class ClippingSearch(Clipping):
    """The base of methods that search for the range with the least cost."""

    def clipped(self, histogram: Histogram, low: float, high: float, layer: Layer) -> Limits:
        used, dtype = np.flatnonzero(histogram.counts), layer.precision.activations
        if not used.size or dtype is None:
            return low, high
        bins = slice(used[0], used[-1] + 1)
        centres = ((histogram.edges[:-1] + histogram.edges[1:]) / 2)[bins].clip(low, high)
        is_symmetric = dtype is DType.INT16 or layer.settings.activations.symmetric
        steps = partial(_steps, dtype.bits, is_symmetric)
        cost = self.cost(centres, histogram.counts[bins].astype(np.float64), steps)
        return _search(cost, min(low, 0), max(high, 0))

    @abstractmethod
    def cost(self, centres: Array, counts: Array, steps: Cost) -> Cost:
        """`steps` gives the quantization step of each range."""


class PercentileLimits(Clipping):
    """The range that leaves out a given share of the values on each side."""

    def clipped(self, histogram: Histogram, low: float, high: float, layer: Layer) -> Limits:
        counts = histogram.counts.copy()
        counts[len(counts) // 2] += histogram.zeros
        below = np.concatenate([[0], np.cumsum(counts)])
        spared = below[-1] * (1 - layer.settings.activations.percentile / 100)
        first = np.searchsorted(below, spared, "right") - 1
        last = np.searchsorted(below, below[-1] - spared, "left")
        limits = max(low, float(histogram.edges[first])), min(high, float(histogram.edges[last]))
        # If nearly all values are 0, the few others must not be clipped.
        return limits if last - first > 2 else (low, high)


class MseLimits(ClippingSearch):
    """The range with the least squared error."""

    def cost(self, centres: Array, counts: Array, steps: Cost) -> Cost:
        """Adds the rounding noise inside the range and the clipping error outside it."""
        sums = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]

        def beyond(limit: Array, start: Array | int, stop: Array | int) -> Array:
            count, first, second = (total[stop] - total[start] for total in sums)
            return np.asarray(np.maximum(second - 2 * limit * first + limit**2 * count, 0))

        def cost(lows: Array, highs: Array) -> Array:
            first, last = np.searchsorted(centres, lows), np.searchsorted(centres, highs, "right")
            noise = (sums[0][last] - sums[0][first]) * steps(lows, highs) ** 2 / 12
            return np.asarray(noise + beyond(lows, 0, first) + beyond(highs, last, -1))

        return cost


class TailLimits(MseLimits):
    """The range that the channels are expected to need on samples that calibration has not seen.

    It is narrowed halfway to that of `mse`, except for a transformer's tokens. There the rare large
    values are those that matter, such as the first token's.
    """

    def requests(self, tensor: Tensor, layer: Layer) -> Iterator[Request[Measure]]:
        if not (has_tokens := may_hold_tokens(tensor)):
            yield Request(Histogram, tensor)
        # The scores of attention are the largest tensors of all, and have no channels.
        if not (has_tokens and _reaches_softmax(tensor)):
            yield Request(Reaches, tensor, is_optional=True)

    def limits(self, tensor: Tensor, layer: Layer, context: Context) -> Limits:
        low, high = context.measurements[Request(Range, tensor)].limits
        has_tokens = may_hold_tokens(tensor)
        clipped = (low, high) if has_tokens else super().limits(tensor, layer, context)
        is_layers_output = tensor in layer.op.outputs and any(w.patches for w in layer.weights)
        is_cut = is_layers_output and layer.precision.activations is DType.INT8
        gate = gate_of(tensor, context.outputs) if is_cut else None
        if (span := span_of(context.measurements.get(Request(Reaches, tensor)), gate)) is None:
            return clipped
        # Unlike rounding errors, those of clipping have one sign, and add up in later layers.
        lower, upper = (
            sqrt(narrow / wide) if narrow * wide > 0 else 1
            for narrow, wide in zip(clipped, (low, high), strict=True)
        )
        below, above = (t.limit(_EXCEEDING) if has_tokens else t.limit() for t in span.tails)
        return -below * (1 if gate else lower), above * upper


def _reaches_softmax(tensor: Tensor) -> bool:
    return any(
        op.kind == "SOFTMAX" or (op.kind == "RESHAPE" and _reaches_softmax(op.outputs[0]))
        for op in tensor.readers
    )


class EntropyLimits(ClippingSearch):
    """The range that loses the least information."""

    def cost(self, centres: Array, counts: Array, steps: Cost) -> Cost:
        """The Kullback-Leibler divergence between the clipped and the quantized distribution."""

        def of_range(low: float, high: float, step: float) -> float:
            first, last = np.searchsorted(centres, low), np.searchsorted(centres, high, "right")
            inside = counts[first:last]
            if np.count_nonzero(inside) < 2:
                return np.inf
            clipped = inside.copy()
            clipped[0] += counts[:first].sum()
            clipped[-1] += counts[last:].sum()
            levels = np.rint((centres[first:last] - low) / step).astype(int)
            used = clipped > 0
            spread = (np.bincount(levels, inside) / np.bincount(levels, used).clip(1))[levels][used]
            p, q = clipped[used] / counts.sum(), np.maximum(spread, 0.01) / counts.sum()
            return float(p @ np.log(p / q))

        def cost(lows: Array, highs: Array) -> Array:
            return np.array(list(map(of_range, lows, highs, steps(lows, highs))))

        return cost


def _search(cost: Cost, low: float, high: float) -> Limits:
    """Returns the cheapest range found by narrowing both limits together, and then each alone."""
    best = np.array([low, high])
    widest = least = cost(best[:1], best[1:])[0]
    for moves_low, moves_high in ((True, True), (True, False), (False, True), (True, False)):
        lows = low * _FRACTIONS if moves_low else np.full_like(_FRACTIONS, best[0])
        highs = high * _FRACTIONS if moves_high else np.full_like(_FRACTIONS, best[1])
        costs = cost(lows, highs)
        at = costs.argmin()
        if costs[at] < least:
            least, best = costs[at], np.array([lows[at], highs[at]])
    return (float(best[0]), float(best[1])) if least < _LEAST_GAIN * widest else (low, high)


def _steps(bits: int, is_symmetric: bool, lows: Array, highs: Array) -> Array:
    """Returns the quantization step of each range."""
    span = 2 * np.maximum(-lows, highs) if is_symmetric else highs - lows
    return np.asarray(span / (2**bits - 1))
