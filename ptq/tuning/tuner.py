"""Tuning from end to end: list the options, measure their effects, search, and write the recipe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from ptq.calibration import Calibrator
from ptq.data import Data, Samples, data_files, load_labels
from ptq.errors import Error
from ptq.files import PathLike
from ptq.graph import Array, Model
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.result import Result
from ptq.runtime import load_stream
from ptq.targets import load_target
from ptq.text import counted
from ptq.tuning.goals import Goal
from ptq.tuning.judge import Judge
from ptq.tuning.ram import OutOfRam, require_arena
from ptq.tuning.scores import Drop, Metric, metric_drop, top1_drop
from ptq.tuning.search import Search
from ptq.tuning.sensitivity import Effort
from ptq.tuning.space import Space, selected_numbers
from ptq.tuning.start import Changes, Start
from ptq.tuning.summary import Point, Tuning

FEW_SAMPLES = 64
_CHECKED_SAMPLES = 16
_EFFORT = Effort(work=4e9, samples=(8, 64), negligible=0)


class Tuned(Result):
    """`Quantizer.tune` makes it: a `Result`, with its recipe and the points that were tried."""

    def __init__(
        self,
        original: Model,
        quantized: Model,
        tuning: Tuning,
        inputs: Iterable[PathLike | None],
        recipe: Callable[[Path], str],
        state: Mapping[str, str],
    ) -> None:
        super().__init__(original, quantized, tuning.report, inputs, recipe, state)
        self.tuning = tuning
        """The goal, what was reached, and every model that was tried. Print it for a summary."""

    def save_report(self, path: PathLike) -> None:
        """An HTML page that draws accuracy over size."""
        from ptq.evaluation.report import write_page

        name = self._original.path.name if self._original.path else "model"
        write_page("tuning.html", path, self._inputs, tuning=self.tuning, name=name)


def tune(
    model: Model,
    data: Data,
    goal: Goal,
    start: Start,
    labels: PathLike | Array | None,
    metric: Metric | None,
) -> Tuned:
    if goal.max_ram is not None:
        start = start.with_default_target("tflite-micro")
        require_arena(load_target(start.recipe.target))
    Job.checked(start.recipe, model)
    samples = load_stream(data, model, start.recipe.state)
    judge = Judge.cross_validating(model, samples, _drop(goal, samples, labels, metric))
    source = Cache(model, Calibrator(samples))
    start, space, search = _search(source, start, judge, goal)
    best = search.best(goal)

    quantized, report = search.quantized(best.selection, source)
    held_back = judge.count
    report.warnings += _doubts(goal, held_back, has_labels=labels is not None)
    comments = [
        f"Made by `ptq tune` for {goal}: {best.nbytes:,} bytes, SNR {best.snr_db:.1f} dB.",
        "With the same model and data, `ptq apply` gives the same file.",
    ]
    points = [
        Point(
            bytes=trial.nbytes,
            snr_db=trial.snr_db,
            drop=trial.drop,
            arena_bytes=trial.arena_bytes,
            meets_goal=trial.meets(goal),
            is_start=not any(trial.selection),
            is_chosen=trial is best,
            changes=_described(space.changes(trial.selection)),
        )
        for trial in search.trials.values()
    ]
    text = partial(start.text, space.changes(best.selection), comments)
    tuning = Tuning(
        goal=str(goal),
        bytes=best.nbytes,
        snr_db=best.snr_db,
        drop=best.drop,
        arena_bytes=best.arena_bytes,
        samples=len(samples.numbers),
        held_back_samples=held_back,
        points=sorted(points, key=lambda point: point.bytes),
        recipe=text(Path()),
        report=report,
    )
    result = Tuned(
        model,
        quantized,
        tuning,
        [model.path, *input_files(start, data, labels)],
        text,
        start.recipe.state,
    )
    result._check(samples.numbered(samples.numbers[:_CHECKED_SAMPLES]))
    result._time(samples, space.job.target)
    result._warn_if_poor()
    return result


def _search(source: Cache, start: Start, judge: Judge, goal: Goal) -> tuple[Start, Space, Search]:
    space = Space(judge.folds[0][0], start, selected_numbers(start.recipe, source.model))
    try:
        return start, space, Search(source, start, space, judge, _EFFORT, max_ram=goal.max_ram)
    except OutOfRam:
        if leaner := start.leaner():
            return _search(source, leaner, judge, goal)
        raise


def input_files(start: Start, data: Data, labels: PathLike | Array | None) -> list[PathLike | None]:
    """Beside the model, what no output may replace."""
    return [*start.recipe.files, start.recipe.target, *data_files(data), *data_files(labels)]


def _drop(
    goal: Goal, samples: Samples, labels: PathLike | Array | None, metric: Metric | None
) -> Drop | None:
    if metric is not None:
        if labels is not None or not callable(metric):
            raise Error("`metric` should be a function, and takes the place of `labels`")
        return partial(metric_drop, metric)
    if labels is not None:
        return partial(top1_drop, load_labels(labels, samples))
    if goal.max_drop is not None:
        raise Error("--max-drop needs --labels (in Python, labels or a metric); or use --min-snr")
    return None


def _doubts(goal: Goal, held_back: int, *, has_labels: bool) -> list[str]:
    only = f"only {counted(held_back, 'sample')} could be held back"
    if goal.max_drop is not None and has_labels and held_back * goal.max_drop < 300:
        return [
            f"{only}, too few to be sure of {goal}: one answer is {100 / held_back:.2g} points; "
            "give more, or check the result on others with `ptq validate --labels`"
        ]
    if held_back < FEW_SAMPLES:
        return [
            f"{only}, too few for exact figures: an SNR may be off by 2 dB or more; "
            "give more, or check the result on others with `ptq validate`"
        ]
    return []


def _described(changes: Changes) -> str:
    """Such as `3 W4A8, 1 A16`: the bits of weights and activations, and how many have them."""
    counts = Counter(
        (f"W{p.weights.bits}" if p.weights else "")
        + (f"A{p.activations.bits}" if p.activations else "")
        + "D" * (p.mode == "dynamic")
        or "float"
        for p in changes.values()
    )
    return ", ".join(f"{count} {types}" for types, count in sorted(counts.items())) or "none"
