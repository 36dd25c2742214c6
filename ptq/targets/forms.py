"""Holds the scales and types of an operator's tensors against its row in the operator table."""

from __future__ import annotations

import numpy as np

from ptq.graph import DType, Operator, Tensor
from ptq.ops import Precision, Role, Scale, bias_of, data_inputs, data_outputs, spec_of, weights_of


def bad_form(op: Operator) -> str | None:
    for tensor in op.operands + op.outputs:
        if not (form := tensor.form).is_quantized:
            continue
        if not 0 < form.scale[form.scale.argmin()] <= form.scale[form.scale.argmax()] < np.inf:
            return f"{tensor} has a scale that is not a positive, finite number"
        if np.count_nonzero(form.zero_point):
            least, greatest = form.dtype.limits
            if not least <= form.zero_point.min() <= form.zero_point.max() <= greatest:
                return f"{tensor} has a zero point outside {form.dtype}"
    return None


def scale_problem(
    op: Operator, precision: Precision, shares_scale: bool, bias_types: list[DType]
) -> str | None:
    spec, dtype = spec_of(op), precision.activations
    if not spec.is_static or spec.recurrent:
        return None  # Calls and recurrent operators: the target alone speaks of them.
    inputs, outputs = list(data_inputs(op).values()), data_outputs(op)
    if dtype is None:
        is_mixed = any(tensor.form.is_quantized for tensor in inputs)
        return (
            "it has no kernel that reads both floats and quantized constants" if is_mixed else None
        )
    weights = [each.tensor for each in weights_of(op) if each.role is not Role.OPERAND]
    if computed := op.input(spec.position(Role.WEIGHTS)):
        weights = weights or [computed]
    data = inputs + outputs + (weights if spec.scale is Scale.SAME else [])
    slopes, narrow = op.input(spec.always_int8), DType.INT8 if dtype is DType.INT16 else dtype
    if any(tensor.form.scale.size != 1 for tensor in data):
        return "all its data must be quantized, with one scale for each tensor"
    if any(t.dtype is not (narrow if t is slopes else dtype) for t in inputs):
        return "its inputs do not have the types that the kernel reads"
    if any(t.form.zero for t in inputs + outputs if t.dtype is DType.INT16 or spec.symmetric):
        return "its zero points must be 0"
    if shares_scale:
        rescales = dtype is DType.UINT8 and op.kind == "CONCATENATION"
        is_shared = rescales or len({tensor.form for tensor in data}) < 2
        return None if is_shared else "its inputs and outputs must share one scale and zero point"
    if not inputs or not outputs:
        return "its data must be quantized"
    if not all(tensor.form.is_quantized for tensor in weights):
        return "its weights must be quantized"
    return _ratio_problem(op, inputs + weights, outputs[0]) or (
        _layer_problem(op, inputs[0], weights[0], bias_types) if weights else None
    )


def _ratio_problem(op: Operator, inputs: list[Tensor], output: Tensor) -> str | None:
    spec, dtype = spec_of(op), inputs[0].dtype
    steps = [float(tensor.form.scale.max()) for tensor in inputs]
    if (fixed := spec.fixed.get(dtype)) and output.dtype is dtype and output.form != fixed:
        return f"its output must have scale {fixed.step} and zero point {fixed.zero}"
    if steps[0] * abs(op.option("beta") or 1) <= spec.fatal_input_step:
        return "its input's scale is so small that the kernel aborts"
    if (limit := spec.multiplier) and limit.of(steps) / output.form.step >= limit.fatal(dtype):
        return "its output's scale is too small for those of its inputs, so the kernel aborts"
    return None


def _layer_problem(
    op: Operator, data: Tensor, weights: Tensor, bias_types: list[DType]
) -> str | None:
    is_matrix_product = op.option("stride_w") is None and weights.form.scale.size == 1
    if weights.form.zero_point.any() and not (is_matrix_product or weights.dtype is DType.UINT8):
        return "its weights' zero points must be 0"
    if (bias := bias_of(op)) is None:
        return None
    if bias.dtype not in bias_types:
        return f"its bias is {bias.dtype}, and the target needs {bias_types[0]}"
    declared = op.option("quantized_bias_type") if data.dtype is DType.INT16 else None
    if declared is not None and (declared == "INT32") != (bias.dtype is DType.INT32):
        return "the type of its bias differs from the one in its options"
    products = data.form.step * weights.form.scale.astype(np.float64)
    if bias.form.scale.size != products.size or abs(bias.form.scale / products - 1).max() > 1e-3:
        return "its bias must have the input's scale times the weights'"
    return None
