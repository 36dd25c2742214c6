"""Repairs a result that fails the check: widens the sensitive operators, and says why."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from ptq.calibration import Measurements, Peaks, Request
from ptq.errors import CheckError, DataError, RecipeError
from ptq.evaluation.evaluator import Candidate
from ptq.evaluation.gate import FLOOR_DB, Refusal, Verdict
from ptq.evaluation.held_out import Fold, HeldOut
from ptq.evaluation.metrics import decibels
from ptq.formats import ModelFile
from ptq.graph import DType, Model, Tensor
from ptq.models import Draft
from ptq.ops import Precision, data_inputs
from ptq.pipeline import Pipeline
from ptq.planning.choose import Choice
from ptq.planning.job import Cache, Job
from ptq.reports.quantization import Repair
from ptq.targets import Status
from ptq.text import listed
from ptq.tuning.search import Goal, Search, Trial
from ptq.tuning.sensitivity import ORDINARY, Effort
from ptq.tuning.space import (
    Selection,
    Space,
    activations,
    has_narrow_weights,
    is_as_wide,
    selected_numbers,
    widenings,
)
from ptq.tuning.start import Changes, Start

_MARGIN_DB = 1.5
"""Other samples and other kernels give a little less, so the search aims above the limits."""
_UNSURE_MARGIN_DB = 4
"""The same where figures are rough: on made-up samples, and for the answers of two classes."""
_OVERFITTED_DB = 3
_CLOSE_DB = 2
_WORTH_DB = 1
"""Where the limits are out of reach, a wider model has to gain this much."""
_SLIGHT = 10**-3
"""An operator with a lower sensitivity never counts as an outlier."""
_STANDS_OUT = 10
_MATTERS = 1 / 6
"""An outlier has at least this share of the noise that all operators would typically add."""
_UNEVEN = 30
"""Features that differ by this factor leave the smallest under three bits of eight."""
_NAMED = 5
"""How many operators a refusal names."""


class Widening(NamedTuple):
    changes: Changes
    repairs: list[Repair]
    verdict: Verdict


def widen_in_steps(
    model: Model,
    job: Job,
    choices: Collection[Choice],
    evaluate: Callable[[Changes], Verdict],
    *,
    to_float: bool = False,
) -> Widening | None:
    """The first coarse step that passes, or else the last one that could be built and run."""
    last = None
    for changes, records in widenings(model, job, choices, to_float=to_float):
        with suppress(CheckError, DataError, RecipeError):
            last = Widening(changes, records, evaluate(changes))
            if not last.verdict.losses:
                break
    return last


def redrafted(draft: Draft, source: Cache, job: Job, changes: Changes, why: str) -> Draft:
    """Makes the draft again, by the job with these changes. Its saved recipe says `why`."""
    start, name = Start(job.recipe), draft.report.recipe
    model, report = Pipeline(source, Job.checked(start.tuned(changes), source.model)).quantize()
    report.recipe, report.was_quantized = name, draft.report.was_quantized
    report.warnings = list(dict.fromkeys([*job.warnings, *report.warnings]))
    return Draft(ModelFile(model), report, partial(start.text, changes, [f"{name}, {why}."]))


class Repairer:
    def __init__(
        self, draft: Draft, source: Cache, job: Job, held_out: HeldOut, verdict: Verdict
    ) -> None:
        self._draft, self._source, self._job = draft, source, job
        self._held_out, self._verdict = held_out, verdict
        recipe, operators = job.recipe, draft.report.operators
        self._start = Start(recipe)
        self._fixed = selected_numbers(recipe, source.model, recipe.built_in_rules)
        is_all_integer = all(op.precision.mode == "static" for op in operators if op.precision)
        # A CPU runs float between integer inputs and outputs, and far faster than int16.
        promises_integers = _has_integer_io(job) and not job.target.has_cpu_speeds
        self._stays_integer = promises_integers and is_all_integer and recipe.min_snr is None
        self._has_float = job.target.cannot_dequantize(DType.INT8) is None

    def run(self) -> tuple[Draft, Verdict]:
        """The cheapest model that passes the gate, with its verdict; or raises CheckError."""
        if self._is_repaired():
            return self._draft, self._verdict
        try:
            return self._by_search()
        except (CheckError, DataError) as error:
            if not self._verdict.losses:
                return self._draft, self._verdict
            allows_float = self._has_float and not (self._job.recipe.strict or self._stays_integer)
            if allows_float and (found := self._by_steps()):
                return found
            if isinstance(error, Refusal):
                raise
            raise self._verdict.refusal([f"it could not be repaired: {error}"]) from None

    def _is_repaired(self) -> bool:
        """Whether its methods give it the margin, and no more noise than its depth explains."""
        ordinary = ORDINARY * sum(op.is_quantized for op in self._draft.report.operators)
        is_ordinary = self._verdict.comparison.least_snr_db >= decibels(1, ordinary)
        return is_ordinary and self._verdict.margin_db >= self._margin_db()

    def _by_search(self) -> tuple[Draft, Verdict]:
        gate, fold = self._held_out.gate, self._overfitted_fold()
        negligible = min(10 ** (-gate.floor_db / 10) / 20, _SLIGHT)
        effort = Effort(5e8, (4, 32), negligible)
        space = Space(fold.cache if fold else self._source, self._start, self._fixed, self._allows)
        search = Search(self._source, space, self._held_out, effort, fold, repairs=self._verdict)
        has_outliers = _forbid_outliers(search)
        search.shrink(Goal(min_snr_db=gate.floor_db + self._margin_db()), _CLOSE_DB)
        if all(trial.verdict.margin_db < 0 for trial in search.trials.values()):
            # The error needs several operators together, or samples that were not probed.
            search.attempt(space.widest)
        best = _best(search, self._margin_db(), has_outliers)
        if best.verdict.losses:
            raise best.verdict.refusal(self._obstacles(search, best))
        if best is search.first:
            return self._draft, self._verdict
        records = _records(search, best.selection, negligible)
        return self._drafted(space.pinned_changes(best.selection), records), best.verdict

    def _by_steps(self) -> tuple[Draft, Verdict] | None:
        """The last resort, which ends with all in float that the user's rules leave open."""
        choices = Pipeline(self._source, self._job).prepare().choices.values()

        def evaluate(changes: Changes) -> Verdict:
            return self._held_out.verdict(partial(self._model, changes), self._source)

        step = widen_in_steps(self._source.model, self._job, choices, evaluate, to_float=True)
        if step is None or step.verdict.losses:
            return None
        return self._drafted(step.changes, step.repairs), step.verdict

    def _overfitted_fold(self) -> Fold | None:
        """The worst fold, if the result is good on its calibration samples but not on others."""
        held_out = self._held_out
        if not (fold := held_out.worst_fold(self._verdict)):
            return None
        seen = held_out.evaluator.compare(Candidate(self._draft.path()), stage="Checking")
        enough = min(0, self._verdict.margin_db + _OVERFITTED_DB)
        return fold if held_out.gate.verdict(seen).margin_db >= enough else None

    def _allows(self, old: Precision, new: Precision) -> bool:
        keeps_promise = new.mode == "static" or not self._stays_integer
        return keeps_promise and not self._job.recipe.strict and is_as_wide(new, old)

    def _margin_db(self) -> float:
        outputs, gate = self._verdict.comparison.outputs, self._held_out.gate
        is_binary = any(output.changed_answers is not None for output in outputs)
        is_unsure = (gate.is_on_made_up_samples or is_binary) and gate.min_snr is None
        return _UNSURE_MARGIN_DB if is_unsure else _MARGIN_DB

    def _model(self, changes: Changes, source: Cache) -> Model:
        return Pipeline(source, Job.checked(self._start.tuned(changes), source.model)).quantize()[0]

    def _drafted(self, changes: Changes, records: list[Repair]) -> Draft:
        why = "with the operators widened that made it fail the check"
        draft = redrafted(self._draft, self._source, self._job, changes, why)
        draft.report.follow_repair(self._draft.report, self._verdict, records)
        return draft

    def _obstacles(self, search: Search, best: Trial) -> Iterator[str]:
        """Yields the sensitive operators of the best model, and why they cannot be widened."""
        job, chosen = self._job, zip(search.space.units, best.selection, strict=True)
        noises = {unit: search.sensitivity.of(unit, unit.options[n]) for unit, n in chosen}
        worst = max([_SLIGHT / _STANDS_OUT, *noises.values()])
        units = [unit for unit, noise in noises.items() if _STANDS_OUT * noise > worst]
        ops = [op for unit in sorted(units, key=lambda unit: -noises[unit]) for op in unit.ops]
        if ops:
            names = (f"#{op.number} {op.kind}" for op in ops)
            yield f"the most error comes from {listed(names, _NAMED)}"
        if job.recipe.strict:
            yield "`strict` allows no repair; drop it, or widen operators with rules"
        elif self._fixed.intersection(op.number for op in ops):
            yield "a repair leaves alone what your rules select; widen or remove those rules"
        elif ops and not self._has_float:
            yield f"{job.target.name} has nothing wider for them"
        elif self._stays_integer and self._has_float:
            yield (
                "a model that is all integers stays so; to allow float inside it, state a floor, "
                f"such as --min-snr {FLOOR_DB}"
            )
        entries = search.space.model.entries
        model_io = {t for e in entries for t in (*e.inputs.values(), *e.outputs.values())}
        is_at_io = all(model_io.intersection(op.operands + op.outputs) for op in ops)
        is_unexplained = sum(noises.values()) < min(10 ** (-best.level_db / 10), 1) / 2
        if _has_integer_io(job) and (is_at_io or is_unexplained):
            io = f"{job.inputs} inputs and {job.outputs} outputs"
            yield f"its {io} may be too coarse themselves; try a wider --io"


