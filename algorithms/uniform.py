"""Uniform quantization: symmetric integer weights, with float or integer activations.

Choosing scales, rounding and correcting the bias are separate stages, which combine freely.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache

from ptq.plugin import (
    Algorithm,
    Buffer,
    Config,
    Context,
    Form,
    Layer,
    Measure,
    Methods,
    Moments,
    Products,
    Request,
    Role,
    SharedWeights,
    Tensor,
    TensorTransformationParams,
    Transformation,
    with_room,
)

from .corrections import corrected_bias, corrected_weights, is_corrected

_methods = lru_cache(64)(Methods.of)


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
        methods = _methods(layer.settings)
        for weights in layer.weights:
            requests = [*methods.weight_range.requests(weights, layer)]
            requests += methods.rounding.requests(weights, layer)
            if layer.settings.weights.bias_correction and weights.input and weights.patches:
                requests.append(Request(Moments, weights.input, weights.patches))
            # With `sequential`, these two are measured on the quantized model instead.
            later = (Moments, Products) if layer.is_sequential else ()
            yield from (r for r in requests if r.kind not in later or r.tensor is not weights.input)
        if layer.precision.mode == "static":
            for tensor in layer.op.operands + layer.op.outputs:
                if tensor.is_float and not (tensor.is_constant or tensor.is_variable):
                    yield from methods.activation_range.requests(tensor, layer)

    def activation_range(
        self, tensor: Tensor, layer: Layer, context: Context
    ) -> tuple[float, float]:
        low, high = _methods(layer.settings).activation_range.limits(tensor, layer, context)
        headroom = layer.settings.activations.headroom
        return low * headroom, high * headroom

    def materialize(self, layer: Layer, context: Context) -> Iterator[TensorTransformationParams]:
        is_weight_only = layer.precision.mode == "weight_only"
        how = Transformation.ADD_DEQUANTIZE if is_weight_only else Transformation.QUANTIZE
        for operand in layer.operands:
            if weights := operand.weights:
                form, stored = _quantized(SharedWeights(context.sharers[weights], context))
                yield TensorTransformationParams(operand, how, form, stored)
                if is_corrected(layer) and (bias := layer.operand(Role.BIAS)):
                    bias = corrected_bias(bias, weights, form, stored, context)
                    yield TensorTransformationParams(bias, Transformation.NO_QUANTIZE)


def _quantized(shared: SharedWeights) -> tuple[Form, Buffer | None]:
    """Returns the form of the weights, and their bytes unless they are rounded to the nearest."""
    layer, memo, methods = shared.layer, shared.context.memo, _methods(shared.layer.settings)
    # The key holds no tensors or operators, so that copies of the graph share the result.
    readers = tuple(
        (w.op.number, w.op.kind, w.position, w.tensor.buffer, w.tensor.shape, w.patches)
        for _, w in shared.readers
    )
    key = readers, layer.settings.weights, layer.precision.weights, layer.precision.granularity
    target = cache(lambda: corrected_weights(shared))
    if (form := memo.get(key)) is None:
        form = memo[key] = methods.rounding.rescaled(target(), methods.weight_range.form(target()))
    for reader, weights in shared.readers:
        if reader.precision.mode == "static":
            form = with_room(form, reader, weights)
    if (found := memo.get((key, form))) is None:
        final, integers = methods.rounding.round(target(), form)
        if integers is None and target() is not shared:
            integers = final.encode(target().weights.tensor.stored())
        stored = None if integers is None else Tensor.constant("", integers, final).buffer
        found = memo[key, form] = final, stored
    result: tuple[Form, Buffer | None] = found
    return result
