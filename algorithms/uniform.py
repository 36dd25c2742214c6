"""Uniform quantization: symmetric integer weights, with float or integer activations.

Choosing scales, rounding and correcting the bias are separate stages, which combine freely.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import TypeVar

import numpy as np

from ptq.graph import Buffer
from ptq.graph.buffers import spilled
from ptq.plugin import (
    Algorithm,
    Array,
    Config,
    Context,
    Form,
    Histogram,
    Layer,
    Measure,
    Moments,
    Operand,
    Products,
    Range,
    Request,
    Role,
    Tensor,
    TensorTransformationParams,
    Transformation,
    Weights,
)
from ptq_algorithms import activation_ranges, bias, weight_scales
from ptq_algorithms.gptq import gptq

Kind = TypeVar("Kind", bound=Measure)
Sharers = list[tuple[Layer, Weights]]


class Uniform(Algorithm):
    def refusal(self, config: Config) -> str | None:
        if config.weights.dtype == "float16":
            return "it makes integers, not float16; `float_casting` stores float16"
        if config.activations is not None and config.mode != "static":
            return (
                f"activations stay float in {config.mode} mode; add `mode: static`, or remove them"
            )
        if config.weightless:
            return f"{config.weightless} has no weights to quantize; do not select it"
        return None

    def calibrate(self, layer: Layer) -> Iterator[Request[Measure]]:
        settings = layer.settings.weights
        needs_inputs = settings.rounding == "gptq" or settings.bias_correction
        for weights in layer.weights:
            if (data := weights.input) and (needs_inputs or settings.range == "mse"):
                if patches := weights.patches:
                    yield Request(Moments, data, patches, is_optional=not needs_inputs)
                    if settings.rounding == "gptq":
                        yield Request(Products, data, patches)
        if layer.precision.mode == "static" and layer.settings.activations.range != "minmax":
            for tensor in layer.op.operands + layer.op.outputs:
                if tensor.is_float and not tensor.is_constant:
                    yield Request(Histogram, tensor)

    def activation_range(
        self, tensor: Tensor, layer: Layer, context: Context
    ) -> tuple[float, float]:
        settings, dtype = layer.settings.activations, layer.precision.activations
        low, high = context.measurements[Request(Range, tensor)].limits
        if settings.range != "minmax" and dtype is not None and low < high:
            histogram = context.measurements[Request(Histogram, tensor)]
            low, high = activation_ranges.select(histogram, low, high, dtype, settings)
        return low * settings.headroom, high * settings.headroom

    def materialize(self, layer: Layer, context: Context) -> Iterator[TensorTransformationParams]:
        is_weight_only = layer.precision.mode == "weight_only"
        for operand in layer.operands:
            if operand.weights:
                form, stored = self._quantized(context.sharers[operand.weights], context)
                how = Transformation.ADD_DEQUANTIZE if is_weight_only else Transformation.QUANTIZE
                yield TensorTransformationParams(operand, how, form, stored)
                if offset := layer.operand(Role.BIAS):
                    yield self._bias(offset, layer, operand.weights, form, stored, context)
            elif operand.form.is_quantized:
                yield TensorTransformationParams(operand, Transformation.QUANTIZE, operand.form)
            elif operand.role is not Role.BIAS:
                yield TensorTransformationParams(operand, Transformation.NO_QUANTIZE)

    def round(self, sharers: Sharers, form: Form, context: Context) -> Array | None:
        """The integers of the weights, or None for the nearest ones."""
        layer, weights = sharers[0]
        if layer.settings.weights.rounding != "gptq":
            return None
        moments, products = (_pooled(kind, sharers, context) for kind in (Moments, Products))
        if moments is None or products is None:
            return None
        hessian = products.total / np.float32(max(moments.count, 1))
        if (
            len(sharers) == 1
            and layer.settings.weights.bias_correction
            and layer.operand(Role.BIAS)
        ):
            # The bias takes out the mean error, so rounding need only mind the spread around it.
            mean = moments.mean.astype(np.float32)
            hessian -= mean[:, :, None] * mean[:, None, :]
        return gptq(_measured(sharers)[0], form, hessian)

    def _quantized(self, sharers: Sharers, context: Context) -> tuple[Form, Buffer | None]:
        layer, weights = sharers[0]
        settings, memo = layer.settings.weights, context.memo
        who = tuple(each for _, each in sharers), settings, *layer.precision[1:3]
        if who not in memo:
            moments = _pooled(Moments, sharers, context) if settings.range == "mse" else None
            importance = moments and _importance(_measured(sharers)[0], moments)
            memo[who] = weight_scales.choose(weights, layer, context, importance)
            if (
                moments is None
                and weights.input
                and (settings.rounding == "gptq" or settings.bias_correction)
            ):
                self._note_if_unseen(sharers, context)
        form = memo[who]
        for sharer, each in sharers:
            if sharer.precision.mode == "static":
                form = bias.with_room(form, sharer, each, context)
        if (who, form) not in memo:
            integers = self.round(sharers, form, context)
            memo[who, form] = None if integers is None else spilled(form.dtype.pack(integers))
        return form, memo[who, form]

    def _note_if_unseen(self, sharers: Sharers, context: Context) -> None:
        if _pooled(Moments, sharers, context) is None:
            context.notes.append(
                f"{sharers[0][0].op} is rounded to the nearest, with no bias correction: "
                "its inputs cannot be measured."
            )

    def _bias(
        self,
        operand: Operand,
        layer: Layer,
        weights: Weights,
        form: Form,
        stored: Buffer | None,
        context: Context,
    ) -> TensorTransformationParams:
        can_change = operand.tensor is None or operand.tensor.is_constant
        if layer.settings.weights.bias_correction and can_change:
            if moments := _pooled(Moments, [(layer, weights)], context):
                key = weights, form, stored
                if key not in context.memo:
                    context.memo[key] = bias.corrected(
                        operand.tensor, weights, form, stored, moments
                    )
                operand = operand._replace(tensor=context.memo[key])
        return bias.quantized(operand, layer, weights, form)


def _measured(sharers: Sharers) -> list[Weights]:
    """Those whose inputs are comparable: the same weights can also be a table, or in other groups."""
    seen = [weights for _, weights in sharers if weights.patches]
    return [
        w
        for w in seen
        if w.patches and seen[0].patches and w.patches.groups == seen[0].patches.groups
    ]


def _pooled(kind: type[Kind], sharers: Sharers, context: Context) -> Kind | None:
    """The measure of the inputs of all layers that share the weights."""
    total = None
    for weights in _measured(sharers):
        assert weights.input is not None
        if measure := context.measurements.get(Request(kind, weights.input, weights.patches)):
            if total is None:
                total = deepcopy(measure)
            else:
                total.merge(measure)
    return total


def _importance(weights: Weights, moments: Moments) -> Array:
    """For each weight, the mean square of the input that it multiplies."""
    groups, width = moments.power.shape
    shape = (groups, weights.channels // groups, width)
    return weights.from_matrix(np.broadcast_to(moments.power.astype(np.float32)[:, None], shape))
