"""Tuning from end to end: list the options, measure their effects, search, and write the recipe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ptq.calibration import Calibrator
from ptq.data import Data
from ptq.errors import DataError, Error
from ptq.evaluation import plausibility
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.evaluation.gate import Gate, Verdict
from ptq.evaluation.held_out import FOLDS, GivenSamples, HeldOut, checked_count
from ptq.evaluation.label_check import checked_labels
from ptq.evaluation.labels import Metric
from ptq.evaluation.timing import timed
from ptq.files import PathLike
from ptq.formats import ModelFile
from ptq.graph import Array, Model
from ptq.models import Draft, RecipeText
from ptq.ops.weights import multiplications
from ptq.planning.job import Cache, Job
from ptq.recipe.loading import LoadedRecipe
from ptq.reports.quantization import DataRead
from ptq.reports.tuning import Point, Tuning
from ptq.runtime.backends import load_stream
from ptq.targets import load_target
from ptq.text import counted
from ptq.tuning.ram import OutOfRam, require_arena
from ptq.tuning.search import Goal, Search, Trial
from ptq.tuning.sensitivity import Effort
from ptq.tuning.space import Selection, Space, selected_numbers
from ptq.tuning.start import Changes, Start

FEW_SAMPLES = 64
HEAVY_WORK = 5e10
"""Multiplications over all samples. Beyond this, only one fold is evaluated."""
_EFFORT = Effort(work=4e9, samples=(8, 64), negligible=0)
_SAFE_DB = 3
"""With this margin, the check of `apply` passes too, though it holds out fewer samples."""


def tune(
    original: Path,
    model: Model,
    data: Data,
    goal: Goal,
    start: Start,
    labels: PathLike | Array | None,
    metric: Metric | None,
    trust_data: bool,
) -> tuple[Draft, Tuning, LoadedRecipe]:
    """Returns the chosen model, the record of the search, and the recipe that it started from."""
    if goal.max_ram is not None:
        start = start.with_default_target("tflite-micro")
        require_arena(load_target(start.recipe.target))
    Job.checked(start.recipe, model)
    if metric is not None and (labels is not None or not callable(metric)):
        raise Error("`metric` should be a function, and takes the place of `labels`")
    samples = load_stream(data, model, start.recipe.state)
    given = GivenSamples(original, model, samples, len(samples), metric)
    if not trust_data:
        plausibility.check(data, given, sets_ranges=True)
    if metric is None:
        given.evaluator.labels = checked_labels(given, labels, trust_data=trust_data)
    has_labels = given.evaluator.labels is not None
    if goal.max_drop is not None and not has_labels and metric is None:
        raise Error("--max-drop needs --labels (in Python, labels or a metric); or use --min-snr")
    held_out = _held_out(model, given, _gate(goal, start))
    source = Cache(model, Calibrator(samples))
    search = _search(source, start, held_out, goal)
    space, start = search.space, search.space.start
    best = search.best(goal)

    quantized, report = search.quantized(best.selection, source)
    draft = Draft(ModelFile(quantized), report, recipe_text(space, best, goal))
    evaluator = Evaluator(original, given.picked(checked_count(model)))
    _check(draft, best.verdict, held_out.gate, evaluator)
    under_apply = Gate.of(start.recipe).verdict(best.verdict.comparison)
    draft.needs_no_repair = under_apply.margin_db > _SAFE_DB
    report.timing = timed(original, draft.path(), samples, space.job.target)
    report.data = DataRead.of(samples)
    held_back = best.verdict.comparison.samples
    report.warnings += _sample_warnings(goal, held_back, has_labels=has_labels)
    tuning = tuning_record(space, search.trials, best, goal, draft, len(samples.numbers))
    return draft, tuning, start.recipe


def recipe_text(space: Space, best: Trial, goal: Goal) -> RecipeText:
    error = f"SNR {best.snr_db:.1f} dB" if best.kl is None else f"KL {best.kl:.3g}"
    comments = [
        f"Made by `ptq tune` for {goal}: {best.nbytes:,} bytes, {error}.",
        "With the same model and data, `ptq apply` gives the same file.",
    ]
    return partial(space.start.text, space.pinned_changes(best.selection), comments)


def tuning_record(
    space: Space,
    trials: Mapping[Selection, Trial],
    best: Trial,
    goal: Goal,
    draft: Draft,
    samples: int,
) -> Tuning:
    points = [
        Point(
            bytes=trial.nbytes,
            snr_db=trial.snr_db,
            drop=trial.drop if trial.kl is None else None,
            kl=trial.kl,
            arena_bytes=trial.arena_bytes,
            meets_goal=trial.meets(goal),
            is_start=not any(trial.selection),
            is_chosen=trial is best,
            changes=_described(space.changes(trial.selection)),
        )
        for trial in trials.values()
    ]
    return Tuning(
        goal=str(goal),
        bytes=best.nbytes,
        snr_db=best.snr_db,
        drop=best.drop if best.kl is None else None,
        kl=best.kl,
        arena_bytes=best.arena_bytes,
        samples=samples,
        held_back_samples=best.verdict.comparison.samples,
        points=sorted(points, key=lambda point: point.bytes),
        recipe=draft.recipe(folder=Path(), is_checked=draft.needs_no_repair),
        report=draft.report,
    )


def _gate(goal: Goal, start: Start) -> Gate:
    """The starting recipe's gate, unless an accuracy goal replaces its limit."""
    gate = Gate.of(start.recipe)
    if goal.min_snr_db is not None:
        gate = Gate(goal.min_snr_db, gate.max_kl)
    elif goal.max_drop is not None:
        gate = replace(gate, is_enforced=False)
    return replace(gate, holds_on_other_samples=True)


