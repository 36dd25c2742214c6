"""What `Quantizer` does with a bundle."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from ptq.analysis.structure import already_quantized, require_float_model
from ptq.calibration import Calibrator
from ptq.data import Data, Samples
from ptq.errors import CheckError, DataError, ModelError
from ptq.evaluation.gate import Gate
from ptq.files import PathLike
from ptq.formats.litertlm import Bundle, BundleFile, Section, read_bundle
from ptq.graph import Model
from ptq.language.corpus import CHECKED_PASSAGES, MADE_UP_BYTES, PROSE, Corpus
from ptq.language.text import Tokenizer, tokenizer_of
from ptq.passes import FoldConstants
from ptq.pipeline import Pipeline
from ptq.planning.choose import Choice
from ptq.planning.job import Cache, Job
from ptq.recipe import LoadedRecipe, load_recipe
from ptq.result import Draft, RecipeText
from ptq.sections.caches import check_caches
from ptq.sections.check import TextCheck, obstacles, untried_sections
from ptq.sections.jobs import DEFAULT_TARGET, section_jobs, without_data
from ptq.sections.report import BundleReport, Part, is_changed
from ptq.text import counted
from ptq.tuning.space import widenings
from ptq.tuning.start import Start

Outcome = TypeVar("Outcome")
Calibrators = Callable[[Samples | None], Calibrator]
"""Makes the main model's, once its samples are known."""

_UNCALIBRATED = "only the main model is calibrated, so this gets what needs no data."


class Quantized(NamedTuple):
    """One model of a bundle."""

    model: Model
    part: Part
    choices: Collection[Choice]


