"""Follows the outputs of both models through the samples, and measures each by what it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from ptq.evaluation.detections import Outputs
from ptq.evaluation.kinds import LOGITS, OutputKinds
from ptq.evaluation.metrics import (
    MAX_DB,
    Columns,
    ErrorSums,
    Kind,
    OutputError,
    Task,
    decibels,
    ranks,
)
from ptq.evaluation.tasks import Answers, Neighbours, TopScores
from ptq.graph import Array
from ptq.text import counted

_FLAT = 6
"""Beyond this logit a LOGISTIC is flat, and an integer one rightly spends no levels there."""
_LEAST_STREAM = 16
"""A stream with fewer samples gets no figure for its end."""

_RESIZED = "has another size than the float model's for {}; missing values count as 0"
_BROKEN = "holds NaN or infinity for {}, unlike the float model's"
_SATURATED = "is finite where the float model's is infinite for {}; those values are left out"


class EntryTally:
    """The tallies of all outputs of one signature."""

    def __init__(
        self,
        signature: str | None,
        found: OutputKinds,
        is_stream: bool = False,
        fed_back: Collection[str] = (),
    ) -> None:
        self._lists = found.lists
        tasks: dict[str, Task] = dict.fromkeys(fed_back, "state")
        tasks |= found.tasks
        self.outputs = {
            name: OutputTally(signature, name, kind, tasks.get(name), is_stream)
            for name, kind in found.kinds.items()
        }

    def add(self, number: int, want: Outputs, got: Outputs) -> None:
        """Takes outputs by name, with the logits behind them where a model has those."""
        left = {name: tally for name, tally in self.outputs.items() if name in want}
        for detections in self._lists:
            if (aligned := detections.aligned(want, got)) is None:
                continue
            for name in detections.axes:
                tally = left.pop(name)
                tally.add_error(number, aligned.want[name], aligned.got[name])
                tally.count("matched_detections", aligned.matched)
                if tally.kind == "ids":
                    tally.count("equal_values", aligned.matched)
            if count := detections.count:
                left[count].count("equal_values", want[count].ravel() == got[count].ravel())
                left.pop(count).add_error(number, want[count], aligned.got[count])
        for name, tally in left.items():
            tally.add(number, want[name], got[name])
            if (key := name + LOGITS) in want and key in got and want[key].shape == got[key].shape:
                tally.add_logits(want[key], got[key])
            elif tally.task in ("classes", "tokens") and want[name].shape == got[name].shape:
                tally.add_scores(want[name], got[name])


class OutputTally:
    def __init__(
        self,
        signature: str | None,
        name: str,
        kind: Kind = "scores",
        task: Task | None = None,
        is_stream: bool = False,
    ) -> None:
        self.signature, self.name, self.kind, self.task = signature, name, kind, task
        self.noises: dict[int, float] = {}
        """By the number of each sample, its squared error."""
        self._is_stream = is_stream
        self._sums, self._logit_sums = ErrorSums(), ErrorSums()
        self._columns = Columns(are_one_quantity=self.kind == "embedding")
        self._answers, self._are_probabilities = Answers(), True
        self._special = (
            TopScores() if task == "anchors" else Neighbours() if kind == "embedding" else None
        )
        self._hits: Counter[str] = Counter()
        self._tries: Counter[str] = Counter()
        self._samples: Counter[str] = Counter()

    def add(self, number: int, want: Array, got: Array) -> None:
        if want.shape != got.shape:
            self._samples[_RESIZED] += want.size != got.size
            want, got = _on_one_shape(want, got)
        if self.kind == "ids" or want.dtype.kind not in "fc":
            self.count("equal_values", want == got)
        elif want.dtype.kind == "f" and want.size and want.ndim and want.shape[-1] > 1:
            places = ranks(want, got)
            self.count("top1_agreement", places < 1)
            if want.shape[-1] > 3:
                self.count("top3_agreement", places < 3)
        if want.dtype.kind in "fcbiu":
            self.add_error(number, want, got)

    def add_error(self, number: int, want: Array, got: Array) -> None:
        want, got = _reals(want), _reals(got)
        is_broken = False
        if not (is_finite := np.isfinite(want) & np.isfinite(got)).all():
            is_broken = bool((~np.isfinite(got) & (want != got)).any())
            self._samples[_BROKEN] += is_broken
            self._samples[_SATURATED] += bool((np.isinf(want) & np.isfinite(got)).any())
            want, got = np.where(is_finite, want, 0), np.where(is_finite, got, 0)
        before = self._sums.noise
        self._sums.add(want, got)
        self.noises[number] = np.inf if is_broken else self._sums.noise - before
        self._columns.add(want, got)
        if self._special:
            self._special.add(want, got)

    def add_logits(self, want: Array, got: Array) -> None:
        is_classifier = self.task in ("classes", "tokens") or self.kind == "ids"
        if not is_classifier or want.size == 1:
            want, got = (np.nan_to_num(side).clip(-_FLAT, _FLAT) for side in (want, got))
        (self._answers if is_classifier else self._logit_sums).add(_reals(want), _reals(got))

    def add_scores(self, want: Array, got: Array) -> None:
        """Takes a classifier's output for its logits, unless it holds probabilities."""
        if want.min(initial=0) < 0 or want.max(initial=0) > 1:
            self._are_probabilities = False
            self.add_logits(want, got)

    def count(self, figure: str, hits: Array) -> None:
        self._hits[figure] += int(np.sum(hits))
        self._tries[figure] += np.size(hits)

    def error(self) -> OutputError:
        is_ranked = self.kind == "scores" and self.task != "anchors"
        counts = {k: n for k, n in self._tries.items() if n and (is_ranked or k[:3] != "top")}
        figures: dict[str, Any] = {k: 100 * self._hits[k] / n for k, n in counts.items()}
        figures |= self._answers.figures() | (self._special.figures() if self._special else {})
        if self._logit_sums.signal:
            figures["logits_snr_db"] = self._logit_sums.snr_db
        if self.kind in ("scores", "embedding", "values") and self.task in (None, "state"):
            figures["variation_snr_db"] = self._columns.variation_snr_db()
        if self.kind == "ids" or not self._are_probabilities:
            figures["expected_snr_db"] = None
        if self.kind == "ids":
            figures |= {"kl": None, "changed_answers": None}  # Its logits may have any scale.
        is_broken = self._samples[_BROKEN] > 0
        return OutputError(
            signature=self.signature,
            name=self.name,
            kind=self.kind,
            task=self.task,
            is_finite=not is_broken,
            snr_db=-MAX_DB if is_broken else self._sums.snr_db,
            small_columns_snr_db=self._columns.small_snr_db(),
            end_snr_db=self._end_snr_db(),
            cosine=0 if is_broken else self._sums.cosine,
            max_error=float(np.finfo(np.float32).max) if is_broken else self._sums.max_error,
            answers=max(counts.values(), default=0),
            **figures,
        )

    def warnings(self) -> list[str]:
        found = (text.format(counted(n, "sample")) for text, n in self._samples.items() if n)
        return [f"the output {self.name!r} {text}" for text in found]

    def _end_snr_db(self) -> float | None:
        if not self._is_stream or len(self.noises) < _LEAST_STREAM:
            return None
        end = [noise for _, noise in sorted(self.noises.items())[-(len(self.noises) // 4) :]]
        return decibels(self._sums.signal / len(self.noises), sum(end) / len(end))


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
