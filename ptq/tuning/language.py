"""Tuning a language model: bits and granularity for each matrix, in very few builds.

A build takes minutes. So sizes come from builds that round nothing, and sensitivities from a rough
one on a part of the text. Only a goal for the KL divergence needs more than one real build.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from ptq.analysis.roles import position_lookups
from ptq.calibration import Calibrator
from ptq.errors import CheckError, DataError
from ptq.evaluation.evaluator import Candidate
from ptq.evaluation.gate import MAX_KL, Gate, Verdict
from ptq.evaluation.language import BundleEvaluator
from ptq.formats.container import Section
from ptq.graph import DType, Operator
from ptq.language.corpus import SCORED_PASSAGE_TOKENS, VALIDATED_PASSAGES, Corpus
from ptq.models import Draft, FloatModels
from ptq.ops import Granularity, Precision, weights_of
from ptq.planning.choose import Choice
from ptq.planning.job import Cache, Job
from ptq.recipe.loading import LoadedRecipe
from ptq.reports.tuning import Tuning
from ptq.transform.transformer import transform
from ptq.tuning.matrices import PROBED_TOKENS, MatrixProber, is_reached_by_text
from ptq.tuning.program import Program
from ptq.tuning.search import Goal, Trial, fitting
from ptq.tuning.sensitivity import Measured, Sensitivity, weights_kind
from ptq.tuning.space import Option, Selection, Space, Unit, selected_numbers, weight_bits
from ptq.tuning.start import AddedRule, Changes, Start
from ptq.tuning.tuner import recipe_text, tuning_record
from ptq.tuning.twins import first_rows, rounding_error, twins_of, weight_error

DEFAULT = "int4-dynamic-accurate"
_FORMS: tuple[tuple[DType, Granularity], ...] = (
    (DType.INT2, "channel"),
    (DType.INT4, "channel"),
    *((DType.INT4, block) for block in (128, 64, 32)),
    (DType.INT8, "channel"),
)
_ROUGH_TOKENS = 2048
"""How much text the build learns from whose matrices are probed."""

_LEAST_TOKENS = 256
_ENOUGH_HELD_OUT = 1024
_HELD_OUT_SHARE = 0.25
"""The share of the text to hold back, if calibration leaves too few tokens unused."""
_LEAST_PASSAGES = 4
_CONFIDENCE = 0.975
_AIMS = (0.95, 0.95, 0.88)
"""For each build, the share of the allowed divergence that it aims at."""
_CLOSE = 0.85
"""A build that uses this share of the allowed divergence ends the search."""


class Build(NamedTuple):
    """A quantized bundle, and what its main model was made from."""

    draft: Draft
    source: Cache
    job: Job
    choices: Collection[Choice]


Check = Callable[[Build, Gate], Verdict]
"""The check of `apply`, without a repair. It puts its figures into the draft's report."""


def tune_bundle(
    models: FloatModels, corpus: Corpus, recipe: LoadedRecipe, goal: Goal, check: Check
) -> tuple[Draft, Tuning]:
    """Returns the chosen bundle, and the record of the search."""
    gate = Gate.of(recipe)
    if goal.max_kl is None:
        search = _Search(models, corpus, recipe)
        selection = search.most_exact(goal)
        build = search.build(selection)
        verdict = check(build, gate)
        best = search.add_trial(selection, build.draft, verdict)
    else:
        fitted, held_out = _split(corpus)
        search = _Search(models, fitted, recipe)
        best, build = search.smallest(goal, held_out)
        if fitted is not corpus:
            build = search.build(best.selection, Cache(models.main, Calibrator(corpus.samples())))
        # The check has less text than the search, so it only guards against a gross error.
        verdict = check(build, replace(gate, max_kl=max(2 * goal.max_kl, MAX_KL["tokens"])))
        build.draft.report.record_text(best.verdict, held_out.passages)
        if held_out.passages < VALIDATED_PASSAGES // 2:
            build.draft.report.warnings.append(
                f"only {held_out.passages} passages could be held back, so the result keeps a wide "
                "margin to the goal; give about 10,000 words for a smaller one"
            )
    if gate.is_enforced and verdict.losses:
        raise verdict.refusal(["no better model meets the goal"], in_recipe=True)
    draft = build.draft
    draft.recipe = recipe_text(search.space, best, goal)
    draft.needs_no_repair = gate.verdict(verdict.comparison).margin_db >= 0
    return draft, tuning_record(search.space, search.trials, best, goal, draft, len(corpus.tokens))


