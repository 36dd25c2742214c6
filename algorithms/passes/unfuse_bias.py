"""Adds the bias of FULLY_CONNECTED with an ADD, where the target would lose it."""

from collections.abc import Iterator

from ptq.plugin import Operator, PassContext, bias_of

from ._lowering import Replacement
from ._nearest import NearestLowering


class UnfuseBias(NearestLowering):
    kinds = ("FULLY_CONNECTED",)
    note = "unfuse_bias: an ADD takes over the bias of {}."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        if bias := bias_of(op):
            new, function = Replacement(op), op.option("fused_activation_function", "NONE")
            options = op.options and op.options.replace(fused_activation_function="NONE")
            product = new.add(op.kind, *op.inputs[:2], None, options=options)
            new.ops[0].version = op.version
            new.binary("ADD", product, bias, fused=function)
            yield new
