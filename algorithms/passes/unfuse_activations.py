"""Makes a fused activation an operator of its own, where the target fails on the fused one."""

from collections.abc import Iterator

from ptq.plugin import Operator, PassContext

from ._lowering import Lowering, Replacement


class UnfuseActivations(Lowering):
    is_optional = True
    kinds = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
    note = "unfuse_activations: the activation of {} became an operator of its own."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        function = op.option("fused_activation_function")
        if op.options and function in ("RELU", "RELU6", "RELU_N1_TO_1"):
            new, options = Replacement(op), op.options.replace(fused_activation_function="NONE")
            new.add(function, new.add(op.kind, *op.inputs, options=options))
            # Version 4 of TRANSPOSE_CONV stands for the activation, and a GPU takes only 3.
            new.ops[0].version = 3 if op.kind == "TRANSPOSE_CONV" else op.version
            yield new
