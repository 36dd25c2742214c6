"""Holds a result against the float model and the recipe's `min_snr`, and has it repaired."""

from __future__ import annotations

from ptq.data import Samples
from ptq.errors import CheckError
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.result import POOR_SNR_DB, Result


def checked(result: Result, source: Cache, job: Job, samples: Samples | None) -> Result:
    """The result itself, unless it is below the floor and a better one is found."""
    recipe, floor = job.recipe, job.recipe.min_snr
    if samples is None:
        if recipe.states_floor:
            result.report.warnings.append(
                "`min_snr` was not checked; that takes data, and no --no-check"
            )
        return result
    samples = result._check(samples)
    if _is_below(result, floor) and not recipe.strict:
        result = _repaired(result, source, job, samples)
    if recipe.states_floor and _is_below(result, floor) and (worst := result.report.worst_output):
        way = "drop `strict` to have it repaired" if recipe.strict else "no repair does better"
        raise CheckError(
            f"{worst.shortfall}, below the required {floor:g} dB, so nothing was written; {way}. "
            "Ask for less, or change the rules with `select`, the io types or the target"
        )
    result._warn_if_poor(
        min(floor, POOR_SNR_DB) if floor is not None and recipe.states_floor else POOR_SNR_DB
    )
    result._time(samples, job.target)
    return result


def _is_below(result: Result, floor: float | None) -> bool:
    worst = result.report.worst_output
    return floor is not None and worst is not None and worst.least_snr_db < floor


def _repaired(result: Result, source: Cache, job: Job, samples: Samples) -> Result:
    from ptq.tuning.repair import repaired

    try:
        found = repaired(source, job, samples, result.report)
    except CheckError as error:
        result.report.warnings.append(f"the result could not be repaired: {error}")
        return result
    if found is None:
        return result
    better = Result(
        source.model,
        found.model,
        found.report,
        result._inputs,
        found.recipe,
        job.recipe.state,
    )
    better._check(samples)
    return better