def _split(corpus: Corpus) -> tuple[Corpus, BundleEvaluator]:
    """The text that trials learn from, and an evaluator on other text."""
    if (count := len(corpus.tokens)) < _LEAST_TOKENS:
        raise DataError(
            f"the text has {count} tokens, too few to hold some back for --max-kl; "
            "give about 10,000 words"
        )
    unused = corpus.unused()
    if unused is None or len(unused.tokens) < _ENOUGH_HELD_OUT:
        kept = count - int(count * _HELD_OUT_SHARE)
        unused = replace(corpus, tokens=corpus.tokens[kept:])
        corpus = replace(corpus, tokens=corpus.tokens[:kept])
    length = min(SCORED_PASSAGE_TOKENS, len(unused.tokens) // _LEAST_PASSAGES)
    passages = unused.scored(len(unused.tokens), corpus.calls.context, length)
    most = VALIDATED_PASSAGES * SCORED_PASSAGE_TOKENS // sum(map(len, passages[0]))
    stride = max(len(passages) // most, 1)
    evaluator = BundleEvaluator(corpus.bundle, passages[::stride][:most])
    evaluator.record()
    return corpus, evaluator


def _margin(held_out: BundleEvaluator) -> float:
    """By how much the divergence on as much other text may exceed the one just measured."""
    from scipy.special import stdtrit

    return float(stdtrit(held_out.passages - 1, _CONFIDENCE)) * 2**0.5 * held_out.kl_stderr


class _BundleStart(Start):
    """The recipe to tune from. Its added rules name the section that they are for."""

    keeps_sequential = True

    def __init__(self, recipe: LoadedRecipe) -> None:
        super().__init__(recipe)
        self.sections: dict[Operator, str] = {}
        """The section of each operator outside the main model."""

    def added_rules(self, changes: Changes) -> list[AddedRule]:
        rules = []
        for name in dict.fromkeys(self.sections.get(old.op) for old in changes):
            own = {old: new for old, new in changes.items() if self.sections.get(old.op) == name}
            for keys, comment in super().added_rules(own):
                select = ({"section": name} if name else {}) | keys["select"]
                rules.append(AddedRule(keys | {"select": select}, comment))
        return rules


class _Search:
    """Chooses a form for each matrix of the models that text reaches."""

    def __init__(self, models: FloatModels, corpus: Corpus, recipe: LoadedRecipe) -> None:
        self._models, self._corpus, self._start = models, corpus, _BundleStart(recipe)
        self._main, jobs = corpus.bundle.main, models.jobs(recipe)
        self._source = Cache(models.main, Calibrator(corpus.samples()))
        self._spaces = {
            section: self._space(section, job)
            for section, job in jobs.items()
            if is_reached_by_text(corpus, section)
        }
        self.space = Space.joined(*self._spaces.values())
        self._size = cache(lambda selection: self.build(selection, is_plain=True).draft.file.size)
        self.trials: dict[Selection, Trial] = {}

    def most_exact(self, goal: Goal) -> Selection:
        """The selection with the least estimated error that fits, or raises CheckError."""
        assert goal.max_bytes is not None
        small = self.space.unchanged
        if self._size(small) > goal.max_bytes:
            small = Program(self.space, Sensitivity({})).smallest(haste=0)
            if self._size(small) > goal.max_bytes:
                raise CheckError(f"no model has {goal}; the smallest has {self._size(small):,}")
        found = fitting(self._program, self._size, goal.max_bytes, small)
        return min([small, *found], key=lambda each: self._program.estimate(each).noise)

    def smallest(self, goal: Goal, held_out: BundleEvaluator) -> tuple[Trial, Build]:
        """The smallest of a few builds that meets the goal, or raises CheckError."""
        assert goal.max_kl is not None
        gate, builds = Gate(max_kl=goal.max_kl), {}

        def evaluate(draft: Draft) -> tuple[Verdict, float]:
            comparison = held_out.compare(Candidate(draft.path()), stage="Checking")
            bound = (comparison.outputs[0].kl or 0) + _margin(held_out)
            return gate.verdict(comparison)._replace(basis="held-out"), bound

        def attempt(selection: Selection) -> Trial:
            if selection not in self.trials:
                builds[selection] = build = self.build(selection)
                self.add_trial(selection, build.draft, *evaluate(build.draft))
            return self.trials[selection]

        widest = tuple(
            unit.options.index(max(unit.options, key=_bits)) for unit in self.space.units
        )
        # What the kernels lose in any case. The matrices add their sensitivity, times a factor.
        _, floor = evaluate(self.build(widest, is_plain=True).draft)
        factor, aims = 1.0, [share * goal.max_kl for share in _AIMS]
        for aim in (aim for aim in aims if aim > floor):
            least = self._program.estimate(widest).noise
            selection = self._program.smallest_within(least + (aim - floor) / factor)
            trial = attempt(selection or widest)
            if _CLOSE * goal.max_kl <= trial.kl_bound <= goal.max_kl:
                break
            if trial.estimate.noise > least and trial.kl_bound > floor:
                factor = (trial.kl_bound - floor) / (trial.estimate.noise - least)
        met = [trial for trial in self.trials.values() if trial.meets(goal)]
        best = min(met or [attempt(widest)], key=lambda trial: trial.nbytes)
        if not best.meets(goal):
            raise CheckError(
                f"no model has {goal}; the widest has {best.nbytes:,} bytes and a KL of "
                f"{best.kl:.3g}, which may be {best.kl_bound:.3g} on other text. Ask for less, "
                "or use a recipe that keeps activations in float, such as fp16"
            )
        return best, builds[best.selection]

    def build(
        self, selection: Selection, source: Cache | None = None, *, is_plain: bool = False
    ) -> Build:
        """The bundle as `apply` makes it. A plain one has its size, and rounds to the nearest."""
        models, changes = self._models, self.space.changes(selection)
        source = source or self._source
        jobs = models.jobs(self._start.tuned(changes))
        if is_plain:
            jobs = {section: _plain(job) for section, job in jobs.items()}
        job = jobs.pop(self._main)
        others = [models.quantize_without_data(*each) for each in jobs.items()]
        main = models.quantize(self._main, source, job)
        draft = models.draft(main, others, partial(self._start.text, changes))
        return Build(draft, source, job, main.choices)

    def add_trial(
        self, selection: Selection, draft: Draft, verdict: Verdict, kl_bound: float = 0
    ) -> Trial:
        estimate = self._program.estimate(selection)
        trial = Trial(selection, estimate, draft.file.size, verdict, kl_bound=kl_bound)
        return self.trials.setdefault(selection, trial)

    def _space(self, section: Section, job: Job) -> Space:
        model, is_main = self._models[section], section == self._main
        rough = replace(self._corpus, tokens=self._corpus.tokens[:_ROUGH_TOKENS])
        source = Cache(model, Calibrator(rough.samples() if is_main else None))
        matrices = {op for op in model.operators for w in weights_of(op) if w.input or w.is_lookup}
        free = {op.number for op in matrices.difference(position_lookups(model))}
        fixed = selected_numbers(job.recipe, model) | {op.number for op in model.operators} - free
        general = self._start.general
        mode = "dynamic" if general.mode == "float" or not is_main else general.mode
        activations = DType(general.activations.dtype) if mode == "static" else None
        levels = [Precision(mode, *form, activations) for form in _FORMS]
        is_dry = not is_main or mode != "static"
        space = Space(source, self._start, fixed, is_dry=is_dry, job=job, levels=levels)
        if not is_main:
            self._start.sections |= dict.fromkeys(space.model.operators, section.name)
        return space

    @cached_property
    def _program(self) -> Program:
        """Probes each matrix in one form. Its other forms differ by their rounding error."""
        probed = {unit: _probed(unit) for unit in self.space.units if len(unit.options) > 1}
        models, twins = {}, {}
        for section, space in self._spaces.items():
            choices = [choice for unit in space.units for choice in probed.get(unit, ())]
            if section == self._main:
                space.pipeline.calibrate_for(choices)
            models[section] = space.model
            rounded = transform(space.model, space.pipeline.plan_of(choices))
            ours = {choice.op for choice in choices}
            twins[section] = {
                op: t for op, t in twins_of(space.model, rounded).items() if op in ours
            }
        tokens = self._corpus.tokens
        unseen = tokens[min(_ROUGH_TOKENS, max(len(tokens) - PROBED_TOKENS, 0)) :]
        corpus = replace(self._corpus, tokens=unseen)
        found = MatrixProber(corpus, models[self._main], with_kernels=False).measure(models, twins)
        all_twins = {op: twin for each in twins.values() for op, twin in each.items()}
        measured: Measured = {}
        for unit, option in probed.items():
            ops = [op for op in unit.ops if op in found]
            error = weight_error(ops[0], all_twins[ops[0]]) if ops else None
            measured |= dict(_estimates(unit, option, sum(map(found.__getitem__, ops)), error))
        return Program(self.space, Sensitivity(measured))


def _plain(job: Job) -> Job:
    """The job with the quickest methods, which give a file of the same size."""
    methods = {"range": "minmax", "rounding": "nearest", "sequential": False}
    plain = cache(lambda old: replace(old, weights=old.weights.model_copy(update=methods)))
    return replace(job, settings={op: plain(old) for op, old in job.settings.items()})


def _bits(option: Option) -> int:
    return min((weight_bits(choice.got) for choice in option if choice.weights), default=0)


def _probed(unit: Unit) -> Option:
    """The first option with 4 bits, or else the nearest."""
    return min(unit.options, key=lambda option: (_bits(option) < 4, _bits(option)))


def _estimates(
    unit: Unit, probed: Option, kl: float, error: float | None
) -> Iterator[tuple[tuple[object, Unit], float]]:
    """The sensitivity of each option, where the `probed` one caused `kl` by its weights' `error`.

    Where that tells nothing, as the weights were exact or never ran, any error counts fully.
    """
    at = next(n for n, choice in enumerate(probed) if choice.weights)
    rows = first_rows(probed[at].weights[0])
    expected = rounding_error(rows, probed[at].got)
    is_telling = error is not None and error > expected / 10 > 0
    for option in unit.options:
        relative = rounding_error(rows, option[at].got)
        if is_telling:
            yield (weights_kind(option), unit), kl * relative / expected
        else:
            is_exact = option is probed and error is not None
            yield (weights_kind(option), unit), kl if is_exact else relative
