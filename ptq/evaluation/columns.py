"""The columns of an output: small ones, and those with an offset, can be lost while the whole
looks fine."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.evaluation.metrics import decibels
from ptq.graph import Array

LEAST_ROWS = 8
"""Fewer values than this say nothing about a column."""
_BAND = 100
"""Columns whose energies lie within this factor are judged together."""
_GAP = 30
_LEAST_SHARE = 1 / 16
_MOST_QUANTITIES = 64
"""Up to so many columns are quantities with an offset each. More are one pattern, as a spectrum."""
_CONSTANT = 1e-11
"""A column that varies by less of its energy shows only the rounding of float32."""


class Columns:
    """Sums for each index along each axis. Detectors put their scores on either of the last two."""

    def __init__(self) -> None:
        self._axes: dict[int, _Axis] | None = None
        self._whole = _Axis(0, 1)
        self._last_axis = -1
        self._are_shares = True

    def add(self, want: Array, got: Array) -> None:
        """Takes finite values of equal shape."""
        if self._axes is None:
            self._axes = {i: _Axis(i, n) for i, n in enumerate(want.shape) if n > 1}
            self._last_axis = want.ndim - 1
        self._axes = {i: a for i, a in self._axes.items() if want.shape[i : i + 1] == (a.size,)}
        error, used = got - want, (want != 0).astype(np.float64)
        for axis in self._axes.values():
            axis.add(want, error, used)
        self._whole.add(*(values.reshape(1, -1) for values in (want, error, used)))
        self._are_shares &= bool(want.min(initial=0) >= 0 and want.max(initial=0) <= 1.0001)

    def small_snr_db(self) -> float | None:
        """The SNR of the worst set of columns that are small beside the others.

        Probabilities are left out: a class that no sample shows is rightly 0 when it is rounded.
        """
        axes = () if self._are_shares else (self._axes or {}).values()
        return min((snr for axis in axes for snr in axis.small_snrs(axis.signal)), default=None)

    def variation_snr_db(self) -> float | None:
        """The SNR with the offset taken out of the signal, also in columns that vary little."""
        axis = (self._axes or {}).get(self._last_axis, self._whole)
        axis = axis if axis.size <= _MOST_QUANTITIES else self._whole
        if axis.rows < LEAST_ROWS:
            return None
        spread = axis.signal - axis.total**2 / axis.rows
        spread[spread <= _CONSTANT * axis.signal] = 0
        if not spread.any():
            return None
        return min([decibels(spread.sum(), axis.noise.sum()), *axis.small_snrs(spread)])


class _Axis:
    def __init__(self, axis: int, size: int) -> None:
        self.axis, self.size, self.rows = axis, size, 0
        self.total, self.signal, self.noise, self._used = (np.zeros(size) for _ in range(4))

    def add(self, want: Array, error: Array, used: Array) -> None:
        axes = list(range(want.ndim))
        self.rows += want.size // self.size
        self.total += np.einsum(want, axes, [self.axis])
        self._used += np.einsum(used, axes, [self.axis])
        self.signal += np.einsum(want, axes, want, axes, [self.axis])
        self.noise += np.einsum(error, axes, error, axes, [self.axis])

    def small_snrs(self, signal: Array) -> Iterator[float]:
        """The SNR of each band of columns whose `signal` is small and stands apart."""
        if self.rows < LEAST_ROWS or not signal.any():
            return
        with np.errstate(divide="ignore"):
            depths = np.floor(np.log(signal.max() / signal) / np.log(_BAND))
        # A column that is mostly 0 is rare, not small; and below float32's digits it is noise.
        depths[(2 * self._used < self.rows) | (depths > 6)] = 0
        for depth in np.unique(depths[depths > 0]):
            if _stands_apart(signal, members := depths == depth, depth):
                yield decibels(signal[members].sum(), self.noise[members].sum())


def _stands_apart(signal: Array, members: Array, depth: float) -> bool:
    """Among many columns of one kind, a few are small by chance."""
    largest = signal[members].max()
    has_gap = signal[signal > largest].min() >= _GAP * largest
    return bool(has_gap or (depth > 1 and members.mean() >= _LEAST_SHARE))
