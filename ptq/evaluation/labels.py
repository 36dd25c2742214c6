"""How well both models do at the user's task: by labels, or by a function of the user's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import exp, isfinite
from numbers import Real

import numpy as np
from pydantic import Field

from ptq.data import Sample
from ptq.errors import DataError, Error
from ptq.evaluation.kinds import LOGITS
from ptq.evaluation.tasks import as_classes, kernel_width, log_softmax, smooth_step
from ptq.graph import Array
from ptq.record import Record

Metric = Callable[[list[dict[str, Array]], list[int]], float]
"""Takes the outputs for some samples, and their places in the data. Higher is better."""

_KEPT_LEADS = 64, 8192
"""The most from one sample, and in all."""
_MAX_LOSS = 700
"""Its exponential is still finite, as JSON needs."""


class Pair(Record):
    """One figure for both models."""

    original: float
    quantized: float


class Accuracy(Pair):
    """Percent of the labels that the model chooses."""

    output: str
    least_drop: float = Field(0, exclude=True)
    """In points: the drop, less its standard error."""
    expected_drop: float = Field(0, exclude=True)
    """In points: the drop, or a smooth estimate of it if that is greater.

    A count moves in steps, and lucky changes can hide a real loss. In the estimate, an answer
    counts by how far its label leads the other classes.
    """
    perplexity: Pair | None = Field(None, exclude=True)


@dataclass
class _Counts:
    """For one output. Pairs are of the float model and the quantized one."""

    labels: int = 0
    right: Array = field(default_factory=lambda: np.zeros(2))
    changed: int = 0
    losses: Array = field(default_factory=lambda: np.zeros(2))
    leads: list[Array] = field(default_factory=list)


class LabelTally:
    """Counts right answers for every output that can name the labels' classes."""

    def __init__(self, labels: Array) -> None:
        """`labels` go by sample number. Each sample has one, or one for each of its tokens."""
        self._labels, self._classes = labels, int(labels.max()) + 1
        self._counts: dict[tuple[int, str], _Counts] = defaultdict(_Counts)

    def add(self, sample: Sample, got: Mapping[str, Array]) -> None:
        """`sample` holds the float model's outputs."""
        labels, want = np.ravel(self._labels[sample.number]), sample.inputs
        truth = labels[is_labelled := labels >= 0]
        for name in (name for name in want if LOGITS not in name):
            sides = [answers(side[name], len(labels), self._classes) for side in (want, got)]
            if sides[0] is None or sides[1] is None or not truth.size:
                continue
            counts = self._counts[sample.entry, name]
            is_right = np.array(sides)[:, is_labelled] == truth
            counts.labels += len(truth)
            counts.right += is_right.sum(1)
            counts.changed += int(np.sum(is_right[0] != is_right[1]))
            key = name + LOGITS if name + LOGITS in want.keys() & got.keys() else name
            if want[key].size >= len(labels) * self._classes:
                rows = np.array([side[key].reshape(len(labels), -1) for side in (want, got)], float)
                _add_logits(counts, rows[:, is_labelled], truth)

    def accuracy(self) -> Accuracy:
        """The labels belong to the output with which the float model does best."""
        if not self._counts:
            raise no_output_for(self._classes)
        (_, name), counts = max(self._counts.items(), key=lambda kv: kv[1].right[0] / kv[1].labels)
        before, after = 100 * counts.right / counts.labels
        smooth = 0.0
        if counts.leads and (width := kernel_width((leads := np.array(counts.leads).T)[0])):
            smooth = 100 * np.mean(smooth_step(leads[0], width) - smooth_step(leads[1], width))
        losses = [exp(min(loss / counts.labels, _MAX_LOSS)) for loss in counts.losses]
        return Accuracy(
            output=name,
            original=before,
            quantized=after,
            least_drop=before - after - 100 * counts.changed**0.5 / counts.labels,
            expected_drop=max(before - after, smooth) if smooth else before - after,
            perplexity=Pair(original=losses[0], quantized=losses[1]),
        )


def answers(values: Array, count: int, classes: int) -> Array | None:
    """The class that an output gives for each of `count` labels, if it can name that many."""
    if values.size == count and values.dtype.kind in "biu":
        return values.ravel()
    if values.dtype.kind != "f":
        return None
    if values.size == count and classes <= 2:
        return values.ravel() > 0.5
    width = values.size // count
    fits = width in (values.shape if count == 1 else values.shape[-1:])
    if fits and values.size == width * count and width >= classes:
        return np.asarray(values.reshape(count, width).argmax(1))
    return None


def no_output_for(classes: int) -> DataError:
    return DataError(
        f"the labels go up to {classes - 1}, but no output has {classes} or more scores, or a "
        "class number, for each of them; number the classes from 0, or leave the labels out"
    )


def _add_logits(counts: _Counts, rows: Array, truth: Array) -> None:
    """`rows` is [2 models, labels, classes]."""
    logs = log_softmax(np.array([as_classes(side) for side in rows]))
    own = np.take_along_axis(logs, truth[None, :, None], 2)[..., 0]
    counts.losses -= own.sum(1)
    if len(counts.leads) < _KEPT_LEADS[1]:
        np.put_along_axis(logs, truth[None, :, None], -np.inf, 2)
        counts.leads += list((own - logs.max(2)).T[:: -(-len(truth) // _KEPT_LEADS[0])])


def metric_drop(metric: Metric, wanted: Sequence[Sample], found: Sequence[Sample]) -> float:
    """By how much the user's score falls. The samples hold each model's outputs."""

    def score(runs: Sequence[Sample]) -> float:
        runs = sorted(runs, key=lambda run: (run.number, run.entry))
        outputs = [{k: v.copy() for k, v in run.inputs.items() if LOGITS not in k} for run in runs]
        value: object = metric(outputs, [run.number for run in runs])
        if not (isinstance(value, Real) and isfinite(value)):
            raise Error(f"the metric should return one finite number, not {value!r}")
        return float(value)

    return score(wanted) - score(found)
