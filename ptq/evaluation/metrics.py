"""Figures for the error of one output, summed over samples in constant memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ptq.record import Record
from ptq.text import printable

MAX_DB = 200.0
"""Stands for no error at all, as JSON has no infinity. Its negative stands for NaN results."""
_NOTABLE_DB = 6

Values = NDArray[np.float64]
Kind = Literal["scores", "ids", "detections", "embedding", "values"]
"""What an output is. `scores` rank classes along the last axis, and `ids` are also counts."""
Task = Literal["classes", "tokens", "anchors", "probabilities", "rows", "state"]
"""What more is known of its use.

`classes` are a classifier's scores, `tokens` a language model's, and `anchors` a detector's before
it selects. `probabilities` come from a LOGISTIC, `rows` are a list whose length depends on the
values, and `state` is handed back to the model.
"""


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
    """Wherever the float model's is."""
    classes: int | None = Field(None, exclude=True)
    answers: int = Field(0, exclude=True)
    """How many rows, or values, `top1_agreement` or `equal_values` counts."""
    expected_snr_db: float | None = Field(None, exclude=True)
    """Of probabilities: what `snr_db` will be on other samples, estimated from the logits."""

    @property
    def least_snr_db(self) -> float:
        """Of the whole, or of its small columns. This is what `min_snr` is held against."""
        small = self.small_columns_snr_db
        return self.snr_db if small is None else min(self.snr_db, small)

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
