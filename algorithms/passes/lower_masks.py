"""Makes attention masks without the operators that have no integer kernel.

Their size is no concern here: planning lets them saturate.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.plugin import DType, Form, Operator, PassContext, before_softmax

from ._integers import IntegerLowering
from ._lowering import Replacement
from ._probing import probed, scalar

_DEEP = 512
_TESTS = ("CAST", "EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")


class LowerMasks(IntegerLowering):
    kinds = (*_TESTS, "SELECT", "SELECT_V2")
    note = "lower_masks: rewrote {}; an integer mask is taken to hold 0 and 1."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        source, result = op.operands[0], op.outputs[0]
        if op.kind.startswith("SELECT"):
            yield from _selections(op, context)
        elif result.dtype is DType.BOOL:
            yield from _conditions(op)
        elif result.is_float and (source.dtype is DType.BOOL or _is_mask(op, context)):
            way = Replacement(op)
            if source.dtype is not DType.BOOL:
                zero, flags = way.constant(0, source.dtype.value), source.like("", Form(DType.BOOL))
                source = way.add("NOT_EQUAL", source, zero, like=flags)
            way.add("SELECT_V2", source, way.constant(1), way.constant(0))
            yield way


def _selections(op: Operator, context: PassContext) -> Iterator[Replacement]:
    condition, if_true, if_false = op.operands
    # SELECT takes a condition of rank 1 for whole rows, unlike broadcasting.
    if op.kind == "SELECT" and condition.shape not in ((), op.outputs[0].shape):
        return
    way = Replacement(op)
    way.add("SELECT_V2", *op.operands)
    yield way
    if not (condition.is_constant and op.outputs[0] in before_softmax(context.model.operators)):
        return
    for chosen, fill, scores in ((True, if_true, if_false), (False, if_false, if_true)):
        if fill.is_constant and (fill.real() <= -_DEEP).all() and not scores.is_constant:
            way = Replacement(op)
            mask = way.constant(np.where(condition.stored() == chosen, fill.real(), 0))
            way.binary("ADD", scores, mask, like=op.outputs[0])
            yield way


def _conditions(op: Operator) -> Iterator[Replacement]:
    """A test of floats that were made of a condition is that condition again, or its opposite."""
    source: Operator | None = op
    while source and source.kind != "SELECT_V2":
        source = next((t.producer for t in source.operands if not t.is_constant), None)
    if not source or (condition := source.operands[0]).shape != op.outputs[0].shape:
        return
    found = probed(op.outputs[0], condition, np.array([False, True]))
    if found is not None and found.shape == (2,) and found[0] != found[1]:
        way = Replacement(op)
        way.add(*(("LOGICAL_OR", condition) if found[1] else ("LOGICAL_NOT",)), condition)
        yield way


def _is_mask(cast: Operator, context: PassContext) -> bool:
    """Whether the integers meet a huge constant, and nothing computed, on their way to SOFTMAX."""
    if cast.operands[0].dtype not in (DType.INT32, DType.INT64):
        return False
    scores = before_softmax(context.model.operators)
    tensors = [tensor for tensor in cast.outputs if tensor in scores]
    for tensor in tensors:
        for op in (op for op in tensor.readers if scores.intersection(op.outputs)):
            others = [each for each in op.operands if each.is_float and each is not tensor]
            if all(each.is_constant for each in others):
                is_huge = any(abs(scalar(each) or 0) >= _DEEP for each in others)
                if is_huge and op.kind in ("MUL", "SELECT", "SELECT_V2"):
                    return True
                tensors += op.outputs
    return False
