"""The check of `apply`: evaluates a result, and repairs or refuses one that falls short."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ptq.errors import CheckError, Error
from ptq.evaluation import made_up
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.evaluation.gate import Basis, Gate, Verdict
from ptq.evaluation.held_out import FOLDS, Fold, HeldOut
from ptq.evaluation.timing import timed
from ptq.formats.litertlm import Bundle, read_bundle
from ptq.graph import Model
from ptq.models import Draft
from ptq.ops.weights import multiplications
from ptq.pipeline import Pipeline
from ptq.planning.choose import Choice
from ptq.planning.job import Cache, Job
from ptq.recipe.loading import LoadedRecipe
from ptq.reports.quantization import Report
from ptq.text import listed
from ptq.tuning.alternative import offer_alternative
from ptq.tuning.methods import Ablation, with_accurate_methods
from ptq.tuning.start import Changes

if TYPE_CHECKING:
    from ptq.evaluation.language import BundleEvaluator
    from ptq.language.corpus import Corpus

_ENOUGH_HELD_OUT = 64
_HEAVY_WORK = 1e10
"""Multiplications over all samples. Beyond this, only one fold is held out."""
_FITTING_WORK = 20
"""Rounding that learns from the samples costs about as much as so many runs of them."""
_LEAST_COMPARED = 4
"""Fewer held-out samples do not tell which of two methods is better."""
_WITH_BETTER = "with the better methods that it needs to pass the check"
_WITHOUT_SOME = "without the steps that made it worse"


class Chosen(NamedTuple):
    draft: Draft
    verdict: Verdict
    plain_fails: bool = False
    """Then it takes a repair's margin to pass, whichever of the two recipes was asked for."""


class Check(Protocol):
    """The parts of the check that depend on the kind of samples: tensors, or text."""

    def evaluate(self, draft: Draft, gate: Gate) -> Verdict | None:
        """Compares the draft with the float model. None if there is nothing to run it on."""

    def choose_methods(self, draft: Draft, verdict: Verdict) -> Chosen:
        """The draft, or one with methods that serve this model better, at the same precision."""

    def repair(self, draft: Draft, verdict: Verdict) -> tuple[Draft, Verdict]:
        """A draft that passes, with its verdict. Raises CheckError if none is found."""

    def record(self, draft: Draft, verdict: Verdict) -> None:
        """Puts the figures into the draft's report."""


def checked(draft: Draft, recipe: LoadedRecipe, check: Check) -> Draft:
    """The draft itself or a repaired one, with the figures in its report; or raises CheckError."""
    gate = Gate.of(recipe)
    try:
        verdict = check.evaluate(draft, gate)
    except CheckError as error:
        raise CheckError(f"{error}; nothing was written") from None
    if verdict is None:
        return draft
    gate.require_use_of_max_kl(verdict.comparison)
    plain_fails = False
    if gate.is_enforced and not recipe.strict:
        draft, verdict, plain_fails = check.choose_methods(draft, verdict)
    falls_short = verdict.margin_db < 0 or plain_fails
    if gate.is_enforced and falls_short and (verdict.losses or not recipe.strict):
        draft, verdict = check.repair(draft, verdict)
    check.record(draft, verdict)
    was_repaired = gate.is_enforced and draft.report.repaired_because
    draft.needs_no_repair = verdict.margin_db >= 0 or not was_repaired
    return draft


