"""Sums up what the quantized layers before a layer give it, and how far that is off."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ptq.calibration.measures import Moments, Products
from ptq.calibration.variation import Variation
from ptq.graph import Array

_PANEL = 1024
"""How many rows of a large sum are computed at a time."""
_CONTRASTS = 512
"""How many outputs are enough to tell what chance gives."""


@dataclass
class Drift:
    """Sums over the rows x that the quantized layers before it give to a layer.

    e is the error by which the layer's float weights, on x, would miss the float model's output.
    Where that output is added to a residual stream, e includes the stream's error.
    """

    of_inputs: bool
    """e is instead the error of x itself, which serves all layers that read x."""
    moments: Moments = field(default_factory=Moments)
    products: Products = field(default_factory=Products)
    variation: Variation = field(default_factory=Variation)
    errors: Array = field(default_factory=lambda: np.zeros(()))
    """The sum of e, as [groups, outputs]."""
    correlations: Array = field(default_factory=lambda: np.zeros(()))
    """The sum of e xT, as [groups, outputs, inputs]."""
    contrasts: Array = field(default_factory=lambda: np.zeros(()))
    """For the outputs `contrasted`: how one half of the samples differs from the other in these
    sums, around its means. That is what chance alone gives."""
    contrasted: slice = field(default_factory=lambda: slice(None))
    scratch: dict[Any, Any] = field(default_factory=dict)
    """For costly results that the layers with this drift share."""


class _Half:
    def __init__(self) -> None:
        self.moments = Moments()
        self.errors: Array = np.zeros(())
        self.correlations: Array = np.zeros((), np.float32)

    def covariances(self, outputs: slice) -> Array:
        count = np.float32(self.moments.count)
        errors, mean = (each.astype(np.float32) for each in (self.errors, self.moments.mean))
        return np.asarray((self.correlations - errors[:, outputs, None] * mean[:, None]) / count)


class DriftSums:
    """Adds up a drift, from two halves of the samples."""

    def __init__(self, *, of_inputs: bool) -> None:
        self.drift, self._halves = Drift(of_inputs), (_Half(), _Half())

    def add(self, half: int, rows: Array, errors: Array) -> None:
        """Both arrays are [groups, rows, width]."""
        drift, sums, (groups, _, width) = self.drift, self._halves[half], rows.shape
        outputs = errors.shape[2]
        if not drift.products.total.size:
            drift.products.total = np.zeros((groups, width, width), np.float32)
            drift.correlations = np.zeros((groups, outputs, width), np.float32)
            drift.contrasted = slice(None, None, -(-outputs // _CONTRASTS))
        for start in range(0, width, _PANEL):
            part, products = slice(start, start + _PANEL), drift.products.total
            panel = rows[:, :, part].swapaxes(1, 2)
            products[:, part, :start] += panel @ rows[:, :, :start]
            products[:, part, part] += panel @ rows[:, :, part]
        correlations = errors.swapaxes(1, 2) @ rows
        drift.correlations += correlations
        sums.correlations = sums.correlations + correlations[:, drift.contrasted]
        sums.errors = sums.errors + errors.sum(1, dtype=np.float64)
        sums.moments.add(rows)

    def total(self) -> Drift:
        drift, (first, second) = self.drift, self._halves
        if not (halves := [half for half in self._halves if half.moments.count]):
            return drift
        products = drift.products.total
        for start in range(_PANEL, products.shape[1], _PANEL):
            part = slice(start, start + _PANEL)
            products[:, :start, part] = products[:, part, :start].swapaxes(1, 2)
        for half in halves:
            drift.moments.merge(half.moments)
        drift.errors = first.errors + second.errors
        if len(halves) == 1:  # Nothing shows that any of it holds for another sample.
            drift.contrasts = halves[0].correlations
        else:
            difference = first.covariances(drift.contrasted) - second.covariances(drift.contrasted)
            drift.contrasts = difference * (first.moments.count * second.moments.count) ** 0.5
        return drift
