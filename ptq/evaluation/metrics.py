"""Figures for the error of one output, summed over samples in constant memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ptq.record import Record
from ptq.text import printable

MAX_DB = 200.0
"""Stands for no error at all, as JSON has no infinity. Its negative stands for NaN results."""

Values = NDArray[np.float64]
Kind = Literal["scores", "ids", "detections", "values"]
"""What an output is. `scores` rank classes along the last axis, and `ids` are also counts."""


class OutputError(Record):
    signature: str | None
    name: str
    kind: Kind = "values"
    snr_db: float
    small_columns_snr_db: float | None = None
    """Of the worst set of columns that are ten or more times smaller than the largest."""
    cosine: float
    max_error: float
    top1_agreement: float | None = None
    """For scores: percent of rows whose greatest value is where the float model has it."""
    top3_agreement: float | None = None
    """Percent of rows in which the float model's choice is among the three greatest values."""
    equal_values: float | None = None
    """Percent, for outputs that are whole numbers or booleans in the float model."""
    matched_detections: float | None = None
    """Percent of both models' detections that have a partner in the other's list."""

    @property
    def least_snr_db(self) -> float:
        """Of the whole, or of its small columns. This is what `min_snr` is held against."""
        small = self.small_columns_snr_db
        return self.snr_db if small is None else min(self.snr_db, small)

    @property
    def shortfall(self) -> str:
        if self.least_snr_db < self.snr_db:
            what = f"the small columns of the output {self.name!r} are"
            return f"{what} only {self.least_snr_db:.1f} dB above their error"
        return f"the output {self.name!r} is only {self.snr_db:.1f} dB above its error"

    def __str__(self) -> str:
        small = f" (small columns {self.least_snr_db:.1f})" * (self.least_snr_db < self.snr_db - 6)
        shares = {
            "top-1 agreement": self.top1_agreement,
            "top-3": self.top3_agreement,
            "equal values": self.equal_values if self.matched_detections is None else None,
            "detections matched": self.matched_detections,
        }
        figures = [
            f"SNR {self.snr_db:.1f} dB{small}",
            f"cosine {self.cosine:.5f}",
            f"largest error {self.max_error:.3g}",
            *(f"{what} {share:.1f}%" for what, share in shares.items() if share is not None),
        ]
        return f"{printable(self.name)}: {', '.join(figures)}"


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return MAX_DB
    if not signal or not np.isfinite(noise):
        return -MAX_DB
    return float(np.clip(10 * (np.log10(signal) - np.log10(noise)), -MAX_DB, MAX_DB))


@dataclass
class ErrorSums:
    """Takes finite values of equal shape."""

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
