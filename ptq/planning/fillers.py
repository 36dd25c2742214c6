"""Finds masks and other filler values, such as -1e9 and minus infinity."""

from __future__ import annotations

from collections.abc import Iterable

from ptq.calibration import Range
from ptq.graph import Operator, Tensor
from ptq.ops import Scale, bias_of, data_inputs, data_outputs, spec_of
from ptq.planning.obstacles import FILLER
from ptq.planning.ranges import Ranges

_CARRIERS = ("ADD", "SUB", "MUL")
_HUGE = 1e30
_MASK_DEPTH = 50
"""Added before SOFTMAX, a value this far below 0 can only be meant to mask."""


def find_fillers(operators: Iterable[Operator], ranges: Ranges) -> dict[Tensor, float]:
    """The tensors that hold fillers, each with its most extreme one.

    The statistics show those that occurred. The graph shows where the fillers of a constant can
    get to, even if no sample made them.
    """
    found: dict[Tensor, float] = {}
    from_constants: dict[Tensor, float] = {}
    for op in operators:
        spec, inputs, outputs = spec_of(op), list(data_inputs(op).values()), data_outputs(op)
        bias = bias_of(op)
        inputs += [bias] if bias and bias.is_constant and bias.is_float else []
        for tensor in inputs + outputs:
            if tensor.is_float and tensor not in found and (seen := ranges.of(tensor)):
                if tensor.is_constant and _is_filler_constant(tensor, seen, ranges):
                    found[tensor] = from_constants[tensor] = _extreme(seen)
                # Masks are negative. Large positive values that stand apart may well be real.
                elif seen.has_fillers and (_extreme(seen) < 0 or seen.peak >= FILLER):
                    found[tensor] = _extreme(seen)
        carries = spec.scale is Scale.SAME or op.kind in _CARRIERS
        for tensor in inputs if carries else [bias] if bias else []:
            if tensor in from_constants and not absorbs(op, from_constants[tensor]):
                for output in outputs:
                    if output not in ranges.stated:
                        from_constants[output] = from_constants[tensor]
                        found.setdefault(output, from_constants[tensor])
        if op.kind == "ADD" and (mask := _shallow_mask(op, ranges)):
            found.setdefault(outputs[0], mask)
    return found


def absorbs(op: Operator, filler: float) -> bool:
    """Whether the filler loses every comparison in the operator, as -inf does in a maximum."""
    return spec_of(op).keeps * filler < 0


def _is_filler_constant(tensor: Tensor, seen: Range, ranges: Ranges) -> bool:
    is_extreme = seen.low <= -FILLER or not seen.peak < _HUGE
    return tensor not in ranges.stated and (
        is_extreme or (seen.has_fillers and seen.peak >= FILLER)
    )


def _extreme(seen: Range) -> float:
    return max(seen.limits, key=abs)


def _shallow_mask(op: Operator, ranges: Ranges) -> float | None:
    """A mask too small to stand out by itself, such as -100, known by its place."""
    output = op.outputs[0]
    if output in ranges.stated or all(reader.kind != "SOFTMAX" for reader in output.readers):
        return None
    seen = [found.limits for tensor in op.operands if (found := ranges.of(tensor))]
    if len(seen) != 2:
        return None
    (depth, _), (low, high) = sorted(seen)
    return depth if -depth > max(_MASK_DEPTH, 2 * (high - low)) else None