def _has_integer_io(job: Job) -> bool:
    return job.inputs.is_integer or job.outputs.is_integer


def _forbid_outliers(search: Search) -> bool:
    """Rules out each choice that stands out from the ordinary rounding noise of its kind.

    Returns whether the first model has such a choice.
    """
    sensitivity, units = search.sensitivity, search.space.units
    starts = [(unit, unit.options[0]) for unit in units]
    narrow = [sensitivity.of_weights(u, first) for u, first in starts if has_narrow_weights(first)]
    noises = [sensitivity.of(unit, first) for unit, first in starts]
    typical = median([*filter(None, noises), _SLIGHT / _STANDS_OUT])
    # In a deep model, widening gains nothing unless the choice matters beside all others.
    most = max(_SLIGHT, max(_STANDS_OUT, _MATTERS * len(units)) * min(typical, ORDINARY))
    most_of_weights = max(most, _STANDS_OUT * median(narrow or [0]))
    has_outliers = False
    for place, unit in enumerate(units):
        excesses = [
            max(
                sensitivity.of_weights(unit, each) / most_of_weights,
                sensitivity.of_compute(unit, each) / most,
            )
            for each in unit.options
        ]
        for number, excess in enumerate(excesses):
            if excess > max(1, 2 * min(excesses)):
                search.program.forbid(place, number)
                has_outliers |= number == 0
    return has_outliers


