"""Lets a convolution do the work of a slow 1x1 depthwise layer before it, which only scales."""

import numpy as np

from ptq.plugin import DType, Operator, PassContext, Status

from ._lowering import Replacement
from ._merging import Merge, Merging, may_vanish
from .pointwise_as_matmul import has_plain_values

_WIDEST_SPREAD = 5
"""Of the factors. The weights of the channels with small ones lose as much of their resolution."""


class FoldScalings(Merging):
    is_optional = True
    note = "For speed, folded into the convolution after: {}."

    def merge(self, op: Operator, context: PassContext) -> Merge | None:
        if not _is_scaling(op) or context.status(op) is not Status.SLOW:
            return None
        if not may_vanish(op.outputs[0], context):
            return None
        [host] = op.outputs[0].readers
        return Merge(host, _folded(op, host)) if _folds(op, host, context) else None


def _folds(op: Operator, host: Operator, context: PassContext) -> bool:
    if host.kind != "CONV_2D" or host.operands[1].shape[3:] != op.outputs[0].shape[3:]:
        return False
    if host.option("padding") != "VALID" and host.operands[1].shape[1:3] != (1, 1):
        return False  # The offsets would be added to the padding too.
    constants = op.operands[1:] + host.operands[1:]
    if not all(has_plain_values(tensor) and tensor not in context.keep for tensor in constants):
        return False
    if not all(_is_free_int8(layer, context) for layer in (op, host)):
        return False
    factors = np.abs(op.operands[1].stored())
    return bool(factors.max() <= _WIDEST_SPREAD * factors.min())


def _is_scaling(op: Operator) -> bool:
    return (
        op.kind == "DEPTHWISE_CONV_2D"
        and op.operands[1].shape == (1, 1, 1, *op.operands[0].shape[3:])
        and op.option("stride_h") == op.option("stride_w") == 1
        and op.option("fused_activation_function") == "NONE"
    )


def _is_free_int8(layer: Operator, context: PassContext) -> bool:
    asked = context.asked(layer)
    return asked.weights is asked.activations is DType.INT8 and not context.is_named(layer)


def _folded(scaling: Operator, host: Operator) -> Operator:
    offsets, bias = (b.stored() if (b := op.input(2)) else 0 for op in (scaling, host))
    way, filters = Replacement(host), host.operands[1].stored()
    weights = way.constant(filters * scaling.operands[1].stored())
    sums = way.constant(bias + (filters * offsets).sum((1, 2, 3)))
    return host.rewired([scaling.operands[0], weights, sums], host.outputs[:])
