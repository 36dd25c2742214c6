"""Lets the operator before a RELU do its clamping, where the target's own RELU is slow."""

from ptq.plugin import DType, Operator, PassContext, Status

from ._merging import Merge, Merging, may_vanish

_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_HOSTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "MAX_POOL_2D")
"""Every runtime honours their `fused_activation_function`, in every precision."""


class FuseActivations(Merging):
    keeps_activations = True
    note = "For speed, fused into the operator before: {}."

    def merge(self, op: Operator, context: PassContext) -> Merge | None:
        if op.kind not in _ACTIVATIONS or not op.operands[0].is_float:
            return None
        between = op.operands[0]
        host = between.producer
        if host is None or host.kind not in _HOSTS or host.options is None:
            return None
        if host.option("fused_activation_function") != "NONE":
            return None
        if context.status(op) is not Status.SLOW or context.is_named(op):
            return None
        if not may_vanish(between, context) or context.asked(op).activations is not DType.INT8:
            return None
        fused = host.rewired(host.inputs[:], op.outputs[:])
        fused.options = host.options.replace(fused_activation_function=op.kind)
        return Merge(host, fused) if context.status(fused) <= context.status(host) else None
