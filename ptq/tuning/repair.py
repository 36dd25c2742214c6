"""Repairs a result that the check finds poor: it widens what ruins it, and only that."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ptq.data import Samples
from ptq.graph import DType, Model
from ptq.ops import FLOAT_PRECISION, Precision
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.report import NO_FLOATS, Report
from ptq.tuning.goals import Goal
from ptq.tuning.judge import Judge
from ptq.tuning.reasons import repairs
from ptq.tuning.search import Search, Trial
from ptq.tuning.sensitivity import Effort
from ptq.tuning.space import Space, selected_numbers
from ptq.tuning.start import Start

_MARGIN_DB = 1.5
"""Other samples and other kernels give a little less, so the search aims above the floor."""
_CLOSE_DB = 2
_WORTH_DB = 1
"""Where the floor is out of reach, a wider model has to gain this much."""
_ORDINARY = 10**-3.5
"""The harm of an 8-bit operator where it works well."""
_STANDS_OUT = 10
_HARMLESS = 10**-3


class Repaired(NamedTuple):
    model: Model
    report: Report
    recipe: Callable[[Path], str]


def repaired(source: Cache, job: Job, samples: Samples, before: Report) -> Repaired | None:
    """The cheapest model above the floor, or else the best. None if that is the one at hand."""
    recipe, model = job.recipe, source.model
    assert recipe.min_snr is not None
    has_integer_ends = job.inputs.is_integer or job.outputs.is_integer
    is_all_integer = all(op.got.startswith(("static", NO_FLOATS)) for op in before.operators)
    stays_integer = has_integer_ends and is_all_integer and not recipe.states_floor

    def allows(old: Precision, new: Precision) -> bool:
        return _is_as_wide(new, old) and (new.mode == "static" or not stays_integer)

    start = Start(recipe)
    space = Space(source, start, selected_numbers(recipe, model, recipe.built_in_rules), allows)
    if not any(unit.options[1:] for unit in space.units):
        return None
    judge = Judge(
        [(source, samples if samples.are_a_stream(model) else samples.in_canonical_order())]
    )
    negligible = min(10 ** (-recipe.min_snr / 10) / 20, _HARMLESS)
    search = Search(source, start, space, judge, Effort(5e8, (4, 32), negligible), is_repair=True)
    _forbid_outliers(search, space)
    search.shrink(Goal(min_snr_db=recipe.min_snr + _MARGIN_DB), _CLOSE_DB)
    if all(trial.snr_db < recipe.min_snr for trial in search.trials.values()):
        # The harm is of a kind that shows only in company, or on samples that were not probed.
        search.attempt(tuple(len(unit.options) - 1 for unit in space.units))
    best = _best(search, recipe.min_snr)
    if best is search.first:
        return None
    quantized, report = search.quantized(best.selection, source)
    report.recipe, report.repaired_from_db = before.recipe, search.first.snr_db
    report.repairs = repairs(space, search.sensitivity, best.selection)
    report.warnings = list(dict.fromkeys([*job.warnings, *report.warnings]))
    asked = {(op.index, op.type): op for op in before.operators}
    reasons = {each.index: [each.reason] for each in report.repairs}
    for op in report.operators:
        if old := asked.get((op.index, op.type)):
            op.asked = old.asked
            op.reasons = (
                [] if op.got == op.asked else reasons.get(op.index) or op.reasons or old.reasons
            )
    comment = (
        f"{before.recipe}, with the operators widened that kept it below {recipe.min_snr:g} dB."
    )
    text = partial(start.text, space.changes(best.selection), [comment])
    return Repaired(quantized, report, text)


def _is_as_wide(new: Precision, old: Precision) -> bool:
    def bits(precision: Precision) -> tuple[int, int]:
        rounded = (
            9 if precision.mode == "dynamic" else (precision.activations or DType.FLOAT32).bits
        )
        return (precision.weights or DType.FLOAT32).bits, rounded

    return new == FLOAT_PRECISION or all(map(int.__ge__, bits(new), bits(old)))


def _forbid_outliers(search: Search, space: Space) -> None:
    """Rules out each choice that stands out from the ordinary rounding noise of its kind."""
    sensitivity, starts = search.sensitivity, [(unit, unit.options[0]) for unit in space.units]
    narrow = [
        sensitivity.of_weights(unit, option)
        for unit, option in starts
        if any(choice.got.weights and choice.got.weights.bits < 8 for choice in option)
    ]
    typical = median(
        filter(None, [sensitivity.of(*each) for each in starts] + [_HARMLESS / _STANDS_OUT])
    )
    most = max(_HARMLESS, _STANDS_OUT * min(typical, _ORDINARY))
    most_of_weights = max(most, _STANDS_OUT * median(narrow or [0]))
    for place, unit in enumerate(space.units):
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


def _best(search: Search, floor: float) -> Trial:
    trials = search.trials.values()
    reached = max(trial.snr_db for trial in trials)
    enough = min(floor + _MARGIN_DB, reached - _WORTH_DB)
    enough = max(enough, floor) if reached >= floor else enough
    return min((trial for trial in trials if trial.snr_db >= enough), key=search.cost)
