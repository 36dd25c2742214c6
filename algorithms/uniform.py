"""Uniform quantization: symmetric integer weights, with float or integer activations.

Choosing scales, rounding and correcting the bias are separate stages, which combine freely.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.graph.buffers import spilled
from ptq.plugin import (
    Algorithm,
    Buffer,
    Config,
    Context,
    Form,
    Histogram,
    Layer,
    Measure,
    Moments,
    Products,
    Range,
    Request,
    Role,
    Tensor,
    TensorTransformationParams,
    Transformation,
)

from . import activation_ranges, bias, weight_scales
from .gptq import Gptq
from .sharing import Shared


class Uniform(Algorithm):
    def refusal(self, config: Config) -> str | None:
        if config.weights.dtype == "float16":
            return "it makes integers, not float16; `float_casting` stores float16"
        if config.activations is not None and config.mode != "static":
            return (
                f"activations stay float in {config.mode} mode; remove them or add `mode: static`"
            )
        if config.weightless:
            return f"{config.weightless} has no weights to quantize; do not select it"
        return None

    def calibrate(self, layer: Layer) -> Iterator[Request[Measure]]:
        settings = layer.settings.weights
        needs_inputs = settings.rounding == "gptq" or settings.bias_correction
        for weights in layer.weights if needs_inputs or settings.range == "mse" else ():
            if (data := weights.input) and (patches := weights.patches):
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
        how = Transformation.ADD_DEQUANTIZE if is_weight_only else Transformation.QUANTIZE
        for operand in layer.operands:
            if weights := operand.weights:
                form, stored = self._quantized(Shared(context.sharers[weights], context))
                yield TensorTransformationParams(operand, how, form, stored)
                if offset := layer.operand(Role.BIAS):
                    if bias.is_corrected(layer):
                        offset = bias.corrected(offset, weights, form, stored, context)
                    yield bias.quantized(offset, layer, weights, form)
            elif operand.form.is_quantized:
                yield TensorTransformationParams(operand, Transformation.QUANTIZE, operand.form)
            elif operand.role is not Role.BIAS:
                yield TensorTransformationParams(operand, Transformation.NO_QUANTIZE)

    def _quantized(self, shared: Shared) -> tuple[Form, Buffer | None]:
        """The form of the weights, and their bytes unless they are rounded to the nearest."""
        layer, memo = shared.layer, shared.context.memo
        readers = tuple(weights for _, weights in shared.readers)
        key = readers, layer.settings.weights, layer.precision.weights, layer.precision.granularity
        gptq = None
        if (form := memo.get(key)) is None:
            form = weight_scales.choose(shared)
            if _has_fitted_scales(layer, form) and (gptq := _gptq(shared)):
                form = gptq.rescaled(form)
            memo[key] = form
            _note_unmeasured(shared)
        for reader, weights in shared.readers:
            if reader.precision.mode == "static":
                form = bias.with_room(form, reader, weights)
        if layer.settings.weights.rounding == "nearest":
            return form, None
        if (key, form) not in memo:
            memo[key, form] = _rounded(layer, form, gptq or _gptq(shared))
        result: tuple[Form, Buffer | None] = memo[key, form]
        return result


def _has_fitted_scales(layer: Layer, form: Form) -> bool:
    """With few levels, the best scale for nearest rounding is not the best for GPTQ."""
    return layer.settings.weights.range == "mse" and form.axis is not None and form.dtype.bits < 8


def _rounded(layer: Layer, form: Form, gptq: Gptq | None) -> tuple[Form, Buffer | None]:
    if gptq is None:
        return form, None
    integers = gptq.round(form)
    if _has_fitted_scales(layer, form):
        form = gptq.unbiased(form, integers)
    return form, spilled(form.dtype.pack(integers))


def _gptq(shared: Shared) -> Gptq | None:
    if shared.layer.settings.weights.rounding != "gptq":
        return None
    moments, products = shared.measured(Moments), shared.measured(Products)
    if moments is None or products is None or not moments.count:
        return None
    hessian = products.total / np.float32(moments.count)
    if len(shared.readers) == 1 and bias.is_corrected(shared.layer):
        # The bias takes out the mean error, so rounding need only mind the spread around it.
        for group, mean in zip(hessian, moments.mean.astype(np.float32), strict=True):
            group -= np.outer(mean, mean)
    return Gptq(shared.weights, hessian, moments.count)


def _note_unmeasured(shared: Shared) -> None:
    settings = shared.layer.settings.weights
    needs_inputs = settings.rounding == "gptq" or settings.bias_correction
    if needs_inputs and not shared.weights.is_lookup and shared.measured(Moments) is None:
        shared.context.notes.append(
            f"{shared.layer.op} is rounded to the nearest, with no bias correction: "
            "the inputs of its weights cannot be measured."
        )