@dataclass
class TensorCheck:
    """Checks a model on the user's samples, or else on made-up ones, and repairs it by a search."""

    original: Path
    source: Cache
    job: Job
    given: Evaluator | None
    """The evaluator on the user's samples, if there are any."""
    folds: list[Fold]
    input_ranges: made_up.InputRanges
    _held_out: HeldOut = field(init=False)

    def evaluate(self, draft: Draft, gate: Gate) -> Verdict | None:
        if self.given:
            return self._on_given(draft, gate, self.given, self._folds_to_run(self.given))
        return self._on_made_up(draft, replace(gate, is_on_made_up_samples=True))

    def choose_methods(self, draft: Draft, verdict: Verdict) -> Chosen:
        if not self.given or self.source.calibrator.samples is None:
            return Chosen(draft, verdict)
        accurate = with_accurate_methods(self.job.recipe) if verdict.margin_db < 0 else None
        if accurate and (found := self._if_better(draft, verdict, accurate, _WITH_BETTER)):
            found.draft.report.follow_repair(draft.report, verdict, [])
            found.draft.report.has_better_methods = True
            return found._replace(plain_fails=True)
        # That another recipe cannot be made is no fault of the one that was asked for.
        with suppress(Error):
            return self._without_harmful_steps(draft, verdict)
        return Chosen(draft, verdict)

    def repair(self, draft: Draft, verdict: Verdict) -> tuple[Draft, Verdict]:
        from ptq.tuning.repair import Repairer

        return Repairer(draft, self.source, self.job, self._held_out, verdict).run()

    def record(self, draft: Draft, verdict: Verdict) -> None:
        draft.report.record(verdict)
        if self.given:
            samples = self.given.samples
            draft.report.timing = timed(self.original, draft.path(), samples, self.job.target)
            offer_alternative(draft, self.source, self.job, self.given, verdict.comparison)

    def _without_harmful_steps(self, draft: Draft, verdict: Verdict) -> Chosen:
        held_out, compared = self._held_out, verdict.comparison.shares
        folds = [fold for fold in held_out.folds if not fold.numbers.isdisjoint(compared)]
        if verdict.basis != "held-out" or not folds or len(compared) < _LEAST_COMPARED:
            return Chosen(draft, verdict)

        def evaluate(recipe: LoadedRecipe) -> Verdict:
            build = partial(_quantized, Job.checked(recipe, self.source.model))
            return HeldOut(held_out.evaluator, held_out.gate, folds).verdict(build)

        ablation = Ablation(self.job.recipe, verdict, evaluate)
        simpler = ablation.simpler()
        if simpler and (found := self._if_better(draft, verdict, simpler.recipe, _WITHOUT_SOME)):
            draft, verdict, _ = found
            draft.report.notes.append(
                f"Left out, since held-out samples came out {simpler.gain_db:.1f} dB better "
                f"without: {listed(simpler.steps, len(simpler.steps))}."
            )
        return Chosen(draft, verdict, ablation.is_repair_of_plain())

    def _if_better(
        self, draft: Draft, verdict: Verdict, recipe: LoadedRecipe, why: str
    ) -> Chosen | None:
        """The result of another recipe, if that is better. A repair then starts from it."""
        from ptq.tuning.repair import redrafted

        with suppress(Error):
            other = replace(self, job=Job.checked(recipe, self.source.model))
            other_draft = redrafted(draft, self.source, other.job, {}, why)
            found = other.evaluate(other_draft, self._held_out.gate)
            if found and (found.margin_db >= 0 or found.rank > verdict.rank):
                self.job, self._held_out = other.job, other._held_out
                return Chosen(other_draft, found)
        return None

    def _on_given(
        self, draft: Draft, gate: Gate, evaluator: Evaluator, folds: list[Fold]
    ) -> Verdict | None:
        build = partial(_quantized, self.job)
        evaluator.record()
        self._held_out = HeldOut(evaluator, gate, folds)
        try:
            return self._held_out.verdict(
                build, draft.path, may_stop_early=evaluator.labels is None
            )
        except Error as error:
            if isinstance(error, CheckError) or not folds:
                raise
        # The recipe needs a sample that a fold holds, such as the only one that takes a branch.
        note = "No sample could be held out, so the error may be larger on others."
        draft.report.notes.append(note)
        return self._on_given(draft, gate, evaluator, [])

    def _on_made_up(self, draft: Draft, gate: Gate) -> Verdict | None:
        """The best verdict over several sets of samples, since one that passes is enough."""
        model, state, best = self.source.model, self.job.recipe.state, None
        for evaluator in made_up.evaluators(self.original, model, self.input_ranges, state):
            verdict = gate.verdict(evaluator.compare(Candidate(draft.path()), stage="Checking"))
            if best is None or verdict.margin_db > best.margin_db:
                best, self._held_out = verdict, HeldOut(evaluator, gate, [])
            if verdict.margin_db >= 0:
                break
        if best is None:
            why = "the float model does not run on made-up samples; give real ones with --data"
            _warn_unchecked(draft, why)
        return best

    def _folds_to_run(self, given: Evaluator) -> list[Fold]:
        """The folds to hold out: none if nothing learns from samples, one if a run is costly."""
        calibrator, settings = self.source.calibrator, self.job.settings.values()
        weights = [each.weights for each in settings if each.mode != "float"]
        is_fitted = calibrator.store or any(each.sequential for each in weights)
        if calibrator.samples is None or not is_fitted:
            return []
        per_sample = sum(map(multiplications, self.source.model.operators))
        work = per_sample * len(calibrator.samples.numbers)
        if any(each.rounding != "nearest" for each in weights):
            work *= _FITTING_WORK
        if work > _HEAVY_WORK:
            return self.folds[:1]
        if given.labels is not None:
            return self.folds
        return self.folds[: ceil(_ENOUGH_HELD_OUT * FOLDS / len(given.samples.numbers))]


