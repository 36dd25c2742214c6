"""Scales that just hold the extremes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ptq.plugin import Array, DType, Form, SharedWeights, WeightRange

LEAST_SCALE = 2.0**-60
"""For channels that are all zero. Times any activation's scale, it is still a normal float32."""
LEAST_BLOCK_SCALE = 2.0**-14
"""The least normal float16."""
PIECE_BYTES = 1 << 20
"""Less than usual, since blocks and searches make several copies."""


class Minmax(WeightRange):
    def form(self, shared: SharedWeights) -> Form:
        weights, (_, dtype, granularity, _) = shared.weights, shared.layer.precision
        assert dtype is not None
        if isinstance(granularity, int):
            form = Form(dtype, block_size=granularity)
            scales = weights.tensor.by_rows(lambda v, _: half(of_blocks(v, form)), PIECE_BYTES)
            return replace(form, scale=scales)
        axis = weights.axis if granularity == "channel" and weights.channels > 1 else None
        scale = _holding(*shared.context.constants.extremes(weights.tensor, weights.axis), dtype)
        scale = np.maximum(scale if axis is not None else scale.max(keepdims=True), LEAST_SCALE)
        return Form(dtype, scale, axis=axis, narrow_range=_is_narrow(dtype))


def of_blocks(values: Array, form: Form) -> Array:
    blocks = np.ascontiguousarray(form.blocked(values)[0].T)
    return np.maximum(_holding(blocks.min(0), blocks.max(0), form.dtype), LEAST_BLOCK_SCALE)


def half(scales: Array) -> Array:
    return np.maximum(scales, LEAST_BLOCK_SCALE).astype(np.float16)


def _is_narrow(dtype: DType) -> bool:
    """int8 kernels count on weights above -128. Narrower types need every level that they have."""
    return dtype is DType.INT8


def _holding(low: Array, high: Array, dtype: DType) -> Array:
    least, greatest = dtype.limits
    least += _is_narrow(dtype)
    return np.asarray(np.maximum(low / least, high / greatest))
