"""Repairs a result that the check finds poor: it widens what ruins it, and only that."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from statistics import median

from ptq.errors import CheckError, DataError
from ptq.evaluation.gate import FLOOR_DB, Verdict
from ptq.evaluation.held_out import HeldOut
from ptq.graph import DType, ModelFile
from ptq.ops import FLOAT_PRECISION, Precision
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.report import NO_FLOATS
from ptq.result import Draft
from ptq.text import listed
from ptq.tuning.goals import Goal
from ptq.tuning.reasons import repairs
from ptq.tuning.search import Search, Trial
from ptq.tuning.sensitivity import Effort
from ptq.tuning.space import Space, Unit, selected_numbers
from ptq.tuning.start import Start

_MARGIN_DB = 1.5
"""Other samples and other kernels give a little less, so the search aims above the limits."""
_MADE_UP_MARGIN_DB = 4
_CLOSE_DB = 2
_WORTH_DB = 1
"""Where the limits are out of reach, a wider model has to gain this much."""
_ORDINARY = 10**-3.5
"""The harm of an 8-bit operator where it works well."""
_STANDS_OUT = 10
_HARMLESS = 10**-3
_NAMED = 5
"""Operators that a refusal names."""


def repaired(
    draft: Draft, source: Cache, job: Job, held_out: HeldOut, verdict: Verdict
) -> tuple[Draft, Verdict]:
    """The cheapest model that passes the gate, with its verdict; or raises CheckError."""
    recipe, gate, before = job.recipe, held_out.gate, draft.report
    is_all_integer = all(op.got.startswith(("static", NO_FLOATS)) for op in before.operators)
    stays_integer = _has_integer_io(job) and is_all_integer and recipe.min_snr is None

    def allows(old: Precision, new: Precision) -> bool:
        is_allowed = not recipe.strict and (new.mode == "static" or not stays_integer)
        return is_allowed and _is_as_wide(new, old)

    start, fixed = Start(recipe), selected_numbers(recipe, source.model, recipe.built_in_rules)
    fold = held_out.worst_fold(verdict)
    effort = Effort(5e8, (4, 32), min(10 ** (-gate.floor_db / 10) / 20, _HARMLESS))
    margin = _MADE_UP_MARGIN_DB if gate.is_on_made_up_samples else _MARGIN_DB
    try:
        space = Space(fold.cache if fold else source, start, fixed, allows)
        search = Search(source, start, space, held_out, effort, fold, repairs=verdict)
        _forbid_outliers(search, space)
        search.shrink(Goal(min_snr_db=gate.floor_db + margin), _CLOSE_DB)
        if all(trial.verdict.margin_db < 0 for trial in search.trials.values()):
            # The harm is of a kind that shows only in company, or on samples that were not probed.
            search.attempt(tuple(len(unit.options) - 1 for unit in space.units))
    except (CheckError, DataError) as error:
        if not verdict.losses:
            return draft, verdict
        raise verdict.refusal([f"it could not be repaired: {error}"]) from None
    best = _best(search, margin)
    if best.verdict.losses:
        raise best.verdict.refusal(_obstacles(search, space, best, job, fixed, stays_integer))
    if best is search.first:
        return draft, verdict
    quantized, report = search.quantized(best.selection, source)
    report.follow_repair(before, verdict, repairs(space, search.sensitivity, best.selection))
    report.warnings = list(dict.fromkeys([*job.warnings, *report.warnings]))
    comment = f"{before.recipe}, with the operators widened that made it fail the check."
    text = partial(start.text, space.changes(best.selection), [comment])
    return Draft(ModelFile(quantized), report, text), best.verdict


def _has_integer_io(job: Job) -> bool:
    return job.inputs.is_integer or job.outputs.is_integer


def _obstacles(
    search: Search, space: Space, best: Trial, job: Job, fixed: set[int], stays_integer: bool
) -> Iterator[str]:
    """What still does the harm in the best model, and what keeps a repair from widening it."""
    options = (unit.options[n] for unit, n in zip(space.units, best.selection, strict=True))
    harms: dict[Unit, float] = {
        unit: search.sensitivity.of(unit, option)
        for unit, option in zip(space.units, options, strict=True)
    }
    worst = max([_HARMLESS / _STANDS_OUT, *harms.values()])
    units = sorted((u for u in harms if _STANDS_OUT * harms[u] > worst), key=lambda u: -harms[u])
    ops = [op for unit in units for op in unit.ops]
    if ops:
        names = (f"#{op.number} {op.kind}" for op in ops)
        yield f"the most harm comes from {listed(names, _NAMED)}"
    if job.recipe.strict:
        yield "`strict` allows no repair; drop it, or widen those operators with rules"
    elif fixed.intersection(op.number for op in ops):
        yield "a repair leaves alone what your rules select; widen or remove those rules"
    elif job.target.cannot_dequantize(DType.INT8):
        yield f"{job.target.name} has nothing wider for them"
    elif stays_integer:
        yield (
            "a model that is all integers stays so; to allow float inside it, state a floor, "
            f"such as --min-snr {FLOOR_DB}"
        )
    if _has_integer_io(job):
        yield (
            f"its {job.inputs} inputs and {job.outputs} outputs may be too coarse themselves; "
            "try a wider --io"
        )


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


def _best(search: Search, margin_db: float) -> Trial:
    """The cheapest with that margin; failing that, the cheapest of those near the best."""
    trials = [trial for trial in search.trials.values() if not trial.verdict.losses]
    trials = trials or list(search.trials.values())
    reached = max(trial.verdict.margin_db for trial in trials)
    enough = min(margin_db, reached - _WORTH_DB)
    enough = max(enough, 0) if reached >= 0 else enough
    return min((trial for trial in trials if trial.verdict.margin_db >= enough), key=search.cost)
