"""Makes attention masks without the operators that have no integer kernel.

Planning deals with the large values in a mask, by letting them saturate.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.plugin import (
    DType,
    Form,
    OpBuilder,
    Operator,
    Pass,
    PassContext,
    Status,
    Tensor,
    before_softmax,
    is_mask_cast,
    is_mask_fill,
    probed,
)

_INTEGERS = (DType.INT32, DType.INT64)
_TESTS = ("CAST", "EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")


class LowerMasks(Pass):
    keeps_activations = True
    is_optional = True
    prunes = True
    replaces_if = (Status.REFUSED,)
    replaces = (*_TESTS, "SELECT", "SELECT_V2")
    note = "lower_masks: rewrote {}; an integer mask is taken to hold 0 and 1."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        source, result = op.operands[0], op.outputs[0]
        if op.kind == "CAST" and source.dtype in _INTEGERS and result.dtype is DType.BOOL:
            _is_set(new := OpBuilder(op), source)
            yield new
        elif not context.rules_out_float(op):
            return
        elif op.kind.startswith("SELECT"):
            yield from _selections(op, context)
        elif result.dtype is DType.BOOL:
            yield from _conditions(op)
        elif result.is_float and (source.dtype is DType.BOOL or is_mask_cast(op, context.model)):
            new = OpBuilder(op)
            flags = source if source.dtype is DType.BOOL else _is_set(new, source)
            new.add("SELECT_V2", flags, new.constant(1), new.constant(0))
            yield new


def _is_set(new: OpBuilder, integers: Tensor) -> Tensor:
    zero, flags = new.constant(0, integers.dtype.value), integers.like("", Form(DType.BOOL))
    return new.add("NOT_EQUAL", integers, zero, like=flags)


def _selections(op: Operator, context: PassContext) -> Iterator[OpBuilder]:
    condition, if_true, if_false = op.operands
    # SELECT takes a condition of rank 1 for whole rows, unlike broadcasting.
    if op.kind == "SELECT" and condition.shape not in ((), op.outputs[0].shape):
        return
    new = OpBuilder(op)
    new.add("SELECT_V2", *op.operands)
    yield new
    if not (condition.is_constant and op.outputs[0] in before_softmax(context.model.operators)):
        return
    for chosen, fill, scores in ((True, if_true, if_false), (False, if_false, if_true)):
        if is_mask_fill(fill) and not scores.is_constant:
            new = OpBuilder(op)
            mask = new.constant(np.where(condition.stored() == chosen, fill.real(), 0))
            new.binary("ADD", scores, mask, like=op.outputs[0])
            yield new


def _conditions(op: Operator) -> Iterator[OpBuilder]:
    """Replaces a test of floats made from a condition by that condition or its opposite."""
    source: Operator | None = op
    while source and source.kind != "SELECT_V2":
        source = next((t.producer for t in source.operands if not t.is_constant), None)
    if not source or (condition := source.operands[0]).shape != op.outputs[0].shape:
        return
    found = probed(op.outputs[0], condition, np.array([False, True]))
    if found is not None and found.shape == (2,) and found[0] != found[1]:
        new = OpBuilder(op)
        new.add(*(("LOGICAL_OR", condition) if found[1] else ("LOGICAL_NOT",)), condition)
        yield new