def _held_out(model: Model, given: GivenSamples, gate: Gate) -> HeldOut:
    samples = given.evaluator.samples
    is_heavy = len(samples.numbers) * sum(map(multiplications, model.operators)) > HEAVY_WORK
    if not (folds := given.folds(1 if is_heavy else FOLDS)):
        raise DataError(
            "one sample is too few, as tuning holds some back from calibration; "
            "give a hundred or more, for each signature"
        )
    given.evaluator.record()
    return HeldOut(given.evaluator, gate, folds)


def _check(draft: Draft, verdict: Verdict, gate: Gate, evaluator: Evaluator) -> None:
    """Raises if the held-out `verdict` fails the gate, or the draft itself clearly does."""
    if gate.is_enforced and verdict.losses:
        raise verdict.refusal(["no better model meets the goal"], in_recipe=True)
    own = gate.verdict(evaluator.compare(Candidate(draft.path()), stage="Checking"))
    # The search ends at a limit, which the draft may miss by chance on other samples.
    is_poor = any(each.margin_db < -_SAFE_DB and not each.is_tolerated for each in own.findings)
    if gate.is_enforced and is_poor:
        cause = "it passed on held-out samples, so a few of the others may be outliers"
        raise own.refusal([cause], in_recipe=True)
    is_finite = all(output.is_finite for output in own.comparison.outputs)
    draft.report.record(verdict if is_finite else own)


def _search(source: Cache, start: Start, held_out: HeldOut, goal: Goal) -> Search:
    fold = held_out.folds[0]
    space = Space(fold.cache, start, selected_numbers(start.recipe, source.model))
    try:
        return Search(source, space, held_out, _EFFORT, fold, max_ram=goal.max_ram)
    except OutOfRam:
        if leaner := start.leaner():
            return _search(source, leaner, held_out, goal)
        raise


def _sample_warnings(goal: Goal, held_back: int, *, has_labels: bool) -> list[str]:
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
        + (f"/{p.granularity}" if isinstance(p.granularity, int) else "")
        + (f"A{p.activations.bits}" if p.activations else "")
        + "D" * (p.mode == "dynamic")
        or "float"
        for p in changes.values()
    )
    return ", ".join(f"{count} {types}" for types, count in sorted(counts.items())) or "none"
