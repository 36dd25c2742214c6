"""Refuses samples that cannot be what the model will see.

A result is only as good as its samples: on wrong ones it agrees with the float model, and then
fails on real inputs.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from ptq.data import Data, ImageFolder, Samples
from ptq.errors import DataError, ModelError
from ptq.evaluation.evaluator import Evaluator
from ptq.evaluation.logits import LOGITS
from ptq.evaluation.tasks import as_classes
from ptq.graph import Array, Model, Tensor
from ptq.graph.descriptions import ENTRY, image_ranges
from ptq.graph.states import successor
from ptq.ops.masks import mask_inputs
from ptq.text import counted, quoted

LEAST_DISTINCT = 8
_SLACK = 0.05
"""Of an image's range. Resampling in floats overshoots a little."""
_DIMMEST = 1 / 50
_FAR = 10
"""A range that is this many times too wide costs over three bits of eight."""
_FEW = 0.05
_SURE_OF_TWO = 64
"""With two classes, fewer samples than this can all have one by chance."""
_RESCALINGS = {"multiplied by 255": 255, "divided by 255": 1 / 255}
_RESCALED_SAMPLES = 32


class _Extremes(NamedTuple):
    """Of one input."""

    numbers: list[int]
    lows: list[float]
    highs: list[float]


def _refusal(cause: str) -> DataError:
    return DataError(
        f"{cause}. If the samples are what the model will see, say so with --trust-data "
        "(in Python, trust_data=True)"
    )


def check(
    data: Data,
    samples: Samples,
    distinct: int,
    evaluator: Evaluator,
    *,
    sets_ranges: bool,
    is_part: bool = False,
) -> None:
    """Raises DataError with the likely cause. The evaluator holds some or all of the samples.

    Samples that are only a part of a calibration may be few.
    """
    given = len(samples.numbers)
    _check_scaling(data)
    _check_inputs(evaluator.model, samples, sets_ranges=sets_ranges)
    if _distinct_rows(evaluator.samples, distinct) < min(LEAST_DISTINCT, given if is_part else inf):
        raise too_few(distinct, given)
    _check_answers(evaluator)


def _check_scaling(data: Data | None) -> None:
    """Refuses a mean and a std that are meant for pixels from 0 to 1."""
    if not isinstance(data, ImageFolder) or data.std is None:
        return
    mean, std = np.atleast_1d(0 if data.mean is None else data.mean), np.atleast_1d(data.std)
    if std.max() < 1 or (std.max() == 1 and 0 < mean.max() < 1):
        scaled = (",".join(f"{255 * value:g}" for value in values) for values in (mean, std))
        raise _refusal(
            "the mean and std seem meant for pixels from 0 to 1, as in torchvision, but here "
            "pixels run from 0 to 255; give the mean {} and the std {}".format(*scaled)
        )


def too_few(distinct: int, given: int) -> DataError:
    verb = "is" if distinct == 1 else "are"
    count = f"there {verb} only {counted(given, 'sample')}"
    if distinct < given:
        count = f"of the {given} samples, only {distinct} {verb} distinct"
    return _refusal(
        f"{count}, too few to calibrate or to check a model on; give at least {LEAST_DISTINCT} "
        "different ones, and better a hundred"
    )


def _distinct_rows(samples: Samples, distinct: int) -> float:
    """Few samples are enough if each is a batch, or if the model has no inputs."""
    if distinct >= LEAST_DISTINCT:
        return distinct
    if not (arrays := [values for sample in samples for values in sample.inputs.values()]):
        return inf
    batches = (values for values in arrays if values.ndim > 1 and len(values) > 1)
    return max(distinct, len({row.tobytes() for values in batches for row in values}))


def _check_inputs(model: Model, samples: Samples, *, sets_ranges: bool) -> None:
    """Refuses values that the metadata rules out, and those that would spoil a calibrated range."""
    images, masks = image_ranges(model), mask_inputs(model)
    for (entry, name), seen in _extremes(model, samples).items():
        signature = model.entries[entry]
        tensor = signature.inputs[name]
        if tensor in images:
            _check_image(name, images[tensor], min(seen.lows), max(seen.highs))
        if not sets_ranges or tensor in masks or name in samples.feedback:
            continue
        _check_outliers(name, seen)
        is_zero = not any(seen.lows + seen.highs) and len(signature.inputs) > 1
        if is_zero and (output := successor(tensor, signature.outputs.values())):
            key = next(key for key, each in signature.outputs.items() if each is output)
            raise _refusal(
                f"the input {name!r} is 0 in every sample, but it seems to be state, which the "
                f"model hands on as {key!r}; let ptq run that loop with "
                f"`state: {{{quoted(name)}: {quoted(key)}}}` in the recipe"
            )


