"""Follows one output of both models through the samples."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ptq.graph import Array
from ptq.text import counted
from ptq.validation.metrics import MAX_DB, ErrorSums, OutputError, ranks

FINE_DB = 15
"""From here on, an output's SNR looks good enough to hide collapsed columns."""
LEAST_ROWS = 8
"""Fewer values than this say nothing about a column's spread."""


class OutputTally:
    def __init__(self, signature: str | None, name: str) -> None:
        self.signature, self.name = signature, name
        self._sums = ErrorSums()
        self._hits: Counter[str] = Counter()
        self._tries: Counter[str] = Counter()
        self._samples: Counter[str] = Counter()
        self._columns: dict[int, _Columns] | None = None
        self._is_distribution = True

    def add(self, want: Array, got: Array) -> None:
        if want.shape != got.shape:
            self._samples[_RESIZED] += want.size != got.size
            want, got = _on_one_shape(want, got)
        if want.dtype.kind not in "fc":
            self._count("equal_values", want == got)
        elif want.dtype.kind == "f" and want.size and want.ndim and want.shape[-1] > 1:
            places = ranks(want, got)
            self._count("top1_agreement", places < 1)
            if want.shape[-1] > 3:
                self._count("top3_agreement", places < 3)
        if want.dtype.kind not in "fcbiu":
            return
        want, got = _reals(want), _reals(got)
        if not (is_finite := np.isfinite(want) & np.isfinite(got)).all():
            self._samples[_BROKEN] += bool((~np.isfinite(got) & (want != got)).any())
            self._samples[_SATURATED] += bool((np.isinf(want) & np.isfinite(got)).any())
            want, got = np.where(is_finite, want, 0), np.where(is_finite, got, 0)
        self._sums.add(want, got)
        self._add_columns(want, got)

    def error(self) -> OutputError:
        is_broken = self._samples[_BROKEN] > 0
        return OutputError(
            signature=self.signature,
            name=self.name,
            snr_db=-MAX_DB if is_broken else self._sums.snr_db,
            cosine=0 if is_broken else self._sums.cosine,
            max_error=float(np.finfo(np.float32).max) if is_broken else self._sums.max_error,
            **{key: 100 * self._hits[key] / tries for key, tries in self._tries.items() if tries},
        )

    def warnings(self) -> list[str]:
        found = [text.format(counted(n, "sample")) for text, n in self._samples.items() if n]
        # Classes that no sample shows are rightly 0 in a quantized distribution.
        if self._columns and not self._is_distribution and self._sums.snr_db >= FINE_DB:
            narrowest_first = sorted(self._columns.values(), key=lambda columns: columns.size)
            found += [text for columns in narrowest_first if (text := columns.collapse())][:1]
        return [f"the output {self.name!r} {text}" for text in found]

    def _count(self, figure: str, hits: Array) -> None:
        self._hits[figure] += int(np.sum(hits))
        self._tries[figure] += np.size(hits)

    def _add_columns(self, want: Array, got: Array) -> None:
        if self._columns is None:
            self._columns = {i: _Columns(i, n) for i, n in enumerate(want.shape) if n > 1}
        self._columns = {
            i: c for i, c in self._columns.items() if want.shape[i : i + 1] == (c.size,)
        }
        for columns in self._columns.values():
            columns.add(want, got)
        if self._is_distribution and self._columns:
            self._is_distribution = bool((want >= 0).all()) and np.allclose(want.sum(-1), 1, 0.01)


_RESIZED = "has another size than the float model's for {}; missing values count as 0"
_BROKEN = "holds NaN or infinity for {}, unlike the float model's; keep more operators in float"
_SATURATED = "is finite where the float model's is infinite for {}; those values are left out"


class _Columns:
    """Sums for each index along one axis. Detectors put their scores on either of the last two."""

    def __init__(self, axis: int, size: int) -> None:
        self.axis, self.size, self._rows = axis, size, 0
        self._total, self._signal, self._noise = np.zeros((3, size))

    def add(self, want: Array, got: Array) -> None:
        axes, error = list(range(want.ndim)), got - want
        self._rows += want.size // self.size
        self._total += np.einsum(want, axes, [self.axis])
        self._signal += np.einsum(want, axes, want, axes, [self.axis])
        self._noise += np.einsum(error, axes, error, axes, [self.axis])

    def collapse(self) -> str | None:
        """Names the columns that are small beside others, and vary no more than their error."""
        if self._rows < LEAST_ROWS:
            return None
        spread = self._signal - self._total**2 / self._rows
        varies = spread > 1e-9 * self._signal
        is_small = 100 * self._signal < self._signal.max()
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


def _reals(values: Array) -> Array:
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    return values.astype(np.float64)


def _on_one_shape(want: Array, got: Array) -> tuple[Array, Array]:
    if want.size == got.size:
        return want, got.reshape(want.shape)
    if want.ndim != got.ndim:
        want, got = want.ravel(), got.ravel()
    shape = np.maximum(want.shape, got.shape)
    want, got = (np.pad(v, [(0, extra) for extra in shape - v.shape]) for v in (want, got))
    return want, got
