"""What `Quantizer` does with a bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ptq.bundle import Bundle, BundleFile, Section, read_bundle
from ptq.calibration import Calibrator
from ptq.data import Data, Samples
from ptq.errors import DataError
from ptq.files import PathLike
from ptq.graph import Model
from ptq.language.corpus import Corpus
from ptq.ops.structure import already_quantized, require_float_model
from ptq.passes import FoldConstants
from ptq.pipeline import Pipeline
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.recipe import LoadedRecipe, load_recipe
from ptq.sections.caches import check_caches
from ptq.sections.jobs import DEFAULT_TARGET, section_jobs, without_data
from ptq.sections.report import BundleReport, Part, is_changed
from ptq.sections.result import BundleResult
from ptq.text import counted

Outcome = TypeVar("Outcome")
Calibrators = Callable[[Samples | None], Calibrator]
"""Makes the main model's, once its samples are known."""

_UNCALIBRATED = "only the main model is calibrated, so this gets what needs no data."


class BundleQuantizer:
    def __init__(self, source: PathLike | bytes) -> None:
        self.bundle = bundle = read_bundle(source)
        self._models: dict[Section, Model] = {}
        self._notes: list[str] = []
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
        self,
        recipe: LoadedRecipe,
        data: Data | None,
        calibrators: Calibrators,
        inputs: Iterable[PathLike | None],
        recipe_text: Callable[[Path], str],
        check: bool,
    ) -> BundleResult:
        jobs, main = section_jobs(recipe, self._models), self.bundle.main
        job = jobs.pop(main)
        # The others come first, so that a fault in one of them shows before the long work.
        others = {section: self._without_text(section, job) for section, job in jobs.items()}
        (model, part), corpus, _ = self._on_text(_quantized, job, data, calibrators)
        check_caches(self.bundle, self.main, model)
        changed = {s: m for s, (m, p) in others.items() if any(map(is_changed, p.report.operators))}
        file = BundleFile(self.bundle, {main: model} | changed)
        report = self._report({main: part} | {s: part for s, (_, part) in others.items()})
        for record, section in zip(report.sections, self.bundle.sections, strict=True):
            record.bytes_after = file.size_of(section)
        if corpus and corpus.written:
            report.notes.append(
                f"Calibrated on {counted(sum(map(len, corpus.written)), 'token')} that the model "
                "wrote itself; to use your own text, give --data."
            )
        result = BundleResult(self.bundle, self.main, file, report, inputs, recipe_text)
        if check and corpus:
            result._check_on(corpus, recipe.min_snr if recipe.states_floor else None)
        elif recipe.states_floor:
            report.warnings.append("`min_snr` was not checked; that takes data, and no --no-check")
        return result

    @staticmethod
    def with_target(recipe: LoadedRecipe) -> LoadedRecipe:
        """As it is saved."""
        return recipe.model_copy(update={"target": recipe.target or DEFAULT_TARGET})

    def calibrate(
        self, recipe: LoadedRecipe, data: Data | None, calibrators: Calibrators
    ) -> tuple[Samples, Calibrator]:
        job = section_jobs(recipe, self._models)[self.bundle.main]
        _, _, calibrator = self._on_text(Pipeline.calibrate, job, data, calibrators)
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
            parts[section] = Part(pipeline.model, pipeline.plan())
            parts[section].report.notes += [_UNCALIBRATED] * is_plain
        return self._report(parts)

    def _on_text(
        self,
        stage: Callable[[Pipeline], Outcome],
        job: Job,
        data: Data | None,
        calibrators: Calibrators,
    ) -> tuple[Outcome, Corpus | None, Calibrator]:
        """Without data, the model writes its own, once it turns out that the job needs some."""
        corpus = None if data is None else Corpus.read(self.bundle, self.main, data)
        cache = Cache(self.main, calibrator := calibrators(corpus.samples() if corpus else None))
        try:
            return stage(Pipeline(cache, job)), corpus, calibrator
        except DataError:
            if corpus or calibrator.is_saved:
                raise
        corpus = Corpus.write(self.bundle, self.main, self._writer)
        calibrator.samples = corpus.samples()
        return stage(Pipeline(cache, job)), corpus, calibrator

    def _writer(self) -> Bundle:
        """With int8 weights, the model writes as well, in a fraction of the time and memory."""
        recipe = load_recipe("int8-dynamic")
        return self.quantize(recipe, None, Calibrator, (), str, check=False)._as_bundle()

    def _without_text(self, section: Section, job: Job) -> tuple[Model, Part]:
        cache = Cache(self._models[section], Calibrator())
        try:
            return _quantized(Pipeline(cache, job))
        except DataError:
            model, part = _quantized(Pipeline(cache, without_data(job, section.name)))
        part.report.notes.append(_UNCALIBRATED)
        return model, part

    def _report(self, parts: dict[Section, Part]) -> BundleReport:
        report = BundleReport.of(self.bundle, self._models, parts)
        report.notes += self._notes
        return report


def _quantized(pipeline: Pipeline) -> tuple[Model, Part]:
    model, report = pipeline.quantize()
    return model, Part(pipeline.model, report)
