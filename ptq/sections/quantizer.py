"""What `Quantizer` does with a bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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
from ptq.report import Report
from ptq.sections.caches import check_caches
from ptq.sections.jobs import section_jobs, without_data
from ptq.sections.report import BundleReport, is_changed
from ptq.sections.result import BundleResult
from ptq.text import counted

Outcome = TypeVar("Outcome")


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
        calibrator: Calibrator,
        inputs: Iterable[PathLike | None],
        check: bool,
    ) -> BundleResult:
        """`calibrator` is the main model's, and has no samples yet."""
        jobs, main = section_jobs(recipe, self._models), self.bundle.main
        done, corpus = self._on_text(Pipeline.quantize, jobs.pop(main), data, calibrator)
        results = {main: done} | {s: self._without_text(s, job) for s, job in jobs.items()}
        changed = {
            section: model
            for section, (model, report) in results.items()
            if section == main or any(map(is_changed, report.operators))
        }
        check_caches(self.bundle, self.main, done[0])
        file = BundleFile(self.bundle, changed)
        report = self._report({section: report for section, (_, report) in results.items()})
        for record, section in zip(report.sections, self.bundle.sections, strict=True):
            record.bytes_after = file.size_of(section)
        if corpus and corpus.written:
            report.notes.append(
                f"Calibrated on {counted(sum(map(len, corpus.written)), 'token')} that the model "
                "wrote itself; to use your own text, give --data."
            )
        result = BundleResult(self.bundle, self.main, file, report, inputs)
        if check and corpus:
            result._check_on(corpus)
        return result

    def calibrate(self, recipe: LoadedRecipe, data: Data | None, calibrator: Calibrator) -> Samples:
        """Fills the calibrator's store."""
        job = section_jobs(recipe, self._models)[self.bundle.main]
        self._on_text(Pipeline.calibrate, job, data, calibrator)
        if calibrator.samples is None:
            raise DataError("calibration needs text; give it with --data (in Python, data=...)")
        return calibrator.samples

    def plan(self, recipe: LoadedRecipe) -> Report:
        reports = {}
        for section, job in section_jobs(recipe, self._models).items():
            if section != self.bundle.main and _is_static(job):
                job = without_data(job, section.name)
            pipeline = Pipeline(Cache(self._models[section], Calibrator(), is_dry=True), job)
            pipeline.review()
            reports[section] = pipeline.report()
        return self._report(reports)

    def _on_text(
        self,
        stage: Callable[[Pipeline], Outcome],
        job: Job,
        data: Data | None,
        calibrator: Calibrator,
    ) -> tuple[Outcome, Corpus | None]:
        """Without data, the model writes its own, once it turns out that the job needs some."""
        cache = Cache(self.main, calibrator)
        if data is not None:
            corpus = Corpus.read(self.bundle, self.main, data)
        else:
            try:
                return stage(Pipeline(cache, job)), None
            except DataError:
                if calibrator.is_saved:
                    raise
            corpus = Corpus.write(self.bundle, self.main, self._writer)
        calibrator.samples = corpus.samples()
        return stage(Pipeline(cache, job)), corpus

    def _writer(self) -> Bundle:
        """With int8 weights, the model writes as well, in a fraction of the time and memory."""
        result = self.quantize(load_recipe("int8-dynamic"), None, Calibrator(), (), check=False)
        return result._as_bundle()

    def _without_text(self, section: Section, job: Job) -> tuple[Model, Report]:
        cache = Cache(self._models[section], Calibrator())
        try:
            return Pipeline(cache, job).quantize()
        except DataError:
            model, report = Pipeline(cache, without_data(job, section.name)).quantize()
        report.notes.append("only the main model is calibrated, so this gets what needs no data.")
        return model, report

    def _report(self, reports: dict[Section, Report]) -> BundleReport:
        report = BundleReport.of(self.bundle, self._models, reports)
        report.notes += self._notes
        return report


def _is_static(job: Job) -> bool:
    return any(settings.mode == "static" for settings in job.settings.values())
