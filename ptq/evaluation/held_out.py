"""Evaluates a recipe on samples that nothing was fitted to.

The model that is written learns from all samples. So a twin of it is made without one fold of
them, and evaluated on that fold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ptq.calibration import Calibrator, Workers
from ptq.data import Samples
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.evaluation.gate import Gate, Verdict
from ptq.evaluation.labels import Metric
from ptq.files import Scratch
from ptq.formats import save_model
from ptq.graph import Model
from ptq.ops.weights import multiplications
from ptq.planning.job import Cache
from ptq.progress import listening

FOLDS = 4
_CHECKED_SAMPLES = 16, 256
"""The least and the most samples that a check runs."""
_CHECKED_BYTES = 20e9
_CHECKED_WORK = 1.2e11
"""The multiplications that a check may spend on one model."""
_OUTPUT_WEIGHT = 100
"""Comparing a byte of the outputs takes as long as reading so many of the model."""
_STRETCHES = 16
"""A stream is dealt to the folds in this many pieces, since neighbouring samples are alike."""
_MOST_FITTED = 256
"""A twin is calibrated on at most so many samples, unless more are evaluated."""
_SURE_DB = 3
"""With this margin on the first fold, the others would hardly change the verdict."""
_LEAST_SURE = 8
"""How many samples the first fold needs to decide alone."""

Build = Callable[[Cache], Model]
"""Quantizes the model of a cache, on that cache's samples."""


class Fold(NamedTuple):
    cache: Cache
    """The twin's cache, whose calibrator lacks the samples of this fold."""
    numbers: frozenset[int]


class HeldOut:
    def __init__(self, evaluator: Evaluator, gate: Gate, folds: Sequence[Fold]) -> None:
        """Without folds, nothing is fitted to the evaluator's samples, and no twin is needed."""
        self.evaluator, self.gate, self.folds = evaluator, gate, folds

    def verdict(
        self,
        build: Build,
        written: Cache | Callable[[], Path] | None = None,
        *,
        stage: str = "Checking",
        may_stop_early: bool = False,
    ) -> Verdict:
        """The twins' verdict, unless they pass and the model that is to be `written` does not.

        That model is given by a function for its file, or by the cache that it is built from.
        """
        scratch, twins, verdict = Scratch(), list[Candidate](), None

        def saved(cache: Cache) -> Path:
            with listening(None):
                save_model(build(cache), path := scratch.path / f"{len(twins)}.tflite")
            return path

        for number, (cache, numbers) in enumerate(self.folds, 1):
            twins.append(Candidate(saved(cache), numbers))
            if number == len(self.folds) or (
                may_stop_early and number == 1 and len(numbers) >= _LEAST_SURE
            ):
                verdict = self.gate.verdict(self.evaluator.compare(*twins, stage=stage))
                verdict = verdict._replace(basis="held-out")
                if verdict.margin_db >= _SURE_DB:
                    break
        if written and not (verdict and verdict.losses and self.gate.is_enforced):
            path = saved(written) if isinstance(written, Cache) else written()
            own = self.gate.verdict(self.evaluator.compare(Candidate(path), stage=stage))
            if verdict is None or own.rank < min(verdict.rank, (True, 0)):
                return own
        assert verdict is not None
        return verdict

    def worst_fold(self, verdict: Verdict) -> Fold | None:
        """The fold with the sample that fared worst, if the verdict is the twins'."""
        shares = verdict.comparison.shares
        worst = max(shares, key=shares.__getitem__, default=None)
        folds = self.folds if verdict.basis == "held-out" else ()
        return next((fold for fold in folds if worst in fold.numbers), None)


def checked_count(model: Model) -> int:
    """How many samples a check runs: fewer for a large or slow model, or large outputs."""
    outputs = 4 * sum(abs(t.size) for entry in model.entries for t in entry.outputs.values())
    nbytes = max(model.source.nbytes if model.source else 0, _OUTPUT_WEIGHT * outputs, 1)
    least, most = _CHECKED_SAMPLES
    affordable = max(2 * least, _CHECKED_WORK / max(sum(map(multiplications, model.operators)), 1))
    return max(least, int(min(most, _CHECKED_BYTES / nbytes, affordable)))


class GivenSamples:
    """The user's samples, picked and dealt into folds by their content, whatever their order is.

    Copies of a sample stay together, and each signature gets its share.
    """

    def __init__(
        self,
        original: Path,
        model: Model,
        samples: Samples,
        most: int,
        metric: Metric | None = None,
    ) -> None:
        """Its `evaluator` runs up to `most` samples for each signature."""
        self._model, self.all = model, samples
        self._is_stream = samples.are_a_stream(model)
        self._digests = samples.digests()
        self._groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        """By the signatures that they feed, the numbers of the distinct samples."""
        for (entries, _), number in sorted({key: n for n, key in self._digests.items()}.items()):
            self._groups[entries].append(number)
        self.distinct = sum(map(len, self._groups.values()))
        self.evaluator = Evaluator(original, self.picked(most), metric=metric)

    def picked(self, most: int) -> Samples:
        """Up to `most` distinct samples for each signature. A stream stays whole."""
        if self._is_stream:
            return self.all
        numbers = chain.from_iterable(group[:most] for group in self._groups.values())
        return self.all.in_order(numbers)

    def folds(self, count: int, workers: Workers | None = None) -> list[Fold]:
        """The first `count` folds of the evaluator's samples. None if they are too few."""
        folds = []
        for numbers in filter(None, list(self._dealt())[:count]):
            rest = self.all.numbered(self._rest(numbers))
            calibrator = Calibrator(rest, workers=workers or Workers())
            folds.append(Fold(Cache(self._model, calibrator), numbers))
        return folds

    def _dealt(self) -> Iterator[frozenset[int]]:
        if any(len(group) < 2 for group in self._groups.values()):
            return
        numbers = self.evaluator.samples.numbers
        if self._is_stream:
            # One fold, which leaves both ends of the stream to the calibration.
            stretches = min(_STRETCHES, len(numbers))
            places = enumerate(numbers)
            yield frozenset(n for at, n in places if at * stretches // len(numbers) % FOLDS == 1)
            return
        known = set(numbers)
        groups = [[n for n in group if n in known] for group in self._groups.values()]
        for start in range(FOLDS):
            yield frozenset(number for group in groups for number in group[start::FOLDS])

    def _rest(self, held: frozenset[int]) -> list[int]:
        if self._is_stream:
            return [number for number in self._digests if number not in held]
        most = max(len(self.evaluator.samples.numbers), _MOST_FITTED)
        kept = {self._digests[n] for g in self._groups.values() for n in g[:most] if n not in held}
        return [number for number, digest in self._digests.items() if digest in kept]
