"""Chooses the labels to score a model on, and refuses those on which the float one is at chance."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ptq.data import Labels, load_labels, own_labels
from ptq.errors import DataError
from ptq.evaluation.evaluator import Evaluator
from ptq.evaluation.held_out import GivenSamples
from ptq.evaluation.kinds import LOGITS
from ptq.evaluation.labels import answers, no_output_for
from ptq.files import PathLike
from ptq.graph import Array
from ptq.text import listed, printable

_LUCK = 0.01
"""A score that guessing reaches this often shows no skill."""
_BAD_LUCK = 0.05
"""A score is not held against the labels if a mediocre model falls so low this often."""
_LEAST_KAPPA = 0.05
"""The share of the way from chance to perfect that is no skill, however many labels there are."""
_LEAST_MISTAKEN, _MOSTLY = 3, 0.75
_log = logging.getLogger(__name__)


class _Confusion(NamedTuple):
    """How the answers of one output of the float model relate to the labels."""

    entry: int
    output: str
    counts: Counter[tuple[int, int]]
    """By label and answer."""

    @property
    def right(self) -> int:
        return sum(count for (label, answer), count in self.counts.items() if label == answer)

    @property
    def accuracy(self) -> float:
        return self.right / self.counts.total()

    def totals(self, side: int) -> Counter[int]:
        """How often each label (side 0) or each answer (side 1) occurs."""
        totals: Counter[int] = Counter()
        for pair, count in self.counts.items():
            totals[pair[side]] += count
        return totals

    @property
    def chance(self) -> float:
        """The accuracy that the same answers would have on shuffled labels."""
        labels, given = self.totals(0), self.totals(1)
        return sum(count * given[label] for label, count in labels.items()) / labels.total() ** 2

    def is_at_chance(self) -> bool:
        """Whether there are enough labels to say that the answers are unrelated to them."""
        from scipy.special import bdtr

        total, chance = self.counts.total(), self.chance
        is_lucky = not self.right or 1 - bdtr(self.right - 1, total, chance) > _LUCK
        is_slight = self.accuracy - chance < _LEAST_KAPPA * (1 - chance)
        is_poor = bdtr(self.right, total, (1 + chance) / 2) < _BAD_LUCK
        return len(self.totals(0)) > 1 and bool((is_lucky or is_slight) and is_poor)

    def swapped(self) -> list[int]:
        """Classes that are never right, and mostly answered with another that never is."""
        totals = self.totals(0)
        never = {label for label in totals if not self.counts[label, label]}
        return sorted(
            label
            for (label, answer), count in self.counts.items()
            if {label, answer} <= never and count >= max(_LEAST_MISTAKEN, _MOSTLY * totals[label])
        )


def checked_labels(
    given: GivenSamples, source: PathLike | ArrayLike | None, *, trust_data: bool
) -> Array | None:
    """The labels in `source`, or else those of the data itself, if they are the model's classes."""
    evaluator = given.evaluator
    if source is None:
        return _own(given, trust_data=trust_data)
    labels = load_labels(source, given.all, evaluator.model)
    if (found := _best_output(evaluator, labels.values)) is None:
        raise no_output_for(int(labels.values.max()) + 1)
    if problem := _problem(found, labels):
        raise DataError(f"{problem}; correct them, or leave them out")
    return labels.values


def _own(given: GivenSamples, *, trust_data: bool) -> Array | None:
    """Nobody asked for these, so they are refused only if they are clearly meant for the model."""
    evaluator = given.evaluator
    is_classifier = any("scores" in each.kinds.values() for each in evaluator.kinds.values())
    try:
        if (labels := own_labels(given.all, evaluator.model)) is None:
            return None
        classes = int(labels.values.max()) + 1
        if (found := _best_output(evaluator, labels.values)) is None:
            raise no_output_for(classes)
    except DataError as error:
        if is_classifier:
            _log.warning(printable(f"No accuracy is measured: {error}."))
        return None
    kinds = evaluator.kinds[found.entry]
    width = evaluator.model.entries[found.entry].outputs[found.output].size
    gives_classes = kinds.kinds[found.output] == "scores" and (
        width > 1 or kinds.tasks.get(found.output) == "classes"
    )
    if not (problem := _problem(found, labels)):
        # An embedding or a regression has no accuracy, whatever its samples are labelled with.
        return labels.values if gives_classes or found.accuracy > found.chance + 0.25 else None
    # Ten labels may number a subset of a model's thousand classes in their own way.
    if gives_classes and 2 * classes > width and not (labels.is_guess or trust_data):
        raise DataError(
            f"{problem}. If the samples are what the model will see, --trust-data (in Python, "
            "trust_data=True) leaves the data's own labels out"
        )
    if gives_classes:
        _log.warning(printable(f"No accuracy is measured: {problem}."))
    return None


def _problem(found: _Confusion, labels: Labels) -> str:
    """Why the labels cannot be the model's classes for these samples; empty if they can."""
    alphabetical = (
        "their names are numbered alphabetically, and the model seems to have another order, "
        "which --labels can list"
    )
    if found.is_at_chance():
        cause = (
            "they are out of order or not counted from 0, or the samples are not prepared as the "
            "model expects"
        )
        return (
            f"the float model is at chance on the labels ({found.accuracy:.0%} right, where "
            f"guessing gives {found.chance:.0%}): {alphabetical if labels.names else cause}"
        )
    if labels.names and len(swapped := found.swapped()) > 1:
        names = listed(repr(labels.names[label]) for label in swapped)
        return f"the float model is never right on the labels {names}: {alphabetical}"
    return ""


def _best_output(evaluator: Evaluator, labels: Array) -> _Confusion | None:
    """The output with which the float model does best, of those that can name the classes."""
    classes = int(labels.max()) + 1
    counts: dict[tuple[int, str], Counter[tuple[int, int]]] = defaultdict(Counter)
    for sample in evaluator.record():
        truth = np.ravel(labels[sample.number])
        for name, values in sample.inputs.items():
            given = None if LOGITS in name else answers(values, len(truth), classes)
            if given is not None and (is_labelled := truth >= 0).any():
                pairs = zip(truth[is_labelled].tolist(), given[is_labelled].tolist(), strict=True)
                counts[sample.entry, name].update(pairs)
    found = (_Confusion(*key, each) for key, each in counts.items())
    return max(found, key=lambda each: each.accuracy, default=None)
