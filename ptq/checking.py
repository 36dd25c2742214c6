"""The check of `apply`: judges a result, has it repaired if it falls short, or else refuses it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ptq.calibration import Calibrator
from ptq.data import Data, Samples
from ptq.errors import CheckError, Error
from ptq.evaluation import made_up, plausibility
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.evaluation.gate import Gate, Verdict
from ptq.evaluation.held_out import FOLDS, Dealer, Fold, HeldOut, checked_count
from ptq.evaluation.timing import timed
from ptq.graph import Array, Model
from ptq.ops.weights import multiplications
from ptq.pipeline import Pipeline
from ptq.planning.job import Cache, Job
from ptq.result import Draft

_ENOUGH_HELD_OUT = 64
_HEAVY_WORK = 1e10
"""Multiplications over all samples. Beyond this, only one fold is held out."""
_FITTING_WORK = 20
"""Rounding that learns from the samples costs about as much as so many runs of them."""
_RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "STABLEHLO_RNG_BIT_GENERATOR")


class GivenSamples:
    """The user's samples, and an evaluator for those of them that results are run on."""

    def __init__(
        self, original: Path, model: Model, samples: Samples, labels: Array | None = None
    ) -> None:
        self._samples, self.dealer = samples, Dealer(model, samples)
        picked = self.dealer.picked(checked_count(model))
        self.evaluator = Evaluator(original, picked, labels=labels)
        self.folds: list[Fold] = []

    def hold_out(self, calibrator: Calibrator) -> None:
        """Deals the folds, and lets the result's calibrator share its work with the first twin."""
        self.folds = self.dealer.folds(self.evaluator.samples, FOLDS, calibrator.workers)
        calibrator.part = self.folds[0].cache.calibrator if self.folds else None

    def test(self, data: Data, job: Job, *, is_part: bool = False) -> None:
        """Raises DataError if they cannot be what the model will see."""
        is_static = any(settings.mode == "static" for settings in job.settings.values())
        plausibility.check(
            data,
            self._samples,
            self.dealer.distinct,
            self.evaluator,
            sets_ranges=is_static or job.inputs.is_integer,
            is_part=is_part,
        )


def checked(
    draft: Draft,
    source: Cache,
    job: Job,
    given: GivenSamples | None,
    original: Path,
    calibrated: made_up.InputRanges,
) -> Draft:
    """The draft itself or a repaired one, with the figures in its report; or raises CheckError."""
    gate = Gate.of(job.recipe)

    def twin(cache: Cache) -> Model:
        return Pipeline(cache, job).quantize()[0]

    try:
        found = (
            _on_given(given, gate, _folds(given, source, job), twin, draft)
            if given
            else _on_made_up(original, source.model, calibrated, job, gate, draft)
        )
    except CheckError as error:
        raise CheckError(f"{error}; nothing was written") from None
    if isinstance(found, str):
        draft.report.warnings.append(f"the result was not checked, since {found}")
        return draft
    held_out, verdict = found
    gate.require_use_of_max_kl(verdict.comparison)
    if gate.is_enforced and verdict.margin_db < 0 and (verdict.losses or not job.recipe.strict):
        from ptq.tuning.repair import repaired

        draft, verdict = repaired(draft, source, job, held_out, verdict)
    draft.report.record(verdict)
    draft.needs_no_repair = verdict.margin_db >= 0 or not (
        gate.is_enforced and draft.report.repairs
    )
    if given:
        draft.report.timing = timed(original, draft.path(), given.evaluator.samples, job.target)
    return draft


def _on_given(
    given: GivenSamples, gate: Gate, folds: list[Fold], twin: Callable[[Cache], Model], draft: Draft
) -> tuple[HeldOut, Verdict] | str:
    evaluator = given.evaluator
    evaluator.record()
    if _is_random(evaluator, gate):
        return "the float model's own outputs change from run to run"
    held_out = HeldOut(evaluator, gate, folds)
    try:
        return held_out, held_out.verdict(twin, draft.path, may_stop_early=evaluator.labels is None)
    except Error as error:
        if isinstance(error, CheckError) or not folds:
            raise
    # The recipe needs a sample that a fold holds, such as the only one that takes a branch.
    draft.report.notes.append("No sample could be held out, so the error may be larger on others.")
    return _on_given(given, gate, [], twin, draft)


def _on_made_up(
    original: Path,
    model: Model,
    calibrated: made_up.InputRanges,
    job: Job,
    gate: Gate,
    draft: Draft,
) -> tuple[HeldOut, Verdict] | str:
    gate, tried = replace(gate, is_on_made_up_samples=True), []
    for evaluator in made_up.evaluators(original, model, calibrated, job.recipe.state):
        if _is_random(evaluator, gate):
            return "the float model's own outputs change from run to run"
        verdict = gate.verdict(evaluator.compare(Candidate(draft.path()), stage="Checking"))
        tried.append((HeldOut(evaluator, gate, []), verdict))
        if verdict.margin_db >= 0:
            break
    if not tried:
        return "the float model does not run on made-up samples; give real ones with --data"
    return max(tried, key=lambda each: each[1].margin_db)


def _folds(given: GivenSamples, source: Cache, job: Job) -> list[Fold]:
    """None if nothing learns from the samples. A costly recipe gets one, since each is a run."""
    calibrator, judged = source.calibrator, given.evaluator.samples
    weights = [settings.weights for settings in job.settings.values() if settings.mode != "float"]
    if calibrator.samples is None or not (calibrator.store or any(w.sequential for w in weights)):
        return []
    work = sum(map(multiplications, source.model.operators)) * len(calibrator.samples.numbers)
    if any(each.rounding != "nearest" for each in weights):
        work *= _FITTING_WORK
    enough = -(-_ENOUGH_HELD_OUT * FOLDS // len(judged.numbers))
    count = 1 if work > _HEAVY_WORK else FOLDS if given.evaluator.labels is not None else enough
    return given.folds[:count]


def _is_random(evaluator: Evaluator, gate: Gate) -> bool:
    """Whether a random operator keeps even the float model from passing."""
    if not any(op.kind in _RANDOM for op in evaluator.model.operators):
        return False
    return gate.verdict(evaluator.compare(Candidate(evaluator.original))).margin_db < 0