@dataclass
class TextCheck:
    """Checks a bundle on text, and repairs it in coarse steps, since each trial takes long."""

    bundle: Bundle
    source: Cache
    job: Job
    given: Corpus | None
    built_in: Corpus | None
    choices: Collection[Choice]
    rebuild: Callable[[Changes], Draft]
    """Makes the bundle again, with these changes to the main model's choices."""
    _gate: Gate = field(init=False)
    _evaluator: BundleEvaluator = field(init=False)
    _basis: Basis = field(init=False)

    def evaluate(self, draft: Draft, gate: Gate) -> Verdict | None:
        from ptq.evaluation.language import text_evaluator

        is_sequential = any(
            rule.weights and rule.weights.sequential for rule in self.job.recipe.rules
        )
        is_fitted = len(self.source.calibrator.store) > 0 or is_sequential
        is_static = any(choice.is_static for choice in self.choices)
        has_ranges = is_static or self.job.recipe.kv_cache.startswith("int")
        found = text_evaluator(
            self.given, self.built_in, is_fitted=is_fitted, has_ranges=has_ranges
        )
        verdict = None
        if found:
            self._gate, (self._evaluator, self._basis) = gate, found
            verdict = self._verdict(draft)
        self._run_other_models(draft, has_text=found is not None)
        return verdict

    def choose_methods(self, draft: Draft, verdict: Verdict) -> Chosen:
        """Keeps the draft: on a language model, other methods take far longer than the recipe."""
        return Chosen(draft, verdict)

    def repair(self, draft: Draft, verdict: Verdict) -> tuple[Draft, Verdict]:
        from ptq.tuning.repair import widen_in_steps

        if not verdict.losses:
            return draft, verdict
        wider, step = draft, None

        def evaluate(changes: Changes) -> Verdict:
            nonlocal wider
            wider = self.rebuild(changes)
            return self._verdict(wider)

        if not self.job.recipe.strict:
            step = widen_in_steps(self.source.model, self.job, self.choices, evaluate)
        if step is None or step.verdict.losses:
            raise (step.verdict if step else verdict).refusal(self._obstacles(draft.report))
        wider.report.follow_repair(draft.report, verdict, step.repairs)
        self._run_other_models(wider, has_text=True)
        return wider, step.verdict

    def record(self, draft: Draft, verdict: Verdict) -> None:
        draft.report.record_text(verdict, self._evaluator.passages)

    def _verdict(self, draft: Draft) -> Verdict:
        comparison = self._evaluator.compare(Candidate(draft.path()), stage="Checking")
        return self._gate.verdict(comparison)._replace(basis=self._basis)

    def _run_other_models(self, draft: Draft, *, has_text: bool) -> None:
        from ptq.evaluation.language import snrs_without_text

        report, quantized = draft.report, read_bundle(draft.path())
        for name, snr_db in snrs_without_text(self.bundle, quantized, has_text=has_text):
            if snr_db is None:
                warning = f"{name} was not checked, since LiteRT cannot run its float model"
                report.warnings.append(warning)
            else:
                report.notes.append(
                    f"{name}: no text reaches it. It runs on made-up samples, with an SNR of "
                    f"{snr_db:.1f} dB in its worst output."
                )

    def _obstacles(self, report: Report) -> Iterator[str]:
        """What may have kept the repair from succeeding."""
        recipe = self.job.recipe
        if recipe.strict:
            counts = Counter(op.got for op in report.operators if op.is_quantized)
            yield f"its operators are {listed(f'{got} ({n})' for got, n in counts.most_common())}"
            yield "`strict` allows no repair; drop it, or widen them with rules"
            return
        yield "a repair widens only the main model, and leaves alone what your rules select"
        if recipe.kv_cache != "float32":
            yield f"its {recipe.kv_cache} caches may be too coarse; try a wider `kv_cache`"


def _quantized(job: Job, source: Cache) -> Model:
    return Pipeline(source, job).quantize()[0]


def _warn_unchecked(draft: Draft, why: str) -> None:
    draft.report.warnings.append(f"the result was not checked, since {why}")
