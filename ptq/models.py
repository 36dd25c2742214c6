"""Runs the pipeline on each float model of a file, and joins the results into one file."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from ptq.analysis.folding import fold_constants, unfolded
from ptq.analysis.grids import mark_grids
from ptq.analysis.structure import (
    NothingLeftError,
    already_quantized,
    require_change,
    require_float_model,
)
from ptq.calibration import Calibrator
from ptq.data import Data, Samples
from ptq.data.sharing import load_for_each
from ptq.errors import DataError, ModelError, RecipeError, about, listing
from ptq.evaluation.made_up import InputRanges
from ptq.files import Scratch, using_temporary_room
from ptq.formats import ModelFile
from ptq.formats.container import Container, OutputFile, Section, SingleModel
from ptq.formats.litertlm import Bundle
from ptq.formats.task import Task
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


DraftOne = Callable[["FloatModels", LoadedRecipe, Samples | None], Draft]
"""Quantizes and checks a file of one model."""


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
            is_main = self._is_main(section)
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
        if not self._models:
            require_float_model(file.model(file.main), file.label_of(file.main))
            raise ModelError(f"{file.label_of(file.main)} is already quantized, as all others are")
        self.main = next(iter(self._models.values()))

    @property
    def file(self) -> Container:
        return self._file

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
        if isinstance(self._file, Task):
            if recipe.shape:
                raise RecipeError("MediaPipe sets the sizes in a .task; leave out --shape")
            return self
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

    def unfolded(self) -> FloatModels:
        """These models, the main one with its computed constants left to run time."""
        models = copy(self)
        models.main = unfolded(self.main)
        models._models = self._models | {self._file.main: models.main}
        return models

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
            quantized = self.quantize(
                section, source, without_data(job, self[section], section.name)
            )
        quantized.report.notes.append(_UNCALIBRATED)
        return quantized

    def draft(
        self, main: QuantizedModel, others: Sequence[QuantizedModel], recipe: RecipeText
    ) -> Draft:
        """The file with these models in it. Other models that did not change keep their bytes."""
        if isinstance(self._file, Bundle):
            from ptq.planning.sections import check_caches

            check_caches(self._file, self.main, main.model)
        reports = {each.section: each.report for each in (main, *others)}
        changed = [each for each in others if each.report.quantizes_anything]
        files = {each.section: ModelFile(each.model) for each in (main, *changed)}
        return Draft(self._file.with_models(files), self._joined(reports, files), recipe)

    def draft_each(
        self, recipe: LoadedRecipe, data: Data | None, draft: DraftOne, text: RecipeText
    ) -> Draft:
        """Drafts each model of a .task by itself, with the samples if they fit it."""
        from ptq.planning.sections import without_data

        task = self._file
        assert isinstance(task, Task)
        jobs, drafts = self.jobs(recipe), dict[Section, Draft]()
        given = {} if data is None else load_for_each(data, {each: self[each] for each in jobs})
        for section, job in jobs.items():
            alone, found = self._alone(section), given.get(section)
            samples = found if isinstance(found, Samples) else None
            with about(section.name):
                try:
                    own = draft(alone, job.recipe, samples)
                except DataError:
                    if not isinstance(found, DataError):
                        raise
                    own = draft(alone, without_data(job, self[section], section.name).recipe, None)
            drafts[section] = own
            if isinstance(found, DataError):
                own.report.notes.append(f"quantized without data, which does not fit it: {found}.")
            for op in own.report.operators:
                op.section = section.name
        files = {s: each.file for s, each in drafts.items() if each.report.quantizes_anything}
        report = self._joined({section: each.report for section, each in drafts.items()}, files)
        # The check repairs each model alike again, so the recipe keeps it.
        return Draft(task.with_models(files), report, text, needs_no_repair=bool(report.error))

    def _alone(self, section: Section) -> FloatModels:
        """One model of a .task, as a file of its own."""
        assert isinstance(self._file, Task)
        alone = copy(self)
        alone._file = self._file.member(section)
        alone._models, alone.main = {alone._file.main: self[section]}, self[section]
        return alone

    def _jobs(self, recipe: LoadedRecipe) -> dict[Section, Job]:
        if isinstance(self._file, SingleModel):
            return {self._file.main: Job.checked(recipe, self.main)}
        from ptq.planning.sections import section_jobs

        jobs = section_jobs(recipe, self._models, self._file)
        wanted = {
            section: job
            for section, job in jobs.items()
            if self._is_main(section) or _is_wanted(self._models[section], job)
        }
        if not wanted:
            raise NothingLeftError(
                f"{recipe.name} finds nothing left to quantize in {self._file.path.name}; "
                "start from the float models"
            )
        return wanted

    def _is_main(self, section: Section) -> bool:
        """Whether samples are for this model alone. In a .task they are for all that they fit."""
        return section == self._file.main and not isinstance(self._file, Task)

    def _changes_only_main(self, jobs: Mapping[Section, Job]) -> bool:
        """Whether the main model's operators are all that the jobs could change."""
        [(section, job), *others] = jobs.items()
        return not others and self._is_main(section) and job.recipe.kv_cache == "float32"

    def _require_change(self, report: Report) -> None:
        precisions = ((op.index, op.precision) for op in report.operators if op.precision)
        require_change(self.main, self._file.label_of(self._file.main), report.recipe, precisions)

    def _plan(self, section: Section, job: Job) -> Report:
        is_static = any(settings.mode == "static" for settings in job.settings.values())
        lacks_data = is_static and isinstance(self._file, Bundle) and not self._is_main(section)
        if lacks_data:
            from ptq.planning.sections import without_data

            job = without_data(job, self[section], section.name)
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

    def _joined(
        self, reports: Mapping[Section, Report], files: Mapping[Section, OutputFile] | None = None
    ) -> Report:
        """The report on the whole file. A main model's, which comes first, is extended to it."""
        file, [first, *_] = self._file, reports.values()
        report = first if self._is_main(next(iter(reports))) else first.emptied()
        for section, other in reports.items():
            if other is not report:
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
        for record, each in zip(report.sections, file.sections, strict=False):
            if files is not None:
                record.bytes_after = files[each].size if each in files else each.nbytes
            if (own := reports.get(each)) and own is not report:
                record.checked_samples, record.checked_on = own.checked_samples, own.checked_on
        return report


def _is_wanted(model: Model, job: Job) -> bool:
    """Whether a model beside the main one is float, or hybrid and asked for fewer bits."""
    return not already_quantized(model) or any(map(job.narrows, model.operators))
