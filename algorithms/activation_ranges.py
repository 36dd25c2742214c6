"""Ranges for activations that clip rare values to resolve the common ones better."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ptq.plugin import Array, DType, Histogram
from ptq.recipe import ActivationSettings

Limits = tuple[float, float]

_FRACTIONS = np.geomspace(1, 1 / 32, 96)
_LEAST_GAIN = 0.97
"""A narrower range must cut the cost to this share, since the samples are only samples."""


def select(
    histogram: Histogram, low: float, high: float, dtype: DType, settings: ActivationSettings
) -> Limits:
    """A range within the true extremes, `low` and `high`."""
    if settings.range == "percentile":
        return _percentile(histogram, low, high, settings.percentile)
    used = np.flatnonzero(histogram.counts)
    if not used.size:
        return low, high
    bins = slice(used[0], used[-1] + 1)
    centres = ((histogram.edges[:-1] + histogram.edges[1:]) / 2)[bins].clip(low, high)
    counts = histogram.counts[bins].astype(np.float64)
    cost = {"mse": _squared_error, "entropy": _divergence}[settings.range](centres, counts, dtype)
    return _search(cost, min(low, 0), max(high, 0))


def _percentile(histogram: Histogram, low: float, high: float, percent: float) -> Limits:
    counts = histogram.counts.copy()
    counts[len(counts) // 2] += histogram.zeros
    below = np.concatenate([[0], np.cumsum(counts)])
    spared = below[-1] * (1 - percent / 100)
    first = np.searchsorted(below, spared, "right") - 1
    last = np.searchsorted(below, below[-1] - spared, "left")
    limits = max(low, float(histogram.edges[first])), min(high, float(histogram.edges[last]))
    # Where nearly everything is 0, the rest is all that there is to keep.
    return limits if last - first > 2 else (low, high)


Cost = Callable[[Array, Array], Array]
"""Of each pair of a lower and an upper limit."""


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


def _steps(lows: Array, highs: Array, dtype: DType) -> Array:
    span = 2 * np.maximum(-lows, highs) if dtype is DType.INT16 else highs - lows
    return np.asarray(span / (2**dtype.bits - 1))


def _squared_error(centres: Array, counts: Array, dtype: DType) -> Cost:
    """Rounding noise within the range, and the distance to it outside."""
    sums = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]

    def beyond(limit: Array, start: Array | int, stop: Array | int) -> Array:
        count, first, second = (total[stop] - total[start] for total in sums)
        return np.asarray(np.maximum(second - 2 * limit * first + limit**2 * count, 0))

    def cost(lows: Array, highs: Array) -> Array:
        first, last = np.searchsorted(centres, lows), np.searchsorted(centres, highs, "right")
        noise = (sums[0][last] - sums[0][first]) * _steps(lows, highs, dtype) ** 2 / 12
        return np.asarray(noise + beyond(lows, 0, first) + beyond(highs, last, -1))

    return cost


def _divergence(centres: Array, counts: Array, dtype: DType) -> Cost:
    """Kullback-Leibler, from the clipped distribution to what its levels can tell of it."""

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
        return np.array(list(map(of_range, lows, highs, _steps(lows, highs, dtype))))

    return cost