def _best(search: Search, margin_db: float, first_has_outliers: bool) -> Trial:
    """The cheapest trial with that margin; failing that, the cheapest of those near the best."""
    trials = [trial for trial in search.trials.values() if not trial.verdict.losses]
    trials = trials or list(search.trials.values())
    reached = max(trial.verdict.margin_db for trial in trials)
    if first_has_outliers and reached >= search.first.verdict.margin_db + _WORTH_DB:
        trials = [trial for trial in trials if trial is not search.first]
    enough = min(margin_db, reached - _WORTH_DB)
    enough = max(enough, 0) if reached >= 0 else enough
    return min((trial for trial in trials if trial.verdict.margin_db >= enough), key=search.cost)


def _records(search: Search, selection: Selection, negligible: float) -> list[Repair]:
    """What was widened and why, the most sensitive operator first."""
    space, sensitivity = search.space, search.sensitivity
    changes = space.changes(selection)
    tensors = (tensor for old in changes for tensor in activations(old.op) if tensor.shape)
    measured = space.pipeline.measure(Request(Peaks, t, is_optional=True) for t in tensors)
    found = []
    for unit, number in zip(space.units, selection, strict=True):
        first, chosen = unit.options[0], unit.options[number]
        of_weights = sensitivity.of_weights(unit, first) - sensitivity.of_weights(unit, chosen)
        noise = sensitivity.of(unit, first)
        for old in filter(changes.__contains__, first):
            status, why = space.job.target.check(old.op, old.got)
            if noise < _SLIGHT and status is Status.SLOW and old.got.activations is not DType.INT16:
                reason = why
            elif noise < negligible:
                reason = "it stands between widened operators, or its small error adds to theirs"
            else:
                cause = f"its weights lose too much in {old.got.weights}"
                if of_weights <= noise / 2:
                    cause = _of_values(old, space, measured)
                left = max(decibels(1, noise), 0)
                reason = f"{cause}, and alone it leaves {left:.0f} dB{' or less' * (not left)}"
            found.append((-noise, old.op.number, Repair.of(old, changes[old], reason)))
    return [record for *_, record in sorted(found, key=lambda each: each[:2])]


def _of_values(choice: Choice, space: Space, measured: Measurements) -> str:
    for tensor, least, greatest in _feature_spans(choice, measured):
        if greatest > _UNEVEN * least:
            features = f"the {tensor.shape[-1]} features of {_named(tensor, choice)}"
            return f"{features} span {least:.3g} to {greatest:.{6 if greatest >= 1000 else 3}g}"
    dtype = choice.got.activations or "int8"
    seen = {t: found for t in activations(choice.op) if (found := space.pipeline.ranges.of(t))}
    if not seen:
        return f"its input loses too much in {dtype}"
    low, high = seen[widest := max(seen, key=lambda tensor: seen[tensor].peak)].limits
    return f"{_named(widest, choice)} runs from {low:.3g} to {high:.3g}, too far for {dtype}"


def _feature_spans(choice: Choice, measured: Measurements) -> Iterator[tuple[Tensor, float, float]]:
    """The least and the greatest size among the features of each tensor that are not dead."""
    constants = [tensor for tensor in data_inputs(choice.op).values() if tensor.is_constant]
    for tensor in [*constants, *activations(choice.op)]:
        if tensor.is_constant:
            peaks = np.abs(tensor.real()).reshape(-1, *tensor.shape[-1:]).max(0, initial=0)
        else:
            found = measured.get(Request(Peaks, tensor))
            peaks = found.peaks if found else np.zeros(0)
        if np.ndim(peaks) and (alive := peaks[(peaks > 0) & np.isfinite(peaks)]).size > 1:
            yield tensor, float(alive.min()), float(alive.max())


def _named(tensor: Tensor, choice: Choice) -> str:
    if tensor in choice.op.outputs:
        return "its output"
    return "its constant" if tensor.is_constant else "its input"
