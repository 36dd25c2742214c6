"""The Python interface."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ptq.analysis.structure import already_quantized
from ptq.calibration import Calibrator, Statistics, Workers
from ptq.calibration.statistics import fingerprint, predate_folding, saved_calibrator
from ptq.checking import Check, TensorCheck, TextCheck, checked
from ptq.data import Data, ImageFolder, Samples, Texts, data_files
from ptq.errors import DataError, Error
from ptq.evaluation import plausibility
from ptq.evaluation.gate import Gate, Verdict
from ptq.evaluation.held_out import FOLDS, GivenSamples, checked_count
from ptq.evaluation.label_check import checked_labels
from ptq.files import PathLike
from ptq.formats.litertlm import Bundle, read_bundle
from ptq.formats.task import Task
from ptq.language.text import open_for_text
from ptq.models import Draft, FloatModels
from ptq.pipeline import Pipeline
from ptq.planning.job import Cache, Job
from ptq.recipe.loading import LoadedRecipe, RecipeSource, load_recipe
from ptq.recipe.schema import Images
from ptq.reports.quantization import DataRead, Report
from ptq.result import Result, Tuned
from ptq.runtime.backends import load_stream
from ptq.targets import target_for
from ptq.text import counted
from ptq.tuning.start import Changes, Start

if TYPE_CHECKING:
    from ptq.evaluation.labels import Metric
    from ptq.graph import Array
    from ptq.language.corpus import Corpus
    from ptq.tuning.search import Goal

SavedStatistics = Statistics | PathLike
InputShapes = Mapping[str, Sequence[int]] | Sequence[int]
"""By the name of each input, which the only one can do without."""
Outcome = TypeVar("Outcome")
_log = logging.getLogger(__name__)


class Quantizer:
    """Quantizes one float model, given as a path or as the bytes of a .tflite, .litertlm or .task.

    A recipe is a built-in name, a path, a dict or a `Recipe`. `target`, `io`, `shape`, `strict`,
    `min_snr` and `max_kl` override its keys of those names. `jobs` spreads calibration over
    processes, and `scheduler` over the Dask cluster at that address. Samples that look wrong are
    refused, unless you `trust_data`.
    """

    def __init__(self, model: PathLike | bytes, *, tokenizer: PathLike | None = None) -> None:
        """With a `tokenizer`, an encoder or a language model in a .tflite file takes text."""
        self.file, self._encoder_tokenizer = open_for_text(model, tokenizer)
        self._tokenizer = None if tokenizer is None else Path(tokenizer).absolute()
        files = (each for each in (model, tokenizer) if isinstance(each, str | os.PathLike))
        self.paths = [Path(each).absolute() for each in files]
        """The files of the model and its tokenizer."""
        self._bundle = self.file if isinstance(self.file, Bundle) else None
        self._models = FloatModels(self.file)
        self._main = self._models.main

    def quantize(
        self,
        recipe: RecipeSource,
        data: Data | None = None,
        *,
        statistics: SavedStatistics | Iterable[SavedStatistics] | None = None,
        target: PathLike | None = None,
        io: str | None = None,
        shape: InputShapes | None = None,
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
        loaded = self._load(
            recipe, target=target, io=io, shape=shape, strict=strict, min_snr=min_snr, max_kl=max_kl
        )
        data = _data_of(loaded) if data is None else data
        if labels is not None and (data is None or not check or self._bundle):
            raise DataError(
                "labels serve the check of a .tflite on its samples; give them with --data, "
                "and without --no-check"
            )
        parts = (
            [statistics] if isinstance(statistics, Statistics | str | os.PathLike) else statistics
        )
        saved = list(parts or ())
        if saved or labels is not None:
            self._refuse_task("--statistics" if saved else "--labels")
        calibrator: Callable[[Samples | None], Calibrator]
        calibrator = partial(Calibrator, workers=Workers(jobs, scheduler))
        fitted = self._fitted_to(loaded)
        if saved:
            merged = self._merged(saved, tests_data=check and not trust_data)
            calibrator = partial(saved_calibrator, merged, self._main)
            if predate_folding(merged):
                fitted._models = fitted._models.unfolded()
                fitted._main = fitted._models.main
        draft = fitted._draft(loaded, data, calibrator, labels, check=check, trust_data=trust_data)
        if not check and (loaded.min_snr is not None or loaded.max_kl is not None):
            draft.report.warnings.append("with --no-check, `min_snr` and `max_kl` are not checked")
        inputs = input_files(self.paths, loaded, data, labels)
        inputs += [Path(part) for part in saved if not isinstance(part, Statistics)]
        return Result(self.file, draft, inputs, loaded, self._tokenizer)

    def calibrate(
        self,
        recipe: RecipeSource,
        data: Data | None = None,
        *,
        target: PathLike | None = None,
        io: str | None = None,
        shape: InputShapes | None = None,
        strict: bool | None = None,
        trust_data: bool = False,
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> Statistics:
        """The statistics that a recipe needs, for `quantize(recipe, statistics=...)`."""
        self._refuse_task("`ptq calibrate`")
        loaded = self._load(recipe, target=target, io=io, shape=shape, strict=strict)
        return self._fitted_to(loaded)._statistics(
            loaded, data, trust_data, Workers(jobs, scheduler)
        )

    def _statistics(
        self, loaded: LoadedRecipe, data: Data | None, trust_data: bool, workers: Workers
    ) -> Statistics:
        data = _data_of(loaded) if data is None else data
        job = self._models.jobs(loaded)[self.file.main]
        if data is None and not self._bundle:
            raise DataError(
                "calibration needs samples; give them with --data (in Python, data=...)"
            )
        samples, text = self._samples(data, loaded)
        if read := _data_read(samples, text):
            _log.info(f"Read {read}.")
        if data is not None and samples is not None and not (trust_data or self._bundle):
            given = GivenSamples(self.file.path, self._main, samples, checked_count(self._main))
            plausibility.check(data, given, sets_ranges=_sets_ranges(job), is_part=True)
        calibrator = Calibrator(samples, is_partial=True, workers=workers)
        source = Cache(self._main, calibrator)

        def measure() -> None:
            pipeline = Pipeline(source, job).prepare()
            pipeline.calibrate()
            if not self._bundle:
                pipeline.calibrate_alternatives()

        self._writing_text_if_needed(measure, calibrator)
        if calibrator.samples is None:
            raise DataError("calibration needs text; give it with --data (in Python, data=...)")
        assert self._main.source is not None
        model, count = fingerprint(self._main.source), len(calibrator.samples.numbers)
        return Statistics(model, count, calibrator.store, input_files(self.paths, loaded, data))

    def plan(
        self,
        recipe: RecipeSource,
        *,
        target: PathLike | None = None,
        io: str | None = None,
        shape: InputShapes | None = None,
        strict: bool | None = None,
    ) -> Report:
        """What each operator would get, and why not, as far as that is known without data."""
        loaded = self._load(recipe, target=target, io=io, shape=shape, strict=strict)
        return self._models.fitted_to(loaded).plan(loaded)

    def tune(
        self,
        data: Data,
        *,
        max_size: int | str | None = None,
        min_snr: float | None = None,
        max_drop: float | None = None,
        max_ram: int | str | None = None,
        max_kl: float | None = None,
        labels: PathLike | Array | None = None,
        metric: Metric | None = None,
        start: RecipeSource | None = None,
        target: PathLike | None = None,
        io: str | None = None,
        shape: InputShapes | None = None,
        trust_data: bool = False,
    ) -> Tuned:
        """Chooses each operator's precision to meet one goal, or raises CheckError.

        `max_ram` bounds TFLite Micro's arena, alone or beside that goal.
        `max_drop` is in points of top-1 accuracy on `labels`, or in the unit of
        `metric(outputs, numbers)`. What the rules of the recipe `start` select stays fixed.
        A language model takes text, and `max_size` or `max_kl`.
        """
        from ptq.tuning.search import Goal
        from ptq.tuning.tuner import tune

        self._refuse_task("`ptq tune`")
        if self._bundle:
            if any(each is not None for each in (min_snr, max_drop, max_ram, labels, metric)):
                raise Error(
                    "a language model is tuned for --max-size or --max-kl; leave out --min-snr, "
                    "--max-drop, --max-ram and --labels"
                )
            goal = Goal.of_language_model(max_size, max_kl)
            return self._tune_on_text(
                self._bundle, data, goal, start, target=target, io=io, shape=shape
            )
        if max_kl is not None:
            raise Error(
                "`tune --max-kl` is for a language model: a bundle, or a .tflite with --tokenizer; "
                "for others, use --min-snr or --max-drop"
            )
        goal = Goal.checked(max_size, min_snr, max_drop, max_ram)
        first = Start.of(start, target, io, shape)
        main = self._models.fitted_to(first.recipe).main
        draft, tuning, used = tune(
            self.file.path, main, self._as_read(data), goal, first, labels, metric, trust_data
        )
        inputs = input_files(self.paths, used, data, labels)
        return Tuned(self.file, draft, inputs, used, tuning, self._tokenizer)

    def _tune_on_text(
        self, bundle: Bundle, data: Data, goal: Goal, start: RecipeSource | None, **overrides: Any
    ) -> Tuned:
        from ptq.evaluation.language import built_in_text
        from ptq.language.corpus import Corpus
        from ptq.tuning.language import DEFAULT, Build, tune_bundle

        recipe = self._load(DEFAULT if start is None else start, **overrides)
        text, built_in = Corpus.read(bundle, self._main, data), built_in_text(bundle, self._main)

        def check(build: Build, gate: Gate) -> Verdict:
            draft, source, job, choices = build
            method = TextCheck(bundle, source, job, text, built_in, choices, lambda _: draft)
            verdict = method.evaluate(draft, gate)
            assert verdict is not None
            method.record(draft, verdict)
            return verdict

        draft, tuning = tune_bundle(self._models.fitted_to(recipe), text, recipe, goal, check)
        draft.report.data = DataRead.of_text(text)
        inputs = input_files(self.paths, recipe, data)
        return Tuned(self.file, draft, inputs, recipe, tuning, self._tokenizer)

    def _draft(
        self,
        recipe: LoadedRecipe,
        data: Data | None,
        calibrator: Callable[[Samples | None], Calibrator],
        labels: PathLike | Array | None = None,
        *,
        check: bool,
        trust_data: bool = False,
    ) -> Draft:
        """Quantizes every model of the file, the main one with the data, and checks the result."""
        models, start = self._models, Start(recipe)
        if isinstance(self.file, Task):
            if data is not None and check and not trust_data:
                plausibility.check_scaling(data)

            def alone(one: FloatModels, own: LoadedRecipe, samples: Samples | None) -> Draft:
                member = copy(self)
                member.file, member._models, member._main = one.file, one, one.main
                return member._draft(own, samples, calibrator, check=check, trust_data=trust_data)

            return models.draft_each(recipe, data, alone, partial(start.text, {}))
        jobs = models.jobs(recipe)
        job = jobs.pop(self.file.main)
        # The other models and the data come first, so that a fault shows before the long work.
        others = [models.quantize_without_data(*each) for each in jobs.items()]
        samples, text = self._samples(data, recipe)
        given, built_in = None, None
        if check and self._bundle:
            from ptq.evaluation.language import built_in_text

            built_in = built_in_text(self._bundle, self._main)
        elif check and data is not None and samples is not None:
            most = checked_count(self._main)
            given = GivenSamples(self.file.path, self._main, samples, most)
            if not trust_data:
                plausibility.check(data, given, sets_ranges=_sets_ranges(job))
            given.evaluator.labels = checked_labels(given, labels, trust_data=trust_data)
        source = Cache(self._main, calibrator(samples))
        folds = given.folds(FOLDS, source.calibrator.workers) if given else []
        if folds:  # The calibration on all samples shares its work with the first fold's.
            source.calibrator.part = folds[0].cache.calibrator

        quantize = partial(models.quantize, self.file.main, source, job)
        main, written_tokens = self._writing_text_if_needed(quantize, source.calibrator)
        draft = models.draft(main, others, partial(start.text, {}))
        if written_tokens:
            draft.report.notes.append(
                f"Calibrated on {counted(written_tokens, 'token')} that the model wrote itself; "
                "to use your own text, give --data."
            )
        draft.report.data = read = _data_read(samples, text)
        if not check:
            return draft

        def rebuild(changes: Changes) -> Draft:
            wider_job = models.jobs(start.tuned(changes))[self.file.main]
            wider = models.quantize(self.file.main, source, wider_job)
            comment = f"{recipe.name}, widened to pass the check."
            return models.draft(wider, others, partial(start.text, changes, [comment]))

        method: Check
        if self._bundle:
            method = TextCheck(self._bundle, source, job, text, built_in, main.choices, rebuild)
        else:
            evaluator = given.evaluator if given else None
            method = TensorCheck(self.file.path, source, job, evaluator, folds, main.input_ranges)
        draft = checked(draft, recipe, method)
        draft.report.data = read
        return draft

    def _as_read(self, data: Data) -> Data:
        """The data, marked as text if the model is an encoder with a tokenizer."""
        return Texts(data, self._encoder_tokenizer) if self._encoder_tokenizer else data

    def _load(self, source: RecipeSource, **overrides: Any) -> LoadedRecipe:
        recipe = load_recipe(source, **overrides)
        return recipe.model_copy(update={"target": target_for(self.file, recipe.target)})

    def _refuse_task(self, what: str) -> None:
        if isinstance(self.file, Task):
            raise Error(f"{what} is for one model, and a .task has several; unzip it and give one")

    def _fitted_to(self, recipe: LoadedRecipe) -> Quantizer:
        """A copy whose main model has the shapes that the recipe and its target fix."""
        fitted = copy(self)
        fitted._models = self._models.fitted_to(recipe)
        fitted._main = fitted._models.main
        return fitted

    def _samples(
        self, data: Data | None, recipe: LoadedRecipe
    ) -> tuple[Samples | None, Corpus | None]:
        """The samples for the main model, and for a bundle also the text that they come from."""
        if data is None:
            return None, None
        if self._bundle is None:
            return load_stream(self._as_read(data), self._main, recipe.state), None
        from ptq.language.corpus import Corpus

        corpus = Corpus.read(self._bundle, self._main, data)
        return corpus.samples(), corpus

    def _writing_text_if_needed(
        self, work: Callable[[], Outcome], calibrator: Calibrator
    ) -> tuple[Outcome, int]:
        """Does the work. If it needs data and a bundle got none, the bundle writes its own text.

        Also returns the number of tokens that were written.
        """
        try:
            return work(), 0
        except DataError:
            if not self._bundle or calibrator.samples is not None or calibrator.is_saved:
                raise
        from ptq.language.corpus import Corpus

        # With int8 weights, the model writes as well, in a fraction of the time and memory.
        int8 = cache(lambda: self._draft(self._load("int8-dynamic"), None, Calibrator, check=False))
        tokenizer = self._bundle.tokenizer

        def writer() -> Bundle:
            if self._bundle and already_quantized(self._main):
                return self._bundle
            return replace(read_bundle(int8().path(), tokenizer), label="the quantized model")

        corpus = Corpus.write(self._bundle, self._main, writer)
        calibrator.samples = corpus.samples()
        return work(), sum(map(len, corpus.written or ()))

    def _merged(self, saved: list[SavedStatistics], *, tests_data: bool) -> Statistics:
        first, *others = (s if isinstance(s, Statistics) else Statistics.load(s) for s in saved)
        merged = first.merge(*others) if others else first
        if tests_data and not self._bundle and merged.samples < plausibility.LEAST_DISTINCT:
            raise plausibility.too_few(merged.samples, merged.samples)
        return merged


def input_files(model: list[Path], recipe: LoadedRecipe, *data: Any) -> list[PathLike | None]:
    """The files that no output may replace. `data` are the samples, and any labels."""
    files = (path for each in data for path in data_files(each))
    return [*model, *recipe.files, recipe.target, *files]


def _data_read(samples: Samples | None, text: Corpus | None) -> DataRead | None:
    if text:
        return DataRead.of_text(text)
    return None if samples is None else DataRead.of(samples)


def _sets_ranges(job: Job) -> bool:
    """Whether the samples decide the range of the model's inputs."""
    return job.inputs.is_integer or any(each.mode == "static" for each in job.settings.values())


def _data_of(recipe: LoadedRecipe) -> Data | None:
    """The data that the recipe itself names."""
    if isinstance(recipe.data, Images):
        return ImageFolder(recipe.data.images, **recipe.data.model_dump(exclude={"images"}))
    # As a Path, it can never name code to run.
    return None if recipe.data is None else Path(recipe.data)
