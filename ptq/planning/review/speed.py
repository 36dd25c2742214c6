"""Takes operators off the kernels that a target calls slow, where that costs little."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import accumulate

from ptq.analysis.aliases import shared_matrices
from ptq.graph import DType, Model
from ptq.ops import FLOAT_PRECISION, Precision
from ptq.ops.weights import multiplications
from ptq.planning.choose import Choice, Chooser
from ptq.planning.job import Job
from ptq.targets import Status

_WIDENED_SHARE = 1 / 8
"""The most of a model's weights that get 8 bits for speed."""
_WORK_SHARE = 1 / 4
"""The least of its multiplications that they must do. With fewer, it mostly beats float."""


def avoid_slow_kernels(
    model: Model, choices: Collection[Choice], chooser: Chooser, job: Job
) -> None:
    """Gives slow operators int8 weights for narrower ones, or lets them compute in float."""
    if job.recipe.strict or not job.target.slow:
        return
    if not job.target.microcontroller:  # There, flash is what runs out.
        for choice, wider in _widened(model, choices, chooser).items():
            _switch(choice, wider, chooser)
            choice.is_widened = not choice.is_prequantized
    ways = {choice: way for choice in choices if (way := _in_float(choice, chooser))}
    leaves_no_integers = all(choice in ways for choice in choices if choice.is_static)
    for choice, way in ways.items():
        if not (choice.is_static and (job.wants_integers or leaves_no_integers)):
            _switch(choice, way, chooser)


def _switch(choice: Choice, way: Precision, chooser: Chooser) -> None:
    choice.is_for_speed = not choice.reasons
    choice.reasons = [*choice.reasons, chooser.target.check(choice.op, choice.got).why]
    choice.got = way
    if way.weights and not choice.is_static:
        chooser.keep_if_smaller(choice)


def _widened(
    model: Model, choices: Collection[Choice], chooser: Chooser
) -> dict[Choice, Precision]:
    """The int8 precisions of slow narrow layers, if few weights do much of the work.

    Those are a CNN's first layers, which slide small kernels over large images.
    """
    layers = [choice for choice in choices if choice.is_layer]
    if not any(map(_is_narrow, layers)):
        return {}
    ways = {c: way for c in _busiest(model, layers) if (way := _with_int8_weights(c, chooser))}
    work, all_work = (sum(multiplications(c.op) for c in each) for each in (ways, layers))
    return ways if work >= _WORK_SHARE * all_work else {}


def _busiest(model: Model, layers: Collection[Choice]) -> Iterator[Choice]:
    """The layers that use their weights most often, up to `_WIDENED_SHARE` of all weights."""
    sizes = {layer: sum(each.tensor.size for each in layer.weights) for layer in layers}
    shared = shared_matrices(model)
    most = _WIDENED_SHARE * sum(sizes.values())
    in_order = sorted(layers, key=lambda c: multiplications(c.op) / sizes[c], reverse=True)
    for layer, total in zip(in_order, accumulate(map(sizes.__getitem__, in_order)), strict=True):
        # Shared weights would be stored twice.
        if total <= most and shared.isdisjoint(each.tensor.buffer for each in layer.weights):
            yield layer


def _is_narrow(choice: Choice) -> bool:
    return bool(choice.got.weights and choice.got.weights.bits < 8 and not choice.is_prequantized)


def _with_int8_weights(choice: Choice, chooser: Chooser) -> Precision | None:
    if not _is_narrow(choice) or choice.settings.has_own_weights:
        return None
    wider = choice.got._replace(weights=DType.INT8, granularity="channel")
    ways = [wider, wider._replace(mode="weight_only")] if wider.mode == "dynamic" else [wider]
    return next((way for way in ways if _is_faster(choice, way, chooser)), None)


def _in_float(choice: Choice, chooser: Chooser) -> Precision | None:
    """The same weights with float compute. int16 is slow throughout, and asked for knowingly."""
    got = choice.got
    if got.mode == "dynamic":
        way = got._replace(mode="weight_only")
    elif got.activations is DType.INT8 and not got.weights:
        way = FLOAT_PRECISION
    else:
        return None
    return way if _is_faster(choice, way, chooser) else None


def _is_faster(choice: Choice, way: Precision, chooser: Chooser) -> bool:
    """Whether the operator is slow and would be fast that way, and no rule insists."""
    op, target = choice.op, chooser.target
    if choice.settings.is_named or target.check(op, choice.got).status is not Status.SLOW:
        return False
    return chooser.against(choice, way) is None and target.check(op, way).status is Status.FAST
