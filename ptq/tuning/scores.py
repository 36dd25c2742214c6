"""By how much a score falls: top-1 accuracy, or the user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isfinite
from numbers import Real
from statistics import NormalDist

import numpy as np

from ptq.data import Sample
from ptq.errors import Error
from ptq.evaluation.comparison import Scores
from ptq.graph import Array
from ptq.tuning.noise import LOGITS, kernel_width

Metric = Callable[[list[dict[str, Array]], list[int]], float]
"""Takes the outputs for some samples, and their places in the data. Higher is better."""

Drop = Callable[[Sequence[Sample], Sequence[Sample]], float]
"""Takes the runs of the float model and of a quantized one, in the same order."""


def top1_drop(labels: Array, wanted: Sequence[Sample], found: Sequence[Sample]) -> float:
    """In points: the counted drop, or a smooth estimate of it if that is greater.

    A count moves in steps, and lucky flips can hide a real loss. In the smooth one, an answer
    counts by how far its label leads the other classes.
    """
    scores = Scores(labels)
    for want, got in zip(wanted, found, strict=True):
        for name in (name for name in want.inputs if LOGITS not in name):
            scores.add(want, name, want.inputs[name], got.inputs[name])
    accuracy = scores.accuracy()
    counted = accuracy.original - accuracy.quantized
    before, after = (_label_leads(runs, accuracy.output, labels) for runs in (wanted, found))
    if not (width := kernel_width(before)):
        return counted
    credit = np.vectorize(NormalDist(0, width).cdf)
    return max(counted, 100 * float(np.mean(credit(before) - credit(after))))


def _label_leads(runs: Sequence[Sample], name: str, labels: Array) -> Array:
    found = []
    for run in runs:
        row, label = run.inputs.get(name + LOGITS, run.inputs.get(name)), labels[run.number]
        if row is not None and row.size > max(label, 1):
            found.append(row.flat[label] - np.delete(row, label).max())
    return np.array(found, np.float64)


def metric_drop(metric: Metric, wanted: Sequence[Sample], found: Sequence[Sample]) -> float:
    def score(runs: Sequence[Sample]) -> float:
        outputs = [{k: v.copy() for k, v in run.inputs.items() if LOGITS not in k} for run in runs]
        value: object = metric(outputs, [run.number for run in runs])
        if not (isinstance(value, Real) and isfinite(value)):
            raise Error(f"the metric should return one finite number, not {value!r}")
        return float(value)

    return score(wanted) - score(found)
