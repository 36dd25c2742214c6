"""Figures for the error of one output and of its columns, summed over samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ptq.graph import Array
from ptq.record import Record
from ptq.text import printable

MAX_DB = 200.0
"""Stands for no error at all, as JSON has no infinity. Its negative stands for NaN results."""
_NOTABLE_DB = 6

Values = NDArray[np.float64]
Kind = Literal["scores", "ids", "detections", "embedding", "values"]
"""What an output is. `scores` rank classes along the last axis, and `ids` are also counts."""
Task = Literal["classes", "tokens", "anchors", "probabilities", "rows", "state"]
"""What an output is used for, where that calls for a figure of its own.

`classes` are a classifier's scores, `tokens` a language model's, and `anchors` a detector's before
it selects. `probabilities` come from a LOGISTIC, `rows` are a list whose length depends on the
values, and `state` is handed back to the model.
"""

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


class OutputError(Record):
    """How far one output is from the float model's. A figure that does not fit it is None."""

    signature: str | None
    name: str
    kind: Kind = "values"
    snr_db: float
    small_columns_snr_db: float | None = None
    """Of the worst set of columns that are ten or more times smaller than the largest."""
    variation_snr_db: float | None = None
    """With the offset taken out of the signal; of the whole, or of its small columns."""
    end_snr_db: float | None = None
    """Of a stream: its mean signal over the error in its last quarter."""
    logits_snr_db: float | None = None
    """Of the logits behind it, with each row's mean taken out."""
    cosine: float
    max_error: float
    kl: float | None = None
    """From the float model's predictions to the quantized one's, in nats a row."""
    changed_answers: float | None = None
    """For two classes: the percent of answers that will change, estimated from their margins."""
    top1_agreement: float | None = None
    """For scores: percent of rows whose greatest value is where the float model has it."""
    top3_agreement: float | None = None
    """Percent of rows in which the float model's choice is among the three greatest values."""
    top_score_error: float | None = None
    """For a detector: the root mean square change in its highest scores, as probabilities."""
    least_cosine: float | None = None
    """For an embedding: that of the worst sample."""
    kept_neighbours: float | None = None
    """For an embedding: percent of each sample's nearest neighbours that it keeps."""
    equal_values: float | None = None
    """Percent, for outputs that are whole numbers or booleans in the float model."""
    matched_detections: float | None = None
    """Percent of both models' detections, or rows, that have a partner in the other's list."""

    task: Task | None = Field(None, exclude=True)
    is_finite: bool = Field(True, exclude=True)
    """Whether it is finite wherever the float model's is."""
    classes: int | None = Field(None, exclude=True)
    answers: int = Field(0, exclude=True)
    """How many rows, or values, `top1_agreement` or `equal_values` counts."""
    expected_snr_db: float | None = Field(None, exclude=True)
    """Of probabilities: what `snr_db` will be on other samples, estimated from the logits."""

    @property
    def least_snr_db(self) -> float:
        """The SNR of the whole or of its small columns, which `min_snr` is held against."""
        small = self.small_columns_snr_db
        return self.snr_db if small is None else min(self.snr_db, small)

    def within(self, model: str) -> OutputError:
        """The same figures, named as those of one model in a file of several."""
        return self.model_copy(update={"name": f"{model}: {self.name}"})

    def __str__(self) -> str:
        lower = {
            "small columns": self.small_columns_snr_db,
            "against its variation": self.variation_snr_db,
            "at the end": self.end_snr_db,
        }
        remarks = [
            f"{what} {value:.1f}"
            for what, value in lower.items()
            if value is not None and value < self.snr_db - _NOTABLE_DB
        ]
        figures = {
            "cosine {:.5f}": self.cosine,
            "least cosine {:.3f}": self.least_cosine,
            "largest error {:.3g}": self.max_error,
            "highest scores off by {:.3f}": self.top_score_error,
            "KL {:.4f}": self.kl,
            "top-1 agreement {:.1f}%": self.top1_agreement,
            "top-3 {:.1f}%": self.top3_agreement,
            "neighbours kept {:.1f}%": self.kept_neighbours,
            "equal values {:.1f}%": self.equal_values if self.matched_detections is None else None,
            f"{'rows' if self.task == 'rows' else 'detections'} matched {{:.1f}}%": (
                self.matched_detections
            ),
        }
        snr = f"SNR {self.snr_db:.1f} dB" + f" ({', '.join(remarks)})" * bool(remarks)
        shown = (text.format(value) for text, value in figures.items() if value is not None)
        return f"{printable(self.name)}: {', '.join([snr, *shown])}"


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies in dB, between -MAX_DB and MAX_DB."""
    if not noise:
        return MAX_DB
    if not signal or not np.isfinite(noise):
        return -MAX_DB
    return float(np.clip(10 * (np.log10(signal) - np.log10(noise)), -MAX_DB, MAX_DB))


@dataclass
class ErrorSums:
    """The sums behind the SNR and the cosine of one output."""

    signal: float = 0
    noise: float = 0
    energy: float = 0
    product: float = 0
    max_error: float = 0

    def add(self, want: Values, got: Values) -> None:
        error = got - want
        self.signal += float(np.vdot(want, want))
        self.noise += float(np.vdot(error, error))
        self.energy += float(np.vdot(got, got))
        self.product += float(np.vdot(want, got))
        self.max_error = max(self.max_error, float(np.abs(error).max(initial=0)))

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def cosine(self) -> float:
        norms = np.sqrt(self.signal) * np.sqrt(self.energy)
        return float(np.clip(self.product / norms, -1, 1)) if norms else float(not self.noise)


def ranks(want: Values, got: Values) -> NDArray[np.intp]:
    """For each row, the place from 0 that `got` gives to the choice of `want`, ties as argmax."""
    choice = want.argmax(-1, keepdims=True)
    value = np.take_along_axis(got, choice, -1)
    is_earlier = np.arange(got.shape[-1]) < choice
    return np.ravel(np.where(is_earlier, ~(got < value), ~(got <= value)).sum(-1))


class Columns:
    """Sums for each index along each axis. Detectors put their scores on either of the last two."""

    def __init__(self, *, are_one_quantity: bool = False) -> None:
        """Columns that `are_one_quantity`, as an embedding's, are never judged apart."""
        self._axes: dict[int, _Axis] | None = None
        self._are_one_quantity = are_one_quantity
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
        axes = () if self._are_shares or self._are_one_quantity else (self._axes or {}).values()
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
        small = () if self._are_one_quantity else axis.small_snrs(spread)
        return min([decibels(spread.sum(), axis.noise.sum()), *small])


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
    """Whether some columns are clearly smaller than the rest, and not just a few by chance."""
    largest = signal[members].max()
    has_gap = signal[signal > largest].min() >= _GAP * largest
    return bool(has_gap or (depth > 1 and members.mean() >= _LEAST_SHARE))
