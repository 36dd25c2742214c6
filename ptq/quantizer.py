"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ptq.analysis.structure import already_quantized, require_change, require_float_model
from ptq.calibration import Calibrator, Statistics, Workers
from ptq.calibration.statistics import fingerprint, saved_calibrator
from ptq.checking import GivenSamples, checked
from ptq.data import Data, ImageFolder, Samples, data_files, load_labels
from ptq.errors import DataError, ModelError
from ptq.evaluation import plausibility
from ptq.files import PathLike, Scratch, using_temporary_room
from ptq.formats import ModelFile, read_model
from ptq.formats.litertlm import is_bundle
from ptq.passes import FoldConstants
from ptq.pipeline import Pipeline
from ptq.planning.job import Cache, Job
from ptq.recipe import Images, LoadedRecipe, RecipeSource, load_recipe
from ptq.reports.quantization import Report
from ptq.result import Draft, Result
from ptq.runtime import load_stream
from ptq.tuning.start import Start

if TYPE_CHECKING:
    from ptq.evaluation.labels import Metric
    from ptq.graph import Array
    from ptq.sections.quantizer import BundleQuantizer
    from ptq.tuning.tuner import Tuned

SavedStatistics = Statistics | PathLike


class Quantizer:
    """Quantizes one float model, given as a path or as the bytes of a .tflite or .litertlm file.

    A recipe is a built-in name, a path, a dict or a `Recipe`. `target`, `io`, `strict`, `min_snr`
    and `max_kl` override its keys of those names. `jobs` spreads calibration over processes, and
    `scheduler` over the Dask cluster at that address. Samples that look wrong are refused, unless
    you `trust_data`.
    """

    def __init__(self, model: PathLike | bytes) -> None:
        if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            raise ModelError(f"the model should be a path or bytes, not {type(model).__name__}")
        source = model if isinstance(model, str | os.PathLike) else bytes(model)
        self._bundle: BundleQuantizer | None = None
        self._scratch: Scratch | None = None
        if is_bundle(source):
            from ptq.sections import quantizer

            self._bundle = quantizer.BundleQuantizer(source)
            self._model = self._bundle.main
            return
        self._model = read_model(source)
        FoldConstants().run(self._model)
        require_float_model(self._model, partly=True)

    def quantize(
        self,
        recipe: RecipeSource,
        data: Data | None = None,
        *,
        statistics: SavedStatistics | Iterable[SavedStatistics] | None = None,
        target: PathLike | None = None,
        io: str | None = None,
        strict: bool | None = None,
        check: bool = True,
        min_snr: float | None = None,
        max_kl: float | None = None,
        labels: PathLike | Array | None = None,
        trust_data: bool = False,
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> Result:
        """Calibrates on `data`, unless there are `statistics`, and checks the result.

        The check runs on `data`, or else on made-up samples; `labels` add the accuracy. A result
        that fails it is repaired. If that fails too, this raises CheckError.
        """
        loaded = load_recipe(
            recipe, target=target, io=io, strict=strict, min_snr=min_snr, max_kl=max_kl
        )
        data = _data_of(loaded) if data is None else data
        if labels is not None and (data is None or not check or self._bundle):
            raise DataError(
                "labels serve the check of a .tflite on its samples; give them with --data, "
                "and without --no-check"
            )
        calibrator: Callable[[Samples | None], Calibrator]
        calibrator = partial(Calibrator, workers=Workers(jobs, scheduler))
        parts = (
            [statistics] if isinstance(statistics, Statistics | str | os.PathLike) else statistics
        )
        if saved := list(parts or ()):
            first, *others = (s if isinstance(s, Statistics) else Statistics.load(s) for s in saved)
            merged = first.merge(*others) if others else first
            calibrator = partial(saved_calibrator, merged, self._model)
            if (
                check
                and not (trust_data or self._bundle)
                and merged.samples < plausibility.LEAST_DISTINCT
            ):
                raise plausibility.too_few(merged.samples, merged.samples)
        inputs = [*self._files(loaded, data), *data_files(labels)]
        inputs += [Path(part) for part in saved if not isinstance(part, Statistics)]
        if self._bundle:
            draft = self._bundle.quantize(loaded, data, calibrator, check=check)
        else:
            draft = self._draft(loaded, data, calibrator, labels, check, trust_data)
        if not check and (loaded.min_snr is not None or loaded.max_kl is not None):
            draft.report.warnings.append("with --no-check, `min_snr` and `max_kl` are not checked")
        return Result(self._path, draft, inputs, loaded)

    def calibrate(
        self,
        recipe: RecipeSource,
        data: Data | None = None,
        *,
        target: PathLike | None = None,
        io: str | None = None,
        strict: bool | None = None,
        trust_data: bool = False,
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> Statistics:
        """The statistics that a recipe needs, for `quantize(recipe, statistics=...)`."""
        loaded = load_recipe(recipe, target=target, io=io, strict=strict)
        data = _data_of(loaded) if data is None else data
        make = partial(Calibrator, is_partial=True, workers=Workers(jobs, scheduler))
        if self._bundle:
            samples, calibrator = self._bundle.calibrate(loaded, data, make)
        else:
            job = self._job(loaded)
            if data is None:
                raise DataError(
                    "calibration needs samples; give them with --data (in Python, data=...)"
                )
            calibrator = make(samples := load_stream(data, self._model, loaded.state))
            if not trust_data:
                GivenSamples(self._path(), self._model, samples).test(data, job, is_part=True)
            pipeline = Pipeline(Cache(self._model, calibrator), job).prepare()
            pipeline.calibrate()
            pipeline.calibrate_alternatives()
        assert self._model.source is not None
        model, inputs = fingerprint(self._model.source), self._files(loaded, data)
        return Statistics(model, len(samples.numbers), calibrator.store, inputs)

    def plan(
        self,
        recipe: RecipeSource,
        *,
        target: PathLike | None = None,
        io: str | None = None,
        strict: bool | None = None,
    ) -> Report:
        """What each operator would get, and why not, as far as that is known without data."""
        loaded = load_recipe(recipe, target=target, io=io, strict=strict)
        if self._bundle:
            return self._bundle.plan(loaded)
        return self._planned(Job.checked(loaded, self._model))

    def tune(
        self,
        data: Data,
        *,
        max_size: int | str | None = None,
        min_snr: float | None = None,
        max_drop: float | None = None,
        max_ram: int | str | None = None,
        labels: PathLike | Array | None = None,
        metric: Metric | None = None,
        start: RecipeSource | None = None,
        target: PathLike | None = None,
        io: str | None = None,
        trust_data: bool = False,
    ) -> Tuned:
        """Chooses each operator's precision to meet one goal, or raises CheckError.

        `max_ram` bounds TFLite Micro's arena, alone or beside that goal.
        `max_drop` is in points of top-1 accuracy on `labels`, or in the unit of
        `metric(outputs, numbers)`. What the rules of the recipe `start` select stays fixed.
        """
        from ptq.tuning.search import Goal
        from ptq.tuning.tuner import tune

        if self._bundle:
            raise ModelError("`tune` takes no bundle; write rules by role, and `validate` them")
        goal = Goal.checked(max_size, min_snr, max_drop, max_ram)
        first = Start.of(start, target, io)
        return tune(self._path, self._model, data, goal, first, labels, metric, trust_data)

    def _draft(
        self,
        recipe: LoadedRecipe,
        data: Data | None,
        calibrator: Callable[[Samples | None], Calibrator],
        labels: PathLike | Array | None,
        check: bool,
        trust_data: bool,
    ) -> Draft:
        job, samples, given = self._job(recipe), None, None
        if data is not None:
            samples = load_stream(data, self._model, recipe.state)
            if check:
                classes = None if labels is None else load_labels(labels, samples)
                given = GivenSamples(self._path(), self._model, samples, classes)
                if not trust_data:
                    given.test(data, job)
        source = Cache(self._model, calibrator(samples))
        if given:
            given.hold_out(source.calibrator)
        pipeline = Pipeline(source, job)
        quantized, report = pipeline.quantize()
        self._require_change(report)
        draft = Draft(ModelFile(quantized), report, partial(Start(recipe).text, {}))
        if not check:
            return draft
        return checked(draft, source, job, given, self._path(), pipeline.input_ranges())

    def _path(self) -> Path:
        """The float model's file, for child processes; a temporary one if it came as bytes."""
        if path := self._bundle.bundle.path if self._bundle else self._model.path:
            return path
        if self._scratch is None:
            assert self._model.source is not None
            scratch = Scratch()
            with using_temporary_room():
                (scratch.path / "model.tflite").write_bytes(self._model.source.read().data)
            self._scratch = scratch
        return self._scratch.path / "model.tflite"

    def _job(self, recipe: LoadedRecipe) -> Job:
        job = Job.checked(recipe, self._model)
        if already_quantized(self._model):  # Before it asks for data, which may be of no use.
            self._planned(job)
        return job

    def _planned(self, job: Job) -> Report:
        pipeline = Pipeline(Cache(self._model, Calibrator(), is_dry=True), job)
        self._require_change(report := pipeline.plan())
        return report

    def _require_change(self, report: Report) -> None:
        got = ((op.index, op.precision) for op in report.operators if op.precision)
        require_change(self._model, report.recipe, got)

    def _files(self, recipe: LoadedRecipe, data: Data | None) -> list[PathLike | None]:
        """The inputs, which no output may replace."""
        model = self._bundle.bundle.path if self._bundle else self._model.path
        return [model, *recipe.files, recipe.target, *data_files(data)]


def _data_of(recipe: LoadedRecipe) -> Data | None:
    if isinstance(recipe.data, Images):
        return ImageFolder(recipe.data.images, **recipe.data.model_dump(exclude={"images"}))
    # As a Path, it can never name code to run.
    return None if recipe.data is None else Path(recipe.data)
