"""Completes a static layer for its algorithm: the data, the bias, and room in the accumulator."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ptq.errors import RecipeError
from ptq.graph import DType, Form, Tensor
from ptq.ops import Role, Weights, spec_of
from ptq.ops.limits import ACCUMULATOR_LIMITS, LEAST_MULTIPLIER
from ptq.planning.algorithm import Layer, Operand, TensorTransformationParams, Transformation


def completed(
    layer: Layer, given: Iterable[TensorTransformationParams]
) -> list[TensorTransformationParams]:
    if layer.precision.mode != "static":
        return list(given)
    found = {(each.operand.is_output, each.operand.position): each for each in given}
    for operand in layer.operands:
        if operand.form.is_quantized:
            params = TensorTransformationParams(operand, Transformation.QUANTIZE, operand.form)
            found.setdefault((operand.is_output, operand.position), params)
    bias, matrix = layer.operand(Role.BIAS), layer.operand(Role.WEIGHTS)
    weights = matrix and found.get((False, matrix.position))
    if bias and matrix and matrix.weights and weights and weights.form.is_quantized:
        own = found.get((False, bias.position))
        if own is None or own.transformation is Transformation.NO_QUANTIZE:
            if weights.stored is None:
                weights = weights._replace(form=with_room(weights.form, layer, matrix.weights))
            found[False, matrix.position] = weights
            operand = own.operand if own else bias
            found[False, bias.position] = _quantized(operand, layer, matrix.weights, weights.form)
    return list(found.values())


def with_room(form: Form, layer: Layer, weights: Weights) -> Form:
    """The weights' form, with scales raised where bias and sums would not fit the accumulator."""
    if spec_of(layer.op).recurrent:
        return form  # Its room is made when the layer is completed.
    data, output = _form_of(layer), _form_of(layer, is_output=True)
    limit = ACCUMULATOR_LIMITS[layer.bias_type]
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
    least = np.maximum(load / limit, LEAST_MULTIPLIER * output.step / data.step)
    least = least.max(keepdims=True) if form.axis is None else least
    if (least <= form.scale).all():
        return form
    return replace(form, scale=np.maximum(form.scale, least).astype(np.float32))


def _quantized(
    operand: Operand, layer: Layer, weights: Weights, form: Form
) -> TensorTransformationParams:
    # Convolutions need one, and without one some 16-bit kernels accumulate in 32 bits.
    bias = operand.tensor or Tensor.constant(
        f"{layer.op.name}_bias", np.zeros(weights.channels, np.float32)
    )
    if len(bias.shape) != 1:
        bias = Tensor.constant(bias.name, bias.stored().ravel())
    scale = (_form_of(layer).step * form.scale.astype(np.float64)).astype(np.float32)
    if (np.abs(bias.stored()) > scale * np.float64(layer.bias_type.limits[1])).any():
        raise RecipeError(
            f"the bias of {layer.op} does not fit beside the scales that its algorithm chose; "
            "the plug-in has to pass them through `with_room` before it rounds"
        )
    integers = Form(layer.bias_type, scale, axis=None if form.axis is None else 0)
    return TensorTransformationParams(
        operand._replace(tensor=bias), Transformation.QUANTIZE, integers
    )


def _form_of(layer: Layer, *, is_output: bool = False) -> Form:
    operand = layer.operand(Role.DATA, is_output=is_output)
    assert operand is not None
    return operand.form