def _check_answers(evaluator: Evaluator) -> None:
    """Refuses samples that a classifier cannot tell apart, as happens at a wrong scale."""
    for (entry, name), rows in _scores(evaluator).items():
        if len(rows) < LEAST_DISTINCT:
            continue
        answers = Counter(rows.argmax(1).tolist())
        [(answer, most)] = answers.most_common(1)
        is_sure = evaluator.kinds[entry].tasks.get(name) == "classes"
        is_stuck = is_sure and len(answers) == 1 and not _could_be_chance(rows)
        if not is_stuck and (rows.shape[1] < 10 or 4 * len(answers) > min(rows.shape)):
            continue
        way = _better_scale(evaluator, (entry, name), rows)
        if is_stuck or way:
            share = "all" if most == len(rows) else f"{most} of"
            cause = (
                f"{way}, they get different ones, so their scale is probably wrong"
                if way
                else "either their preprocessing is wrong, or they show only one class"
            )
            raise _refusal(
                f"the float model gives the same answer, class {answer}, for {share} "
                f"{len(rows)} samples; {cause}"
            )


def _extremes(model: Model, samples: Samples) -> dict[tuple[int, str], _Extremes]:
    found: dict[tuple[int, str], _Extremes] = defaultdict(lambda: _Extremes([], [], []))
    entries = model.entries
    for sample in samples:
        for name, values in sample.inputs.items():
            if values.size and _holds_reals(entries[sample.entry].inputs[name]):
                seen = found[sample.entry, name]
                seen.numbers.append(sample.number)
                seen.lows.append(float(values.min()))
                seen.highs.append(float(values.max()))
    return found


def _holds_reals(tensor: Tensor) -> bool:
    return tensor.dtype.numpy.kind == "f"


def _check_image(name: str, limits: tuple[float, float], low: float, high: float) -> None:
    least, greatest = limits
    width = greatest - least
    if max(least - low, high - greatest) > _SLACK * width or high - low < _DIMMEST * width:
        raise _refusal(
            f"the samples of {name!r} run from {low:.4g} to {high:.4g}, but by the model's {ENTRY} "
            f"images give {least:.4g} to {greatest:.4g}; scale them so, or give a folder of images"
        )


def _check_outliers(name: str, seen: _Extremes) -> None:
    lows, highs = np.minimum(seen.lows, 0), np.maximum(seen.highs, 0)
    order = np.argsort(lows - highs, kind="stable")
    if len(order) < LEAST_DISTINCT:
        return
    for count in range(1, max(1, int(_FEW * len(order))) + 1):
        last, rest = order[count - 1], order[count:]
        low, high = lows[rest].min(), highs[rest].max()
        if 0 < _FAR * (high - low) < highs[last] - lows[last]:
            worst = order[0]
            value = max(lows[worst], highs[worst], key=abs)
            more = f" and {count - 1} more" * (count > 1)
            raise _refusal(
                f"sample {seen.numbers[worst]}{more} would set the range of {name!r} far beyond "
                f"all others: it holds {value:g}, where those run from {low:.4g} to {high:.4g}; "
                "that may be a mark for a missing value, so correct or remove it"
            )


def _scores(evaluator: Evaluator) -> dict[tuple[int, str], Array]:
    """For each output that is one row of class scores, the float model's as [samples, classes]."""
    wanted = {
        (entry, name)
        for entry, found in evaluator.kinds.items()
        for name, kind in found.kinds.items()
        if kind == "scores" and found.tasks.get(name) in (None, "classes")
    }
    rows: dict[tuple[int, str], list[Array]] = defaultdict(list)
    for sample in evaluator.record() if wanted else ():
        for name in (name for name in sample.inputs if (sample.entry, name) in wanted):
            values = sample.inputs.get(name + LOGITS, sample.inputs[name])
            if values.size and len(row := as_classes(values)) == 1:
                rows[sample.entry, name].append(row[0])
    return {key: np.array(each) for key, each in rows.items() if len({*map(len, each)}) == 1}


def _could_be_chance(rows: Array) -> bool:
    """Whether a few samples of two classes have one answer, but leads that come near the other."""
    leads = np.abs(rows[:, 0] - rows[:, 1])
    return rows.shape[1] == 2 and len(rows) < _SURE_OF_TWO and 5 * leads.std() > leads.mean()


def _better_scale(evaluator: Evaluator, key: tuple[int, str], rows: Array) -> str | None:
    """A change of scale with which the samples get far more different answers."""
    some = evaluator.samples.in_order(evaluator.samples.numbers[:_RESCALED_SAMPLES])
    before = len({*rows[:_RESCALED_SAMPLES].argmax(1).tolist()})
    for way, factor in _plausible_factors(some):
        scaled = Samples.spool(
            sample._replace(
                inputs={
                    name: values * factor if values.dtype.kind == "f" else values
                    for name, values in sample.inputs.items()
                }
            )
            for sample in some
        )
        with suppress(DataError, ModelError, KeyError):
            again = _scores(Evaluator(evaluator.original, replace(scaled, feedback=some.feedback)))
            if len({*again[key].argmax(1).tolist()}) >= min(3 * before, rows.shape[1]):
                return way
    return None


def _plausible_factors(samples: Samples) -> Iterator[tuple[str, float]]:
    """The rescalings that turn these values into pixels from 0 to 255, or from 0 to 1."""
    reals = [v for s in samples for v in s.inputs.values() if v.size and v.dtype.kind == "f"]
    if reals and min(values.min() for values in reals) >= 0:
        peak = max(values.max() for values in reals)
        for way, factor in _RESCALINGS.items():
            if any(limit / 8 < peak * factor <= 1.01 * limit for limit in (1, 255)):
                yield way, factor
