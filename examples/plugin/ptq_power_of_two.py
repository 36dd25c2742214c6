"""Gives weights scales that are powers of two, for hardware that shifts instead of multiplying."""

from collections.abc import Iterator

import numpy as np

from ptq.plugin import (
    Algorithm,
    Config,
    Context,
    Form,
    Layer,
    TensorTransformationParams,
    Transformation,
    Weights,
)


class PowerOfTwo(Algorithm):
    def refusal(self, config: Config) -> str | None:
        weights = config.weights
        if config.mode == "static" or config.activations or config.weightless:
            return "it quantizes only weights; use `mode: weight_only` or `mode: dynamic`"
        if weights.dtype == "float16" or isinstance(weights.granularity, int):
            return "it makes integers with a scale for each channel or tensor"
        if weights.range != "minmax" or weights.rounding != "nearest" or weights.bias_correction:
            return "it has no `range`, `rounding` or `bias_correction`; remove them"
        return None

    def materialize(self, layer: Layer, context: Context) -> Iterator[TensorTransformationParams]:
        is_dynamic = layer.precision.mode == "dynamic"
        how = Transformation.QUANTIZE if is_dynamic else Transformation.ADD_DEQUANTIZE
        for operand in layer.operands:
            if operand.weights:
                yield TensorTransformationParams(operand, how, _form(operand.weights, layer))


def _form(weights: Weights, layer: Layer) -> Form:
    # After a fallback, the precision differs from the rule's settings. The target runs the former.
    dtype, is_per_channel = layer.precision.weights, layer.precision.granularity == "channel"
    assert dtype is not None
    peaks = np.abs(weights.matrix(weights.tensor.real())).max(axis=-1).ravel()
    if not is_per_channel:
        peaks = peaks.max(keepdims=True)
    exponents = np.ceil(np.log2(np.maximum(peaks, 1e-20) / dtype.limits[1]))
    scale = np.exp2(exponents).astype(np.float32)
    return Form(dtype, scale, axis=weights.axis if is_per_channel else None, narrow_range=True)