class BundleQuantizer:
    def __init__(self, source: PathLike | bytes) -> None:
        self.bundle = bundle = read_bundle(source)
        self._models: dict[Section, Model] = {}
        self._notes: list[str] = []
        self._int8: Draft | None = None
        """Holds the file of the copy that writes text."""
        for section in dict.fromkeys([bundle.main, *bundle.models]):
            if section != bundle.main and bundle.has_outside_weights(section):
                self._notes.append(f"{section.name}: kept, since its weights lie outside it.")
                continue
            FoldConstants().run(model := bundle.model(section))
            if section != bundle.main and already_quantized(model):
                self._notes.append(f"{section.name}: kept, since it is already quantized.")
                continue
            require_float_model(model, bundle.label_of(section))
            self._models[section] = model
        self.main = self._models[bundle.main]

    def quantize(
        self, recipe: LoadedRecipe, data: Data | None, calibrators: Calibrators, *, check: bool
    ) -> Draft:
        """Checks the result as `checking.checked` does a model's, on text."""
        start = Start(recipe.model_copy(update={"target": recipe.target or DEFAULT_TARGET}))
        jobs = section_jobs(recipe, self._models)
        job = jobs.pop(self.bundle.main)
        # These come first, so that a fault in one of them shows before the long work.
        others = {section: self._without_text(section, job) for section, job in jobs.items()}
        prose = self._prose() if check else None
        main, corpus, cache = self._on_text(_quantized, job, data, calibrators)
        draft, report = self._draft(main, others, partial(start.text, {}))
        if corpus and corpus.written:
            report.notes.append(
                f"Calibrated on {counted(sum(map(len, corpus.written)), 'token')} that the model "
                "wrote itself; to use your own text, give --data."
            )
        if not check:
            return draft
        try:
            on_text = self._text_check(recipe, corpus, prose, cache)
            verdict = on_text.verdict(draft) if on_text else None
            report.warnings += untried_sections(self.bundle, draft, is_on_text=bool(on_text))
        except CheckError as error:
            raise CheckError(f"{error}; nothing was written") from None
        if on_text is None or verdict is None:
            return draft
        first, before = verdict, report
        steps = () if recipe.strict else widenings(self.main, job, main.choices)
        for changes, repairs in steps if on_text.gate.is_enforced else ():
            if not verdict.losses:
                break
            wider = section_jobs(start.tuned(changes), self._models)[self.bundle.main]
            text = partial(start.text, changes, [f"{before.recipe}, widened to pass the check."])
            draft, report = self._draft(_quantized(Pipeline(cache, wider)), others, text)
            report.follow_repair(before, first, repairs)
            verdict = on_text.verdict(draft)
        if verdict.losses and on_text.gate.is_enforced:
            raise verdict.refusal(obstacles(recipe, before))
        report.record_text(verdict, on_text.evaluator.passages)
        draft.needs_no_repair = True
        return draft

    def calibrate(
        self, recipe: LoadedRecipe, data: Data | None, calibrators: Calibrators
    ) -> tuple[Samples, Calibrator]:
        job = section_jobs(recipe, self._models)[self.bundle.main]
        calibrator = self._on_text(lambda p: p.prepare().calibrate(), job, data, calibrators)[
            2
        ].calibrator
        if calibrator.samples is None:
            raise DataError("calibration needs text; give it with --data (in Python, data=...)")
        return calibrator.samples, calibrator

    def plan(self, recipe: LoadedRecipe) -> BundleReport:
        parts = {}
        for section, job in section_jobs(recipe, self._models).items():
            is_static = any(settings.mode == "static" for settings in job.settings.values())
            if is_plain := is_static and section != self.bundle.main:
                job = without_data(job, section.name)
            pipeline = Pipeline(Cache(self._models[section], Calibrator(), is_dry=True), job)
            report = pipeline.plan()
            parts[section] = Part(pipeline.model, report)
            parts[section].report.notes += [_UNCALIBRATED] * is_plain
        return self._report(parts)

    def _on_text(
        self,
        stage: Callable[[Pipeline], Outcome],
        job: Job,
        data: Data | None,
        calibrators: Calibrators,
    ) -> tuple[Outcome, Corpus | None, Cache]:
        """Without data, the model writes its own, once it turns out that the job needs some."""
        corpus = None if data is None else Corpus.read(self.bundle, self.main, data)
        cache = Cache(self.main, calibrator := calibrators(corpus.samples() if corpus else None))
        try:
            return stage(Pipeline(cache, job)), corpus, cache
        except DataError:
            if corpus or calibrator.is_saved:
                raise
        corpus = Corpus.write(self.bundle, self.main, self._writer)
        calibrator.samples = corpus.samples()
        return stage(Pipeline(cache, job)), corpus, cache

    def _writer(self) -> Bundle:
        """With int8 weights, the model writes as well, in a fraction of the time and memory."""
        self._int8 = self.quantize(load_recipe("int8-dynamic"), None, Calibrator, check=False)
        return replace(read_bundle(self._int8.path()), label="the quantized bundle")

    def _prose(self) -> Corpus | None:
        """Made-up text, unless the bundle takes none. Raises if its tokenizer is damaged."""
        if tokenizer_of(self.bundle) is None:
            return None
        Tokenizer(self.bundle)
        with suppress(ModelError, DataError):
            return Corpus.read(self.bundle, self.main, PROSE)
        return None

    def _text_check(
        self, recipe: LoadedRecipe, corpus: Corpus | None, prose: Corpus | None, cache: Cache
    ) -> TextCheck | None:
        """On the user's text as far as nothing was fitted to it, and else on made-up text."""
        gate = Gate.of(recipe)
        if corpus and not corpus.written:
            is_fitted = len(cache.calibrator.store) > 0 or any(
                rule.weights and rule.weights.sequential for rule in recipe.rules
            )
            if is_fitted and (unused := corpus.unused()):
                return TextCheck(unused, CHECKED_PASSAGES, gate, "held-out")
            if not (is_fitted and prose):
                return TextCheck(corpus, CHECKED_PASSAGES, gate, "given")
        count = max(1, int(MADE_UP_BYTES // self.bundle.size))
        with suppress(ModelError):  # LiteRT's interpreter lacks some of LiteRT-LM's operators.
            return TextCheck(prose, count, gate, "made-up") if prose else None
        return None

    def _draft(
        self, main: Quantized, others: Mapping[Section, Quantized], recipe: RecipeText
    ) -> tuple[Draft, BundleReport]:
        check_caches(self.bundle, self.main, main.model)
        changed = {
            section: each.model
            for section, each in others.items()
            if any(map(is_changed, each.part.report.operators))
        }
        file = BundleFile(self.bundle, {self.bundle.main: main.model} | changed)
        parts = {self.bundle.main: main, **others}
        report = self._report({section: each.part for section, each in parts.items()})
        for record, section in zip(report.sections, self.bundle.sections, strict=True):
            record.bytes_after = file.size_of(section)
        return Draft(file, report, recipe), report

    def _without_text(self, section: Section, job: Job) -> Quantized:
        cache = Cache(self._models[section], Calibrator())
        try:
            return _quantized(Pipeline(cache, job))
        except DataError:
            found = _quantized(Pipeline(cache, without_data(job, section.name)))
        found.part.report.notes.append(_UNCALIBRATED)
        return found

    def _report(self, parts: dict[Section, Part]) -> BundleReport:
        report = BundleReport.of(self.bundle, self._models, parts)
        report.notes += self._notes
        return report


def _quantized(pipeline: Pipeline) -> Quantized:
    model, report = pipeline.quantize()
    return Quantized(model, Part(pipeline.model, report), pipeline.choices.values())
