"""Writes a depthwise convolution as a grouped one, which computes the same.

Beside int16 activations, a kernel reads an int32 bias only if an option says so. CONV_2D has that
option, and DEPTHWISE_CONV_2D does not.
"""

from dataclasses import replace

from ptq.graph import DType, Model, Operator, Options, Tensor
from ptq.ops.versions import select_kernel


def group_depthwise(model: Model) -> list[str]:
    """Rewrites those that need it, in place. Returns a note for the report."""
    numbers = []
    for graph in model.subgraphs:
        if found := {op: _grouped(op) for op in graph.operators if _needs_groups(op)}:
            graph.operators, graph.tensors = [found.get(op, op) for op in graph.operators], []
            graph.link()
            numbers += [f"#{op.number}" for op in found]
    note = (
        f"DEPTHWISE_CONV_2D cannot take an int32 bias with int16 activations, so these became "
        f"grouped CONV_2D, with the same results: {', '.join(numbers)}."
    )
    return [note] if numbers else []


def _needs_groups(op: Operator) -> bool:
    types = [tensor.dtype for tensor in op.operands]
    has_narrow_bias = types[::2] == [DType.INT16, DType.INT32]
    return op.kind == "DEPTHWISE_CONV_2D" and has_narrow_bias and op.operands[1].is_constant


def _grouped(op: Operator) -> Operator:
    data, weights, bias = op.operands
    form = replace(weights.form, axis=None if weights.form.axis is None else 0)
    filters = Tensor.constant(weights.name, weights.stored().swapaxes(0, 3).copy(), form)
    fields = {key: value for key, value in (op.options or {}).items() if key != "depth_multiplier"}
    options = Options("Conv2DOptions", **fields)
    grouped = replace(op, kind="CONV_2D", inputs=[data, filters, bias], options=options, version=1)
    select_kernel(grouped)
    return grouped
