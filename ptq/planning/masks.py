"""Finds the tensors that hold masks, such as -1e9 and minus infinity."""

from __future__ import annotations

from collections.abc import Sequence

from ptq.calibration import Range
from ptq.graph import Operator, Tensor
from ptq.ops import bias_of, data_inputs, data_outputs
from ptq.ops.masks import HUGE, SHALLOW, absorbs, before_softmax, carries_masks
from ptq.planning.ranges import Ranges


def find_masks(operators: Sequence[Operator], ranges: Ranges) -> dict[Tensor, float]:
    """The tensors that hold masks, each with its most extreme one.

    The statistics show those that occurred. The graph shows where the masks of a constant can
    get to, even if no sample made them.
    """
    found: dict[Tensor, float] = {}
    from_constants: dict[Tensor, float] = {}
    scores = before_softmax(operators)
    for op in operators:
        inputs, outputs = list(data_inputs(op).values()), data_outputs(op)
        bias = bias_of(op)
        inputs += [bias] if bias and bias.is_constant and bias.is_float else []
        for tensor in inputs + outputs:
            if tensor.is_float and tensor not in found and (seen := ranges.of(tensor)):
                if tensor.is_constant and _is_mask_constant(tensor, seen, ranges):
                    found[tensor] = from_constants[tensor] = _extreme(seen)
                # Masks are negative. Large positive values that stand apart may well be real.
                elif seen.has_outliers and (_extreme(seen) < 0 or seen.peak >= HUGE):
                    found[tensor] = _extreme(seen)
        for tensor in inputs if carries_masks(op) else [bias] if bias else []:
            if tensor in from_constants and not absorbs(op, from_constants[tensor]):
                for output in outputs:
                    if output not in ranges.stated:
                        from_constants[output] = from_constants[tensor]
                        found.setdefault(output, from_constants[tensor])
        if op.kind == "ADD" and op.outputs[0] in scores and (depth := _shallow_mask(op, ranges)):
            found.setdefault(outputs[0], depth)
            from_constants.setdefault(outputs[0], depth)
    return found


def _is_mask_constant(tensor: Tensor, seen: Range, ranges: Ranges) -> bool:
    is_extreme = seen.low <= -HUGE or not seen.peak < 1e30
    return tensor not in ranges.stated and (is_extreme or (seen.has_outliers and seen.peak >= HUGE))


def _extreme(seen: Range) -> float:
    return max(seen.limits, key=abs)


def _shallow_mask(op: Operator, ranges: Ranges) -> float | None:
    """A mask too small to stand out by itself, such as -100, known by its place."""
    if op.outputs[0] in ranges.stated:
        return None
    seen = [found.limits for tensor in op.operands if (found := ranges.of(tensor))]
    if len(seen) != 2:
        return None
    (depth, _), (low, high) = sorted(seen)
    return depth if depth < min(SHALLOW, 2 * (low - high)) else None
