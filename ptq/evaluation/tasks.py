"""What an output's error costs its user: changed answers, detection scores and neighbours."""

from __future__ import annotations

from math import erf
from statistics import NormalDist

import numpy as np

from ptq.evaluation.metrics import ErrorSums, Values, decibels

_MOST_VALUES = 1 << 18
"""Of one sample. Of a larger output, such as a segmentation, only some rows are read."""
_KEPT_ROWS = 32, 8192
"""For the estimates: the most from one sample, and in all."""
_KEPT_CLASSES = 8
_NEVER = 1e4
"""A class that lies this far behind the best has no probability, whatever masks it."""
_QUANTILES = np.array([NormalDist().inv_cdf((step + 0.5) / 9) for step in range(9)])
_TOP_CLASSES = 5
_KEPT_VECTORS = 512
_LEAST_VECTORS = 16
_MOST_NEIGHBOURS = 10


class Answers:
    """A classifier's or a language model's predictions, compared by their logits.

    Few samples lie near a decision, so counting them is noisy. The estimates here spread each
    sample's lead over those that it might as well have had, as a kernel density estimate does.
    """

    def __init__(self) -> None:
        self.classes, self._rows, self._kl = 0, 0, 0.0
        self._centred = ErrorSums()
        self._kept: list[Values] = []
        """For some rows, the best classes of the float model, as [2 models, classes]."""

    def add(self, want: Values, got: Values) -> None:
        """Takes logits, with the classes on the last axis."""
        want, got = (as_classes(_spread_rows(side)) for side in (want, got))
        if not want.size or self.classes not in (0, want.shape[1]):
            return
        p, q = log_softmax(want), log_softmax(got)
        self.classes, self._rows = want.shape[1], self._rows + len(want)
        self._kl += float((np.exp(p) * (p - q)).sum())
        self._centred.add(*(side - side.mean(1, keepdims=True) for side in (p, q)))
        if len(self._kept) < _KEPT_ROWS[1]:
            rows = np.stack([p, q], 1)[:: -(-len(p) // _KEPT_ROWS[0])]
            last = min(_KEPT_CLASSES, self.classes)
            best = np.argpartition(-rows[:, :1], range(last), -1)[..., :last]
            self._kept += [row[:, order[0]] for row, order in zip(rows, best, strict=True)]

    def figures(self) -> dict[str, float | None]:
        """Fields of `OutputError`."""
        if not self._rows:
            return {}
        p, q = np.moveaxis(np.array(self._kept), 1, 0)
        before, after = (side[:, 0] - side[:, 1] for side in (p, q))
        width = kernel_width(before)
        shifts = np.multiply.outer(width * _QUANTILES, np.arange(p.shape[1]) == 0)[:, None]
        exact, rounded = (np.exp(log_softmax(side + shifts)) for side in (p, q))
        changed = np.abs(smooth_step(after, width) - smooth_step(before, width)).mean()
        return {
            "classes": self.classes,
            "kl": max(self._kl / self._rows, 0),
            "logits_snr_db": self._centred.snr_db,
            "changed_answers": 100 * changed if self.classes == 2 else None,
            "expected_snr_db": decibels(np.square(exact).sum(), np.square(exact - rounded).sum()),
        }


class TopScores:
    """A detector's highest score for each class, which is what an app holds against a threshold."""

    def __init__(self) -> None:
        self._samples, self._squares = 0, 0.0

    def add(self, want: Values, got: Values) -> None:
        """Takes probabilities or logits, with the classes on the last axis."""
        if not want.size:
            return
        before, after = (side.reshape(-1, side.shape[-1]).max(0) for side in (want, got))
        if want.min() < 0 or want.max() > 1:
            before, after = ((1 + np.tanh(side / 2)) / 2 for side in (before, after))
        best = np.argsort(-np.maximum(before, after))[:_TOP_CLASSES]
        self._samples += 1
        self._squares += float(np.square(before - after)[best].mean())

    def figures(self) -> dict[str, float | None]:
        """Fields of `OutputError`."""
        return {"top_score_error": (self._squares / max(self._samples, 1)) ** 0.5}


class Neighbours:
    """An embedding's worst sample, and which samples lie nearest to each other."""

    def __init__(self) -> None:
        self._least_cosine = 1.0
        self._kept: dict[bytes, Values] = {}
        """Both models' unit vectors, by the float one, since copies of a sample would tie."""

    def add(self, want: Values, got: Values) -> None:
        pairs = np.stack([want, got], -2).reshape(-1, 2, want.shape[-1])
        pairs = pairs[pairs[:, 0].any(-1)]
        pairs /= np.maximum(np.linalg.norm(pairs, axis=-1, keepdims=True), 1e-30)
        self._least_cosine = float(pairs.prod(1).sum(-1).min(initial=self._least_cosine))
        for pair in pairs[: max(0, _KEPT_VECTORS - len(self._kept))]:
            self._kept[pair[0].tobytes()] = pair

    def figures(self) -> dict[str, float | None]:
        """Fields of `OutputError`."""
        kept = None
        if (count := len(self._kept)) >= _LEAST_VECTORS:
            nearest = min(_MOST_NEIGHBOURS, count // 4)
            before, after = (
                np.argsort(3 * np.eye(count) - vectors @ vectors.T)[:, :nearest]
                for vectors in np.moveaxis(np.array(list(self._kept.values())), 1, 0)
            )
            kept = 100 * (before[:, :, None] == after[:, None]).any(2).mean()
        return {"least_cosine": self._least_cosine, "kept_neighbours": kept}


def as_classes(logits: Values) -> Values:
    """Rows of logits. A single logit decides between two classes, so it gets a 0 before it."""
    rows = logits.reshape(-1, *logits.shape[-1:] or (1,))
    return np.pad(rows, [(0, 0), (1, 0)]) if rows.shape[1] == 1 else rows


def log_softmax(logits: Values) -> Values:
    finite = np.nan_to_num(logits, posinf=1e38, neginf=-1e38)
    shifted = np.maximum(finite - finite.max(-1, keepdims=True), -_NEVER)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def kernel_width(values: Values) -> float:
    """Silverman's rule, made wider since variance does more harm here than bias."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0
    low, high = np.percentile(values, [25, 75])
    return float(1.5 * min(values.std(), (high - low) / 1.34) * values.size**-0.2)


def smooth_step(leads: Values, width: float) -> Values:
    """The chance that each lead is positive, if it is uncertain by `width`."""
    if not width:
        return (leads >= 0).astype(np.float64)
    return np.array([(1 + erf(lead / width / 2**0.5)) / 2 for lead in leads])


def _spread_rows(values: Values) -> Values:
    rows = values.reshape(-1, *values.shape[-1:] or (1,)) if values.size else np.zeros((0, 1))
    step = min(rows.size // _MOST_VALUES, len(rows) // _KEPT_ROWS[0]) | 1
    return rows[::step]
