"""Finds what would not run on a target, or would run and be wrong.

Runtimes accept many illegal models. This looks only at the graph, so it judges any model alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ptq.graph import DType, Form, Model, Operator, Tensor
from ptq.ops import Precision, Role, Scale, bias_of, precision_of, spec_of, weights_of
from ptq.ops.precision import granularity_of, is_stored
from ptq.ops.structure import faults
from ptq.ops.table import data_inputs, data_outputs, holds_reals
from ptq.recipe import Target

Refusal = Callable[[str, Precision | None], str | None]

_ADD_RATIO_LIMITS = {DType.INT16: 2.0**14}
_ADD_RATIO_LIMIT = 2.0**19
_MULTIPLIER_LIMIT = 256
_SOFTMAX_LEAST_STEP = 2.0**-26


class Violation(NamedTuple):
    op: Operator | None
    """None for a problem of the model as a whole."""
    problem: str

    def __str__(self) -> str:
        return f"{self.op}: {self.problem}" if self.op else self.problem


def violations(model: Model, target: Target) -> list[Violation]:
    found = [Violation(None, fault) for graph in model.subgraphs for fault in faults(graph)]
    if found:
        return found
    refusal = cache(target.refusal)
    for op in model.operators:
        found += [Violation(op, problem) for problem in _problems(op, target, refusal)]
    for entry in model.entries:
        for tensor in entry.subgraph.inputs + entry.subgraph.outputs:
            if holds_reals(tensor) and tensor.dtype not in target.io:
                rule = f"{target.name} takes and gives only {', '.join(target.io)}"
                found.append(Violation(None, f"{tensor} is {tensor.dtype}; {rule}"))
    return found


def missing_kernel(
    op: Operator, refusal: Refusal, precision: Precision | None = None
) -> str | None:
    """Why the target does not run an operator with the types that it has."""
    if op.kind == "DEQUANTIZE" and is_stored(source := op.operands[0]):
        return refusal(op.kind, Precision("weight_only", source.dtype, granularity_of(source.form)))
    if not any(map(holds_reals, op.operands + op.outputs)):
        return refusal(op.kind, None)
    precision = precision or precision_of(op)
    if precision.weights is DType.INT16 and spec_of(op).position(Role.TABLE) is not None:
        precision = Precision(precision.mode, activations=precision.activations)  # It is data.
    why = refusal(op.kind, precision)
    if why and precision.granularity == "tensor" and all(w.channels == 1 for w in weights_of(op)):
        return refusal(op.kind, precision._replace(granularity="channel")) and why
    return why


def _problems(op: Operator, target: Target, refusal: Refusal) -> Iterator[str]:
    for tensor in op.operands + op.outputs:
        if tensor.form.is_quantized and (problem := _bad_form(tensor.form)):
            yield f"{tensor} {problem}"
            return
    precision, spec = precision_of(op), spec_of(op)
    if why := missing_kernel(op, refusal, precision):
        yield why
    elif not (spec.int8 or spec.int16):
        return  # Conversions, calls and recurrent operators: the target alone speaks of them.
    elif precision.activations is None:
        is_mixed = any(tensor.form.is_quantized for tensor in data_inputs(op).values())
        if is_mixed or (precision.mode == "dynamic" and spec.hybrid is None):
            yield "it has no kernel that reads both floats and quantized constants"
    elif spec.version(precision.activations) is None:
        yield f"there is no kernel for it with {precision.activations} activations"
    else:
        yield from _static_problems(op, precision.activations, target)


def _bad_form(form: Form) -> str | None:
    if not 0 < form.scale[form.scale.argmin()] <= form.scale[form.scale.argmax()] < np.inf:
        return "has a scale that is not a positive, finite number"
    if np.count_nonzero(form.zero_point):
        least, greatest = form.dtype.limits
        if not least <= form.zero_point.min() <= form.zero_point.max() <= greatest:
            return f"has a zero point outside {form.dtype}"
    return None


def _static_problems(op: Operator, dtype: DType, target: Target) -> Iterator[str]:
    spec = spec_of(op)
    inputs, outputs = list(data_inputs(op).values()), data_outputs(op)
    weights = [each.tensor for each in weights_of(op) if each.role is not Role.CARGO]
    data = inputs + outputs + (weights if spec.scale is Scale.SAME else [])
    slopes, narrow = op.input(spec.always_int8), DType.INT8 if dtype is DType.INT16 else dtype
    if any(tensor.form.scale.size != 1 for tensor in data):
        yield "all its data must be quantized, with one scale for each tensor"
    elif any(t.dtype is not (narrow if t is slopes else dtype) for t in inputs):
        yield "its inputs do not have the types that the kernel reads"
    elif any(t.form.zero for t in inputs + outputs if t.dtype is DType.INT16 or spec.symmetric):
        yield "its zero points must be 0"
    elif spec.scale is Scale.SAME or op.kind in target.same_scale:
        rescales = dtype is DType.UINT8 and op.kind == "CONCATENATION"
        if len({tensor.form for tensor in data}) > 1 and not rescales:
            yield "its inputs and outputs must share one scale and zero point"
    elif not inputs or not outputs:
        yield "its data must be quantized"
    elif weights:
        yield from _layer_problems(op, inputs[0], weights[0], target)
    else:
        yield from _scale_problems(op, inputs, outputs[0])


def _scale_problems(op: Operator, inputs: list[Tensor], output: Tensor) -> Iterator[str]:
    dtype, steps = inputs[0].dtype, [tensor.form.step for tensor in inputs]
    fixed = spec_of(op).fixed.get(dtype)
    if fixed and output.dtype is dtype and output.form != fixed:
        yield f"its output must have scale {fixed.step} and zero point {fixed.zero}"
    if op.kind == "SOFTMAX" and steps[0] * op.option("beta", 1) <= _SOFTMAX_LEAST_STEP:
        yield "its input's scale is so small that the kernel aborts"
    limit = _ADD_RATIO_LIMITS.get(dtype, _ADD_RATIO_LIMIT)
    if op.kind in ("ADD", "SUB") and max(steps) / output.form.step >= limit:
        yield "its output's scale is so far below its inputs' that the kernel aborts"


def _layer_problems(op: Operator, data: Tensor, weights: Tensor, target: Target) -> Iterator[str]:
    if not weights.form.is_quantized:
        yield "its weights must be quantized"
        return
    is_matrix_product = op.option("stride_w") is None and weights.form.scale.size == 1
    if weights.form.zero_point.any() and not (is_matrix_product or weights.dtype is DType.UINT8):
        yield "its weights' zero points must be 0"
    products = data.form.step * weights.form.scale.astype(np.float64)
    if products.max() / op.outputs[0].form.step >= _MULTIPLIER_LIMIT:
        yield "its output's scale is too small for those of its input and weights"
    if (bias := bias_of(op)) is None:
        if op.kind.endswith("CONV_2D"):
            yield "it needs a bias"
    elif bias.dtype not in (types := _bias_types(op, data.dtype, target)):
        yield f"its bias is {bias.dtype}, and {target.name} needs {types[0]}"
    elif data.dtype is DType.INT16 and _misdeclares(op, bias):
        yield "the type of its bias differs from the one in its options"
    elif bias.form.scale.size != products.size or abs(bias.form.scale / products - 1).max() > 1e-3:
        yield "its bias must have the input's scale times the weights'"


def _bias_types(op: Operator, activations: DType, target: Target) -> list[DType]:
    if activations is DType.INT16 and op.kind in target.needs_int64_bias:
        return [DType.INT64]
    return [target.bias_type(activations), DType.INT32]


def _misdeclares(op: Operator, bias: Tensor) -> bool:
    declared = op.option("quantized_bias_type")
    return declared is not None and (declared == "INT32") != (bias.dtype is DType.INT32)
