"""Methods that choose the scales of weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ptq.plugin import (
    Array,
    DType,
    Form,
    Layer,
    Measure,
    Moments,
    Request,
    SharedWeights,
    WeightRange,
    Weights,
)

PLUGINS = {"minmax": ":MinMaxScales", "mse": ":MseScales"}

_LEAST_SCALE = 2.0**-60
"""For channels that are all zero. Times any activation's scale, it is still a normal float32."""
_LEAST_BLOCK_SCALE = 2.0**-14
"""The least normal float16."""
_PIECE_BYTES = 1 << 20
"""Smaller than the default, since blocks and searches make several copies."""
_SHRINK = {DType.INT8: 0.7, DType.INT4: 0.3, DType.INT2: 0.12}
"""The least scale to try, relative to the min-max scale. Blocks use a root of this."""
_COARSE_STEPS = 8
_REFINEMENTS = 2


class MinMaxScales(WeightRange):
    """The smallest scales that hold the extremes."""

    def form(self, shared: SharedWeights) -> Form:
        weights, (_, dtype, granularity, _) = shared.weights, shared.layer.precision
        assert dtype is not None
        if isinstance(granularity, int):
            form = Form(dtype, block_size=granularity)

            def of_rows(values: Array, rows: slice) -> Array:
                return _as_float16(_block_scales(values, form))

            return replace(form, scale=weights.tensor.by_rows(of_rows, _PIECE_BYTES))
        axis = weights.axis if granularity == "channel" and weights.channels > 1 else None
        scale = _covering_scale(
            *shared.context.constants.extremes(weights.tensor, weights.axis), dtype
        )
        scale = np.maximum(scale if axis is not None else scale.max(keepdims=True), _LEAST_SCALE)
        return Form(dtype, scale, axis=axis, narrow_range=_is_narrow(dtype))


def _block_scales(values: Array, form: Form) -> Array:
    blocks = np.ascontiguousarray(form.blocked(values)[0].T)
    return np.maximum(_covering_scale(blocks.min(0), blocks.max(0), form.dtype), _LEAST_BLOCK_SCALE)


def _as_float16(scales: Array) -> Array:
    return np.maximum(scales, _LEAST_BLOCK_SCALE).astype(np.float16)


def _is_narrow(dtype: DType) -> bool:
    """Whether to leave out the least integer: int8 kernels assume weights above -128."""
    return dtype is DType.INT8


def _covering_scale(low: Array, high: Array, dtype: DType) -> Array:
    least, greatest = dtype.limits
    least += _is_narrow(dtype)
    return np.asarray(np.maximum(low / least, high / greatest))


class MseScales(WeightRange):
    """The scales with the least squared error, weighted by the inputs if those were measured."""

    def requests(self, weights: Weights, layer: Layer) -> Iterator[Request[Measure]]:
        if weights.input and weights.patches:
            yield Request(Moments, weights.input, weights.patches, is_optional=True)

    def form(self, shared: SharedWeights) -> Form:
        tensor, (_, dtype, granularity, _) = shared.weights.tensor, shared.layer.precision
        assert dtype is not None
        importance = _importance(shared.weights, shared.measured(Moments))
        is_blockwise = isinstance(granularity, int)
        form = (
            Form(dtype, block_size=granularity)
            if isinstance(granularity, int)
            else MinMaxScales().form(shared)
        )

        def of_rows(values: Array, rows: slice) -> Array:
            weighting = None if importance is None else importance[rows]
            if not is_blockwise:
                return _search(values, form.rows(rows, tensor.shape), weighting, _SHRINK[dtype])
            # With nothing known of the inputs, the large weights of a block are those that matter.
            weighting = np.square(values) if weighting is None else weighting
            widest = replace(form, scale=_block_scales(values, form))
            return _as_float16(_search(values, widest, weighting, _SHRINK[dtype] ** 0.3))

        if is_blockwise or form.axis == 0:
            return replace(form, scale=tensor.by_rows(of_rows, _PIECE_BYTES))
        return replace(form, scale=of_rows(tensor.stored(), slice(None)))


def _importance(weights: Weights, moments: Moments | None) -> Array | None:
    """Returns, for each weight, the relative mean square of the input that it multiplies."""
    if moments is None or not 0 < moments.power.max() < np.inf:
        return None
    # Inputs that no sample excited must not be clipped at will.
    power = moments.power / moments.power.max()
    power += 0.01 * np.median(power, 1, keepdims=True) + 1e-9
    shape = (len(power), weights.channels // len(power), power.shape[1])
    return weights.from_matrix(np.broadcast_to(power.astype(np.float32)[:, None], shape))


def _search(values: Array, form: Form, importance: Array | None, shrink: float) -> Array:
    """Returns the best of a few scales between each given one and `shrink` times it."""
    blocks = form.blocked(values)
    weighting = None if importance is None else form.blocked(importance)
    in_steps, limits = blocks / form.scale[:, None], form.limits

    def error(ratio: Array) -> Array:
        steps = in_steps / ratio[:, None]
        steps -= np.rint(steps).clip(*limits)
        weighted = steps if weighting is None else steps * weighting
        return np.asarray(np.einsum("osi,osi->s", steps, weighted) * ratio**2)

    best = np.ones_like(form.scale)
    least_error = error(best)

    def consider(ratio: Array) -> None:
        found = error(ratio)
        np.copyto(best, ratio, where=found < least_error)
        np.minimum(least_error, found, out=least_error)

    stride = shrink ** (1 / _COARSE_STEPS)
    for step in range(1, _COARSE_STEPS + 1):
        consider(np.full_like(best, stride**step))
    for _ in range(_REFINEMENTS):
        stride **= 0.5
        for ratio in (best * stride, best / stride):
            consider(ratio)
    return np.asarray(form.scale * best)
