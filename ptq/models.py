"""Runs the pipeline on each float model of a file, and joins the results into one file."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from ptq.analysis.folding import fold_constants
from ptq.analysis.grids import mark_grids
from ptq.analysis.structure import already_quantized, require_change, require_float_model
from ptq.calibration import Calibrator
from ptq.errors import DataError, RecipeError, listing
from ptq.evaluation.made_up import InputRanges
from ptq.files import Scratch, using_temporary_room
from ptq.formats import ModelFile
from ptq.formats.container import Container, OutputFile, Section
from ptq.formats.litertlm import Bundle
from ptq.graph import Model
from ptq.ops import precision_of
from ptq.passes.halves import widen_halves
from ptq.pipeline import Pipeline
from ptq.planning.choose import Choice
from ptq.planning.job import Cache, Job
from ptq.planning.shapes import with_fixed_shapes
from ptq.recipe.loading import LoadedRecipe
from ptq.reports.quantization import Report, SectionReport, locate_operators
from ptq.targets import load_target
from ptq.targets.interface import lasting_problems

_UNCALIBRATED = "only the main model is calibrated, so this one gets methods that need no data."


class RecipeText(Protocol):
    def __call__(self, *, folder: Path, is_checked: bool) -> str:
        """The recipe as YAML, for a file in `folder`. If not `is_checked`, it lifts the check."""


@dataclass
class Draft:
    """A quantized model or bundle, with its report and the recipe that gives it."""

    file: OutputFile
    report: Report
    recipe: RecipeText
    needs_no_repair: bool = False
    """The check would leave it as it is, so its recipe can keep the check."""
    _scratch: Scratch | None = None

    def path(self) -> Path:
        """The path of a temporary copy, for child processes."""
        if self._scratch is None:
            scratch = Scratch()
            with using_temporary_room(), (scratch.path / "quantized").open("wb") as file:
                self.file.write(file)
            self._scratch = scratch
        return self._scratch.path / "quantized"

    def write(self, file: BinaryIO) -> None:
        """Writes the file. Reusing the temporary copy saves rounding the weights again."""
        if self._scratch is None:
            self.file.write(file)
        else:
            with self.path().open("rb") as written:
                shutil.copyfileobj(written, file)


class QuantizedModel(NamedTuple):
    """What the pipeline made of one model of a file."""

    section: Section
    model: Model
    report: Report
    choices: Collection[Choice]
    input_ranges: InputRanges


class FloatModels:
    """The models of a file that can be quantized. Raises ModelError if the main one cannot."""

    def __init__(self, file: Container) -> None:
        self._file = file
        self._models: dict[Section, Model] = {}
        for section in file.models:
            is_main = section == file.main
            if not is_main and file.has_outside_weights(section):
                continue
            model = file.model(section)
            widen_halves(model)
            fold_constants(model)
            op = None if is_main else already_quantized(model)
            if op and precision_of(op).mode == "static":
                continue
            require_float_model(model, file.label_of(section))
            if mark_grids(model):
                fold_constants(model)  # Hands the marks on from float16 constants.
            self._models[section] = model
        self.main = self._models[file.main]

    def __getitem__(self, section: Section) -> Model:
        return self._models[section]

    def __contains__(self, section: Section) -> bool:
        return section in self._models

    def fitted_to(self, recipe: LoadedRecipe) -> FloatModels:
        """These models, the main one with the shapes that the recipe and its target fix.

        Raises RecipeError if the target refuses its inputs or outputs.
        """
        if recipe.shape and isinstance(self._file, Bundle):
            raise RecipeError("a language model's sizes are set as it runs; leave out --shape")
        try:
            target = load_target(recipe.target)
        except RecipeError:
            return self  # `jobs` reports it, together with the recipe's other errors.
        if recipe.problems:
            return self
        fitted = copy(self)
        fitted.main = with_fixed_shapes(self.main, recipe.shape, target)
        fitted._models = self._models | {self._file.main: fitted.main}
        ranged = recipe.ranges if recipe.io.inputs == "uint8" else ()
        if problems := lasting_problems(fitted.main, target, ranged):
            raise RecipeError(listing(f"this model cannot run on {target.name}", problems))
        return fitted

    def jobs(self, recipe: LoadedRecipe) -> dict[Section, Job]:
        """A job for each model, the main one first."""
        jobs = self._jobs(recipe)
        if already_quantized(self.main) and self._changes_only_main(jobs):
            # Refuse a recipe that would change nothing before asking for its data.
            self._require_change(self._plan(self._file.main, jobs[self._file.main]))
        return jobs

    def plan(self, recipe: LoadedRecipe) -> Report:
        jobs = self._jobs(recipe)
        report = self._joined({section: self._plan(section, job) for section, job in jobs.items()})
        if self._changes_only_main(jobs):
            self._require_change(report)
        return report

    def quantize(self, section: Section, source: Cache, job: Job) -> QuantizedModel:
        pipeline = Pipeline(source, job)
        model, report = pipeline.quantize()
        self._finish(section, pipeline, report)
        choices, input_ranges = pipeline.choices.values(), pipeline.input_ranges()
        return QuantizedModel(section, model, report, choices, input_ranges)

    def quantize_without_data(self, section: Section, job: Job) -> QuantizedModel:
        """Quantizes a model other than the main one. If the job needs data, it is simplified."""
        from ptq.planning.sections import without_data

        source = Cache(self._models[section], Calibrator())
        try:
            return self.quantize(section, source, job)
        except DataError:
            quantized = self.quantize(section, source, without_data(job, section.name))
        quantized.report.notes.append(_UNCALIBRATED)
        return quantized

    def draft(
        self, main: QuantizedModel, others: Sequence[QuantizedModel], recipe: RecipeText
    ) -> Draft:
        """The file with these models in it. Other models that did not change keep their bytes."""
        if isinstance(self._file, Bundle):
            from ptq.planning.sections import check_caches

            check_caches(self._file, self.main, main.model)
        changed = [each for each in others if any(op.is_quantized for op in each.report.operators)]
        files = {each.section: ModelFile(each.model) for each in (main, *changed)}
        report = self._joined({each.section: each.report for each in (main, *others)})
        for record, section in zip(report.sections, self._file.sections, strict=False):
            record.bytes_after = files[section].size if section in files else section.nbytes
        return Draft(self._file.with_models(files), report, recipe)

    def _jobs(self, recipe: LoadedRecipe) -> dict[Section, Job]:
        if not isinstance(self._file, Bundle):
            return {self._file.main: Job.checked(recipe, self.main)}
        from ptq.planning.sections import section_jobs

        jobs = section_jobs(recipe, self._models, feeds_floats=self._file.is_archive)
        return {
            section: job
            for section, job in jobs.items()
            if section == self._file.main or _is_wanted(self._models[section], job)
        }

    def _changes_only_main(self, jobs: Mapping[Section, Job]) -> bool:
        """Whether the main model's operators are all that the jobs could change."""
        return len(jobs) == 1 and jobs[self._file.main].recipe.kv_cache == "float32"

    def _require_change(self, report: Report) -> None:
        precisions = ((op.index, op.precision) for op in report.operators if op.precision)
        require_change(self.main, self._file.label_of(self._file.main), report.recipe, precisions)

    def _plan(self, section: Section, job: Job) -> Report:
        is_static = any(settings.mode == "static" for settings in job.settings.values())
        lacks_data = is_static and section != self._file.main
        if lacks_data:
            from ptq.planning.sections import without_data

            job = without_data(job, section.name)
        pipeline = Pipeline(Cache(self._models[section], Calibrator(), is_dry=True), job)
        report = pipeline.plan()
        self._finish(section, pipeline, report)
        if lacks_data:
            report.notes.append(_UNCALIBRATED)
        return report

    def _finish(self, section: Section, pipeline: Pipeline, report: Report) -> None:
        original = self._models[section]
        report.was_quantized = already_quantized(original) is not None
        if self._file.is_archive:
            locate_operators(report, section.name, original, pipeline.model)

    def _joined(self, reports: Mapping[Section, Report]) -> Report:
        """The main model's report, extended to the whole file."""
        file, report = self._file, reports[self._file.main]
        for section, other in reports.items():
            if section != file.main:
                report.add_section(section.name, other)
        for section in (section for section in file.models if section not in reports):
            is_outside = file.has_outside_weights(section)
            why = "its weights lie outside it" if is_outside else "it is already quantized"
            report.notes.append(f"{section.name}: left unchanged, since {why}.")
        report.bytes_before = file.size
        if file.is_archive:
            report.sections = [
                SectionReport(type=each.kind, name=each.name or None, bytes_before=each.nbytes)
                for each in file.sections
            ]
        return report


def _is_wanted(model: Model, job: Job) -> bool:
    """Whether a model beside the main one is float, or hybrid and asked for fewer bits."""
    return not already_quantized(model) or any(map(job.narrows, model.operators))
