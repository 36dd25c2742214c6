"""Checks that the types and scales of an operator's tensors fit its integer kernel.

Runtimes load most operators that fail these checks, and compute garbage.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import isclose, log2

import numpy as np

from ptq.analysis.bounds import fused_bounds
from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops import (
    Precision,
    Role,
    Scale,
    bias_of,
    data_inputs,
    data_outputs,
    recurrent,
    spec_of,
    weights_of,
)
from ptq.ops.recurrent import CELL_POWERS, PROJECTION, activation_of
from ptq.targets.keys import TargetKeys

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32


def bad_form(op: Operator) -> str | None:
    """Why a scale or a zero point of the operator's tensors is invalid, or None."""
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
    """Why the types and scales of an operator's tensors do not fit its kernel, or None."""
    spec, dtype = spec_of(op), precision.activations
    if not spec.is_static or spec.recurrent:
        return None  # Calls have no kernel of their own, and recurrent_problem checks the others.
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


def recurrent_problem(op: Operator, dtype: DType, target: TargetKeys) -> str | None:
    """What is wrong with the tensors of an LSTM or SVDF whose activations are `dtype`."""
    if any(t.form.scale.size != 1 for t in op.operands + op.outputs):
        return "all its tensors must be quantized, with one scale for each"
    if not all(tensor and tensor.is_variable for tensor in recurrent.states_of(op)):
        return "its state must be in variable tensors"
    x, output = op.operands[0].form, op.outputs[0].form
    if x.dtype is not output.dtype or (dtype is INT16 and (x.zero or output.zero)):
        return "its input and output must both be int8, or both int16 with zero point 0"
    problems = _svdf if op.kind == "SVDF" else _lstm
    return next(problems(op, x, output, target), None)


def _lstm(op: Operator, x: Form, output: Form, target: TargetKeys) -> Iterator[str]:
    hidden, cell = _form(op, recurrent.HIDDEN), _form(op, recurrent.CELL)
    if not _is_same(hidden, output):
        yield "its hidden state must have the output's type, scale and zero point"
    yield from _symmetric(op, recurrent.CELL, INT16, "cell state")
    if not any(abs(log2(cell.step) - power) < 1e-3 for power in CELL_POWERS):
        least, greatest = CELL_POWERS[0], CELL_POWERS[-1]
        yield f"its cell state's scale must be a power of two from 2^{least} to 2^{greatest}"
    for gate in recurrent.gates_of(op):
        yield from _symmetric(op, gate.weights, INT8, "weights")
        yield from _symmetric(op, gate.recurrent, INT8, "weights")
        yield from _symmetric(op, gate.peephole, INT16, "peepholes")
        yield from _symmetric(op, gate.norm, INT16, "normalization weights")
        step = x.step * _form(op, gate.weights).step
        if norm := op.input(gate.norm):
            step = recurrent.NORMALIZED_STEP * norm.form.step
        yield from _bias(op.input(gate.bias), INT32 if x.dtype is INT8 else DType.INT64, step)
    if target.lstm_intermediates:
        yield from _intermediates(op, output)


def _svdf(op: Operator, x: Form, output: Form, target: TargetKeys) -> Iterator[str]:
    memory, bias = _form(op, recurrent.MEMORY), op.input(recurrent.SVDF_BIAS)
    dtype = INT8 if target.svdf_int8_state and memory.dtype is INT8 else INT16
    yield from _symmetric(op, recurrent.FEATURE_WEIGHTS, INT8, "feature weights")
    yield from _symmetric(op, recurrent.TIME_WEIGHTS, dtype, "time weights")
    yield from _symmetric(op, recurrent.MEMORY, dtype, "state")
    yield from _bias(bias, INT32, memory.step * _form(op, recurrent.TIME_WEIGHTS).step)
    (low, high), (least, greatest) = output.span, fused_bounds(op)
    if max(least - low, high - greatest) > 0.75 * output.step:
        yield (
            f"no kernel applies its {activation_of(op)}, so its output must hold nothing "
            f"beyond that; with zero point {output.zero} it spans {low:.3g} to {high:.3g}"
        )


def _intermediates(op: Operator, output: Form) -> Iterator[str]:
    forms = [tensor.form for tensor in op.intermediates]
    read = [i for i, gate in enumerate(recurrent.GATES) if op.input(gate.norm)] + [4]
    if len(forms) != 5 or any(forms[i].scale.size != 1 or forms[i].step <= 0 for i in read):
        yield f"it needs five intermediates, with a scale in {', '.join(map(str, read))}"
    elif (projection := op.input(PROJECTION)) is None:
        if not _is_same(forms[4], output):
            yield "its intermediate 4 must have the output's type, scale and zero point"
    elif forms[4].zero:
        yield "before a projection, its intermediate 4 must have zero point 0"
    else:
        yield from _symmetric(op, PROJECTION, INT8, "weights")
        step = forms[4].step * projection.form.step
        yield from _bias(op.input(recurrent.PROJECTION_BIAS), INT32, step)
        if output.zero and 0 < op.option("proj_clip", 0) < 127 * output.step:
            yield "its projection is clipped around the stored 0, so its output needs zero point 0"


def _form(op: Operator, position: int) -> Form:
    tensor = op.input(position)
    assert tensor is not None
    return tensor.form


def _is_same(a: Form, b: Form) -> bool:
    return (a.dtype, a.zero) == (b.dtype, b.zero) and isclose(a.step, b.step, rel_tol=1e-2)


def _symmetric(op: Operator, position: int | None, dtype: DType, what: str) -> Iterator[str]:
    if (tensor := op.input(position)) and (tensor.dtype is not dtype or tensor.form.zero):
        yield f"its {what} must be {dtype} with zero point 0"


def _bias(bias: Tensor | None, dtype: DType, step: float) -> Iterator[str]:
    if bias and bias.dtype is not dtype:
        yield f"its bias is {bias.dtype}, and the kernel reads {dtype}"
    if bias and not isclose(bias.form.step, step, rel_tol=1e-3):
        yield f"its bias {bias} must have the scale {step:.6g} of the products that it is added to"
