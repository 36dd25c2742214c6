"""Refuses samples that cannot be what the model will see.

A result is only as good as its samples: on wrong ones it agrees with the float model, and then
fails on real inputs.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from ptq.analysis.masks import mask_inputs
from ptq.data import Data, ImageFolder, Sample, Samples
from ptq.errors import DataError, ModelError
from ptq.evaluation.evaluator import Evaluator
from ptq.evaluation.held_out import GivenSamples
from ptq.evaluation.kinds import LOGITS
from ptq.evaluation.tasks import as_classes
from ptq.formats.metadata import ENTRY, image_ranges
from ptq.graph import Array, Model
from ptq.graph.segments import successor
from ptq.ops.precision import unconverted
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
_USUAL_LEVELS = 0.03, 6
"""Fifteen published networks gave a `_first_layer_level` from 0.16 to 2.5."""
_BEFORE_LAYERS = ("PAD", "TRANSPOSE", "RESHAPE", "EXPAND_DIMS")


class _InputExtremes(NamedTuple):
    """The least and the greatest value of one input in each sample."""

    numbers: list[int]
    lows: list[float]
    highs: list[float]


def _refusal(cause: str) -> DataError:
    return DataError(
        f"{cause}. If the samples are what the model will see, say so with --trust-data "
        "(in Python, trust_data=True)"
    )


def check(data: Data, given: GivenSamples, *, sets_ranges: bool, is_part: bool = False) -> None:
    """Raises DataError with the likely cause. Samples that are part of a calibration may be few."""
    evaluator, count = given.evaluator, len(given.all.numbers)
    check_scaling(data)
    _check_inputs(evaluator.model, given.all, sets_ranges=sets_ranges)
    least = min(LEAST_DISTINCT, count) if is_part else LEAST_DISTINCT
    if _distinct_rows(evaluator.samples, given.distinct) < least:
        raise too_few(given.distinct, count)
    _check_answers(evaluator)


def check_scaling(data: Data) -> None:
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
    """Refuses samples that a classifier cannot tell apart, or tells apart at another scale."""
    for (entry, name), rows in _scores(evaluator).items():
        if len(rows) < LEAST_DISTINCT:
            continue
        found = evaluator.kinds[entry]
        is_classifier = len(found.kinds) == 1 and found.tasks.get(name) == "classes"
        [(answer, most)] = Counter(rows.argmax(1).tolist()).most_common(1)
        share = "all" if most == len(rows) else f"{most} of"
        alike = f"the float model gives one answer, class {answer}, for {share} {len(rows)} samples"
        if way := _better_scale(evaluator, (entry, name), rows, is_classifier):
            fit = "they suit the float model better, and get other answers"
            cause = (
                f"{alike}; {way}, they get several" if most > 0.9 * len(rows) else f"{way}, {fit}"
            )
            raise _refusal(f"the scale of the samples is probably wrong: {cause}")
        if is_classifier and most == len(rows) and not _could_be_chance(rows):
            raise _refusal(f"{alike}; their preprocessing is wrong, or they show only one class")


def _extremes(model: Model, samples: Samples) -> dict[tuple[int, str], _InputExtremes]:
    found: dict[tuple[int, str], _InputExtremes] = defaultdict(lambda: _InputExtremes([], [], []))
    entries = model.entries
    for sample in samples:
        for name, values in sample.inputs.items():
            is_float = entries[sample.entry].inputs[name].dtype.numpy.kind == "f"
            if is_float and (values := values[np.isfinite(values)]).size:
                seen = found[sample.entry, name]
                seen.numbers.append(sample.number)
                seen.lows.append(float(values.min()))
                seen.highs.append(float(values.max()))
    return found


def _check_image(name: str, limits: tuple[float, float], low: float, high: float) -> None:
    least, greatest = limits
    width = greatest - least
    if max(least - low, high - greatest) > _SLACK * width or high - low < _DIMMEST * width:
        raise _refusal(
            f"the samples of {name!r} run from {low:.4g} to {high:.4g}, but by the model's {ENTRY} "
            f"images give {least:.4g} to {greatest:.4g}; scale them so, or give a folder of images"
        )


def _check_outliers(name: str, seen: _InputExtremes) -> None:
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


def _better_scale(
    evaluator: Evaluator, key: tuple[int, str], rows: Array, is_classifier: bool
) -> str | None:
    """A change of scale with which the float model seems to work, where now it does not."""
    some = evaluator.samples.in_order(evaluator.samples.numbers[:_RESCALED_SAMPLES])
    before = rows[:_RESCALED_SAMPLES].argmax(1)
    has_few_answers = 4 * len({*before}) <= min(len(before), rows.shape[1])
    level = _first_layer_level(evaluator.model, some, key[0]) if is_classifier else None
    for way, factor in _RESCALINGS.items():
        low, high = _USUAL_LEVELS
        fits_layer = level is not None and not low < level < high and low < level * factor < high
        if not (fits_layer or (has_few_answers and _gives_pixels(some, factor))):
            continue
        scaled = replace(
            Samples.spool(_scaled(each, factor) for each in some), feedback=some.feedback
        )
        with suppress(DataError, ModelError, KeyError):
            after = _scores(Evaluator(evaluator.original, scaled))[key].argmax(1)
            are_many = len({*after}) >= 3 * len({*before})
            are_others = len({*after}) > 1 and np.mean(after != before[: len(after)]) > _FEW
            if are_many or (fits_layer and are_others):
                return way
    return None


def _scaled(sample: Sample, factor: float) -> Sample:
    inputs = {k: v * factor if v.dtype.kind == "f" else v for k, v in sample.inputs.items()}
    return sample._replace(inputs=inputs)


def _gives_pixels(samples: Samples, factor: float) -> bool:
    """Whether the factor makes the values run from 0 to 255, or from 0 to 1."""
    reals = [v for s in samples for v in s.inputs.values() if v.size and v.dtype.kind == "f"]
    if not reals or min(values.min() for values in reals) < 0:
        return False
    peak = factor * max(values.max() for values in reals)
    return any(limit / 8 < peak <= 1.01 * limit for limit in (1, 255))


def _first_layer_level(model: Model, samples: Samples, entry: int) -> float | None:
    """About how much the first layer's outputs vary, if that is a convolution of the only input."""
    inputs = model.entries[entry].inputs
    if len(inputs) != 1:
        return None
    [(name, tensor)] = inputs.items()
    while len(tensor.readers) == 1 and (op := tensor.readers[0]).kind in _BEFORE_LAYERS:
        tensor = op.outputs[0]
    if [op.kind for op in tensor.readers] != ["CONV_2D"]:
        return None
    weights = unconverted(tensor.readers[0].operands[1])
    if not weights.is_constant or weights.sparsity:
        return None
    gains = np.linalg.norm(weights.real().reshape(weights.shape[0], -1), axis=1)
    spread = np.mean([sample.inputs[name].std() for sample in samples if sample.entry == entry])
    return float(np.median(gains) * spread)
