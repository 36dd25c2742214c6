"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ptq.bundle import is_bundle
from ptq.calibration import Calibrator, Statistics, Workers
from ptq.calibration.statistics import fingerprint, saved_calibrator
from ptq.data import Data, ImageFolder, data_files, load_samples
from ptq.errors import DataError, ModelError
from ptq.files import PathLike
from ptq.graph import read_model
from ptq.ops.structure import require_float_model
from ptq.passes import FoldConstants
from ptq.pipeline import Pipeline
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.recipe import Images, LoadedRecipe, RecipeSource, load_recipe
from ptq.report import Report
from ptq.result import Result

if TYPE_CHECKING:
    from ptq.graph import Array
    from ptq.tuning import Metric, Tuned

SavedStatistics = Statistics | PathLike


class Quantizer:
    """Quantizes one float model, given as a path or as the bytes of a .tflite file.

    A recipe is a built-in name, a path, a dict or a `Recipe`. `target`, `io` and `strict` override
    its keys of those names. `jobs` spreads calibration over processes, and `scheduler` over the
    Dask cluster at that address.
    """

    def __init__(self, model: PathLike | bytes) -> None:
        if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            raise ModelError(f"the model should be a path or bytes, not {type(model).__name__}")
        self._bundle = None
        if isinstance(model, str | os.PathLike) and is_bundle(model):
            from ptq.sections.quantizer import BundleQuantizer

            self._bundle = BundleQuantizer(model)
            self._model = self._bundle.main
            return
        self._model = read_model(model if isinstance(model, str | os.PathLike) else bytes(model))
        FoldConstants().run(self._model)
        require_float_model(self._model)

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
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> Result:
        """Calibrates on `data`, unless there are `statistics`, and checks the result on `data`."""
        job = self._job(recipe, target=target, io=io, strict=strict)
        data = _data_of(job.recipe) if data is None else data
        if self._bundle:
            return self._bundle.quantize(job.recipe, data, Workers(jobs, scheduler))
        samples = None if data is None else load_samples(data, self._model)
        calibrator = Calibrator(samples, workers=Workers(jobs, scheduler))
        parts = (
            [statistics] if isinstance(statistics, Statistics | str | os.PathLike) else statistics
        )
        if saved := list(parts or ()):
            first, *others = (s if isinstance(s, Statistics) else Statistics.load(s) for s in saved)
            assert self._model.source is not None
            merged = first.merge(*others) if others else first
            calibrator = saved_calibrator(merged, self._model.source, samples)
        quantized, report = Pipeline(Cache(self._model, calibrator), job).quantize()
        inputs = self._files(job, data)
        inputs += [Path(part) for part in saved if not isinstance(part, Statistics)]
        result = Result(self._model, quantized, report, inputs)
        if check and samples is not None:
            result._check(samples)
        return result

    def calibrate(
        self,
        recipe: RecipeSource,
        data: Data | None = None,
        *,
        target: PathLike | None = None,
        io: str | None = None,
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> Statistics:
        """The statistics that a recipe needs, for `quantize(recipe, statistics=...)`."""
        job = self._job(recipe, target=target, io=io)
        if (data := _data_of(job.recipe) if data is None else data) is None:
            raise DataError(
                "calibration needs samples; give them with --data (in Python, data=...)"
            )
        samples = load_samples(data, self._model)
        calibrator = Calibrator(samples, is_partial=True, workers=Workers(jobs, scheduler))
        Pipeline(Cache(self._model, calibrator), job).calibrate()
        assert self._model.source is not None
        model, inputs = fingerprint(self._model.source), self._files(job, data)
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
        job = self._job(recipe, target=target, io=io, strict=strict)
        pipeline = Pipeline(Cache(self._model, Calibrator(), is_dry=True), job)
        pipeline.review()
        return pipeline.report()

    def tune(
        self,
        data: Data,
        *,
        max_size: int | str | None = None,
        min_snr: float | None = None,
        max_drop: float | None = None,
        labels: PathLike | Array | None = None,
        metric: Metric | None = None,
        start: RecipeSource | None = None,
        target: PathLike | None = None,
        io: str | None = None,
    ) -> Tuned:
        """Chooses each operator's precision to meet one goal, or raises CheckError.

        `max_drop` is in points of top-1 accuracy on `labels`, or in the unit of
        `metric(outputs, numbers)`. What the rules of the recipe `start` select stays fixed.
        """
        from ptq.tuning import Goal, Start, tune

        goal = Goal.checked(max_size, min_snr, max_drop)
        return tune(self._model, data, goal, Start(start, target, io), labels, metric)

    def _job(self, recipe: RecipeSource, **overrides: object) -> Job:
        return Job.checked(load_recipe(recipe, **overrides), self._model)

    def _files(self, job: Job, data: Data | None) -> list[PathLike | None]:
        """The inputs, which no output may replace."""
        return [self._model.path, *job.recipe.files, job.recipe.target, *data_files(data)]


def _data_of(recipe: LoadedRecipe) -> Data | None:
    if isinstance(recipe.data, Images):
        return ImageFolder(recipe.data.images, mean=recipe.data.mean, std=recipe.data.std)
    # As a Path, it can never name code to run.
    return None if recipe.data is None else Path(recipe.data)
