"""Biases: their integer form, room for them in the accumulator, and their correction."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ptq.plugin import (
    Array,
    Buffer,
    Context,
    DType,
    Form,
    Layer,
    Moments,
    Operand,
    Request,
    Role,
    Tensor,
    TensorTransformationParams,
    Transformation,
    Weights,
)

_ACCUMULATOR_LIMITS = {DType.INT32: 0.9 * 2**31, DType.INT64: 0.9 * 2**39}
"""Some NPUs keep only 40 bits of an int64 bias."""
_LEAST_MULTIPLIER = 2.0**-30
"""Kernels turn much smaller ones into 0, which would lose the bias of a dead channel."""


def with_room(form: Form, layer: Layer, weights: Weights) -> Form:
    """The weights' form, with scales raised where bias and sums would not fit the accumulator."""
    data, output = _form_of(layer), _form_of(layer, is_output=True)
    limit = _ACCUMULATOR_LIMITS[layer.bias_type]
    input_span = 255 if data.dtype is DType.INT8 else 32768
    terms = weights.patches.width if weights.patches else max(weights.tensor.shape[-2:])
    worst_sum = input_span * terms * form.dtype.limits[1]
    load = np.zeros(weights.channels)
    if (bias := layer.operand(Role.BIAS)) and bias.tensor:
        load += np.abs(bias.tensor.stored().ravel()) / data.step
    if worst_sum < limit / 2:
        limit -= worst_sum
    elif weights.patches:
        load += input_span * np.abs(weights.matrix(weights.tensor.stored())).sum(-1).ravel()
    least = np.maximum(load / limit, _LEAST_MULTIPLIER * output.step / data.step)
    least = least.max(keepdims=True) if form.axis is None else least
    if (least <= form.scale).all():
        return form
    return replace(form, scale=np.maximum(form.scale, least).astype(np.float32))


def is_corrected(layer: Layer) -> bool:
    bias = layer.operand(Role.BIAS)
    can_change = bias is not None and (bias.tensor is None or bias.tensor.is_constant)
    return can_change and layer.settings.weights.bias_correction


def corrected(
    bias: Operand, weights: Weights, form: Form, stored: Buffer | None, context: Context
) -> Operand:
    """The bias, less the mean error that the rounded weights add to each output."""
    tensor, key = weights.tensor, (weights, form, stored)
    moments = weights.input and context.measurements.get(
        Request(Moments, weights.input, weights.patches)
    )
    if not moments:
        return bias
    if key not in context.memo:
        error = tensor.like("", form, stored or tensor.encoded(form)).real()
        error -= tensor.stored()
        shift = weights.matrix(error) @ moments.mean.astype(np.float32)[:, :, None]
        values = _values(bias.tensor, weights)
        values = values - shift.reshape(values.shape)
        context.memo[key] = Tensor.constant(_name(bias.tensor, weights), values)
    return bias._replace(tensor=context.memo[key])


def quantized(
    operand: Operand, layer: Layer, weights: Weights, form: Form
) -> TensorTransformationParams:
    if layer.precision.mode != "static":
        return TensorTransformationParams(operand, Transformation.NO_QUANTIZE)
    if operand.tensor is None:
        # Convolutions need one, and without one some 16-bit kernels accumulate in 32 bits.
        zeros = Tensor.constant(_name(None, weights), _values(None, weights))
        operand = operand._replace(tensor=zeros)
    assert operand.tensor is not None
    if len(operand.tensor.shape) != 1:
        flat = Tensor.constant(operand.tensor.name, operand.tensor.stored().ravel())
        operand = operand._replace(tensor=flat)
    scale = (_form_of(layer).step * form.scale.astype(np.float64)).astype(np.float32)
    integers = Form(layer.bias_type, scale, axis=None if form.axis is None else 0)
    return TensorTransformationParams(operand, Transformation.QUANTIZE, integers)


def _form_of(layer: Layer, *, is_output: bool = False) -> Form:
    operand = layer.operand(Role.DATA, is_output=is_output)
    assert operand is not None
    return operand.form


def _values(bias: Tensor | None, weights: Weights) -> Array:
    return bias.stored() if bias else np.zeros(weights.channels, np.float32)


def _name(bias: Tensor | None, weights: Weights) -> str:
    return bias.name if bias else f"{weights.op.name}_bias"
