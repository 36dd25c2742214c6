"""Writes a depthwise convolution as a grouped one, which computes the same.

Beside int16 activations, a kernel reads an int32 bias only if an option says so. CONV_2D has that
option, and DEPTHWISE_CONV_2D does not.
"""

from ptq.plugin import DType, Editor, Model, Operator, Options, Pass, PassContext, Rewrite, Tensor


class GroupDepthwise(Pass):
    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        has_narrow_bias = context.target.bias_type(DType.INT16) is DType.INT32
        return has_narrow_bias and any(_needs_groups(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        numbers, filters = [], dict[Tensor, Tensor]()
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if _needs_groups(op, context)]:
                if (old := op.operands[1]) not in filters:
                    filters[old] = Tensor.constant(old.name, old.stored().swapaxes(0, 3).copy())
                if context.runs_as_asked(grouped := _grouped(op, filters[old])):
                    editor.replace(op, grouped)
                    numbers.append(f"#{op.number}")
        note = (
            "DEPTHWISE_CONV_2D cannot take an int32 bias with int16 activations, so these became "
            f"grouped CONV_2D, with the same results: {', '.join(numbers)}."
        )
        return Rewrite(note) if numbers else None


def _needs_groups(op: Operator, context: PassContext) -> bool:
    if op.kind != "DEPTHWISE_CONV_2D" or not op.operands[1].is_constant or op.operands[1].sparsity:
        return False
    return context.asked(op).activations is DType.INT16 and not context.runs_as_asked(op)


def _grouped(op: Operator, filters: Tensor) -> Operator:
    fields = {key: value for key, value in (op.options or {}).items() if key != "depth_multiplier"}
    inputs, options = [op.inputs[0], filters, *op.inputs[2:]], Options("Conv2DOptions", **fields)
    return Operator("CONV_2D", inputs, op.outputs[:], options, number=op.number)
