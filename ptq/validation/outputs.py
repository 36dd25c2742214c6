"""Follows one output of both models through the samples."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ptq.graph import Array
from ptq.text import counted
from ptq.validation.columns import Columns
from ptq.validation.metrics import MAX_DB, ErrorSums, OutputError, decibels, ranks

FINE_DB = 15
"""From here on, an output's SNR looks good enough to hide collapsed columns."""


class OutputTally:
    def __init__(self, signature: str | None, name: str) -> None:
        self.signature, self.name = signature, name
        self._sums = ErrorSums()
        self._hits: Counter[str] = Counter()
        self._tries: Counter[str] = Counter()
        self._samples: Counter[str] = Counter()
        self._columns = Columns()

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
        self._columns.add(want, got)

    def error(self) -> OutputError:
        is_broken = self._samples[_BROKEN] > 0
        return OutputError(
            signature=self.signature,
            name=self.name,
            snr_db=-MAX_DB if is_broken else self._sums.snr_db,
            small_columns_snr_db=min(
                (decibels(s, n) for _, s, n in self._columns.bands()), default=None
            ),
            cosine=0 if is_broken else self._sums.cosine,
            max_error=float(np.finfo(np.float32).max) if is_broken else self._sums.max_error,
            **{key: 100 * self._hits[key] / tries for key, tries in self._tries.items() if tries},
        )

    def warnings(self) -> list[str]:
        found = [text.format(counted(n, "sample")) for text, n in self._samples.items() if n]
        if self._sums.snr_db >= FINE_DB and (text := self._columns.collapse()):
            found.append(text)
        return [f"the output {self.name!r} {text}" for text in found]

    def _count(self, figure: str, hits: Array) -> None:
        self._hits[figure] += int(np.sum(hits))
        self._tries[figure] += np.size(hits)


_RESIZED = "has another size than the float model's for {}; missing values count as 0"
_BROKEN = "holds NaN or infinity for {}, unlike the float model's; keep more operators in float"
_SATURATED = "is finite where the float model's is infinite for {}; those values are left out"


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
