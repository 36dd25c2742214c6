"""Counts the values of the tensors that do the most harm."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Literal

import numpy as np

from ptq.evaluation.layers.attribution import Attribution, Fetch
from ptq.evaluation.layers.findings import Finding
from ptq.evaluation.layers.matching import activations, real_values
from ptq.evaluation.layers.records import Histogram
from ptq.graph import Array, Form, Tensor
from ptq.ops.precision import is_stored, unconverted

BINS = 64
OPERATORS = 9


class Histograms:
    """One for each of the worst operators: of its weights or an activation, whichever is worse."""

    def __init__(self, ranked: Iterable[tuple[Finding, Attribution]]) -> None:
        self._all: list[Histogram] = []
        self._open: list[tuple[Histogram, Attribution, Tensor, Tensor]] = []
        for finding, graph in islice(ranked, OPERATORS):
            usage, tensor = finding.usage, finding.tensor
            if finding.blames_constants or not usage:
                self._all += _of_weights(finding, graph)
            elif usage.count and (original := graph.match.original(tensor)):
                side: Literal["input", "output"] = (
                    "output" if tensor in finding.op.outputs else "input"
                )
                self._all.append(_empty(finding, side, tensor.form, usage.least, usage.greatest))
                self._open.append((self._all[-1], graph, tensor, original))

    def add(self, graph: Attribution, exact: Fetch) -> None:
        for histogram, owner, tensor, original in self._open:
            if owner is graph:
                _count(histogram, graph.meaningful(tensor, graph.rescaled(tensor, exact(original))))

    def finished(self) -> list[Histogram]:
        return self._all


def _of_weights(finding: Finding, graph: Attribution) -> list[Histogram]:
    op = finding.op
    ours, theirs = (
        max(map(unconverted, filter(is_stored, o.operands)), key=lambda t: t.size, default=None)
        for o in (finding.original, op)
    )
    if not ours or not theirs or not theirs.form.is_quantized:
        return []
    # The file does not hold the float weights as they were after rescaling.
    is_rescaled = any(unconverted(t) in graph.gains for t in activations(op) + op.outputs)
    values = real_values(theirs if is_rescaled else ours)
    if not (values := values[np.isfinite(values)]).size:
        return []
    histogram = _empty(finding, "weights", theirs.form, float(values.min()), float(values.max()))
    _count(histogram, values)
    return [histogram]


def _empty(
    finding: Finding,
    of: Literal["input", "output", "weights"],
    form: Form,
    least: float,
    greatest: float,
) -> Histogram:
    """With several scales, the range is the widest of them."""
    ends = (np.array(form.dtype.limits)[:, None] - form.zero_point) * form.scale
    low, high = float(ends.min()), float(ends.max())
    return Histogram(
        index=finding.original.number,
        of=of,
        dtype=form.dtype.value,
        extent=(min(least, low), max(greatest, high)),
        range=(low, high),
        counts=[0] * BINS,
    )


def _count(histogram: Histogram, values: Array) -> None:
    counts, _ = np.histogram(values, np.linspace(*histogram.extent, BINS + 1))
    histogram.counts = (counts + histogram.counts).tolist()
