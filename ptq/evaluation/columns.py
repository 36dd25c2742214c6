"""The columns of an output: small ones can be lost while the whole looks fine."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ptq.graph import Array

LEAST_ROWS = 8
"""Fewer values than this say nothing about a column."""
_BAND = 100
"""Columns whose energies lie within this factor are judged together."""
_GAP = 30
_LEAST_SHARE = 1 / 16


class Band(NamedTuple):
    axis: int
    members: Array
    """A flag for each index along the axis."""

    def of(self, values: Array) -> Array:
        return values.compress(self.members, self.axis)


class Columns:
    """Sums for each index along each axis. Detectors put their scores on either of the last two."""

    def __init__(self) -> None:
        self._axes: dict[int, _Axis] | None = None
        self._are_shares = self._is_distribution = True

    def add(self, want: Array, got: Array) -> None:
        """Takes finite values of equal shape."""
        if self._axes is None:
            self._axes = {i: _Axis(i, n) for i, n in enumerate(want.shape) if n > 1}
        self._axes = {i: a for i, a in self._axes.items() if want.shape[i : i + 1] == (a.size,)}
        if self._axes:
            error, used = got - want, (want != 0).astype(np.float64)
            for axis in self._axes.values():
                axis.add(want, error, used)
            self._are_shares &= bool(want.min(initial=0) >= 0 and want.max(initial=0) <= 1.0001)
            self._is_distribution &= self._are_shares and np.allclose(want.sum(-1), 1, 0.01)

    def bands(self) -> list[tuple[Band, float, float]]:
        """The columns that are small beside others, by size, each with its signal and its noise.

        Probabilities are left out: a class that no sample shows is rightly 0 when it is rounded.
        """
        axes = () if self._are_shares else (self._axes or {}).values()
        return [band for axis in axes for band in axis.bands()]

    def collapse(self) -> str | None:
        axes = () if self._is_distribution else (self._axes or {}).values()
        texts = (axis.collapse() for axis in sorted(axes, key=lambda axis: axis.size))
        return next(filter(None, texts), None)


class _Axis:
    def __init__(self, axis: int, size: int) -> None:
        self.axis, self.size, self._rows = axis, size, 0
        self._total, self._signal, self._noise, self._used = np.zeros((4, size))

    def add(self, want: Array, error: Array, used: Array) -> None:
        axes = list(range(want.ndim))
        self._rows += want.size // self.size
        self._total += np.einsum(want, axes, [self.axis])
        self._used += np.einsum(used, axes, [self.axis])
        self._signal += np.einsum(want, axes, want, axes, [self.axis])
        self._noise += np.einsum(error, axes, error, axes, [self.axis])

    def bands(self) -> list[tuple[Band, float, float]]:
        if self._rows < LEAST_ROWS or not self._signal.any():
            return []
        with np.errstate(divide="ignore"):
            depths = np.floor(np.log(self._signal.max() / self._signal) / np.log(_BAND))
        # A column that is mostly 0 is rare, not small; and below float32's digits it is noise.
        depths[(2 * self._used < self._rows) | (depths > 6)] = 0
        return [
            (Band(self.axis, members), self._signal[members].sum(), self._noise[members].sum())
            for depth in np.unique(depths[depths > 0])
            if self._stands_apart(members := depths == depth, depth)
        ]

    def _stands_apart(self, members: Array, depth: float) -> bool:
        """Among many columns of one kind, a few are small by chance."""
        largest = self._signal[members].max()
        has_gap = self._signal[self._signal > largest].min() >= _GAP * largest
        return bool(has_gap or (depth > 1 and members.mean() >= _LEAST_SHARE))

    def collapse(self) -> str | None:
        """Names the columns that are small beside others, and vary no more than their error."""
        if self._rows < LEAST_ROWS:
            return None
        spread = self._signal - self._total**2 / self._rows
        varies = spread > 1e-9 * self._signal
        is_small = _BAND * self._signal < self._signal.max()
        is_lost = varies & (self._noise > spread / 2) & is_small
        if not (lost := np.flatnonzero(is_lost)).size:
            return None
        return (
            f"looks fine as a whole, but {lost.size} of its {self.size} columns on axis "
            f"{self.axis} have collapsed ({_runs(lost)}): they are too small for a scale that they "
            "share with larger ones; make them an output of their own, or give the operators that "
            "join them int16 activations or mode float"
        )


def _runs(indices: Array) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]} to {run[-1]}" if run.size > 1 else str(run[0]) for run in runs[:6]]
    return ", ".join(texts + ["..."] * (len(runs) > 6))
