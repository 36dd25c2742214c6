"""Checks the types and scales of integer LSTM and SVDF. Runtimes compute garbage from bad ones."""

from __future__ import annotations

from collections.abc import Iterator
from math import isclose, log2

from ptq.analysis.bounds import fused_bounds
from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops import recurrent
from ptq.ops.recurrent import CELL_POWERS, PROJECTION, activation_of
from ptq.targets.keys import TargetKeys

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32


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
