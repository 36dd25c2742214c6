"""Scales for weights: from their extremes, or from a search for the least squared error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ptq.graph.buffers import results
from ptq.plugin import Array, DType, Form, Moments, Weights

from .sharing import Shared

LEAST_SCALE = 2.0**-60
"""For channels that are all zero. Times any activation's scale, it is still a normal float32."""
LEAST_BLOCK_SCALE = 2.0**-14
"""The least normal float16."""
_SHRINK = {DType.INT8: 0.7, DType.INT4: 0.3, DType.INT2: 0.12}
"""How far below the scale of the extremes the search goes. Short blocks need less: the root."""
_COARSE_STEPS = 8
_REFINEMENTS = 2
_PIECE_BYTES = 1 << 20
"""Less than usual, since a search makes several copies."""


def choose(shared: Shared) -> Form:
    layer, weights, context = shared.layer, shared.weights, shared.context
    dtype, granularity = layer.precision.weights, layer.precision.granularity
    assert dtype is not None
    searches = layer.settings.weights.range == "mse"
    importance = _importance(weights, shared.measured(Moments)) if searches else None
    if isinstance(granularity, int):
        return _blockwise(weights, Form(dtype, block_size=granularity), searches, importance)
    axis = weights.axis if granularity == "channel" and weights.channels > 1 else None
    scale = _holding(*context.constants.extremes(weights.tensor, weights.axis), dtype)
    scale = np.maximum(scale if axis is not None else scale.max(keepdims=True), LEAST_SCALE)
    form = Form(dtype, scale, axis=axis, narrow_range=_is_narrow(dtype))
    if not searches:
        return form

    def of_rows(values: Array, rows: slice) -> Array:
        weighting = None if importance is None else importance[rows]
        return _search(values, form.rows(rows, weights.tensor.shape), weighting, _SHRINK[dtype])

    if form.axis == 0:
        return replace(form, scale=_by_rows(weights, of_rows))
    return replace(form, scale=of_rows(weights.tensor.stored(), slice(None)))


def _by_rows(weights: Weights, scales_of: Callable[[Array, slice], Array]) -> Array:
    return np.concatenate(list(results(weights.tensor.pieces(scales_of, _PIECE_BYTES))))


def _importance(weights: Weights, moments: Moments | None) -> Array | None:
    """For each weight, the mean square of the input that it multiplies."""
    if moments is None or not 0 < moments.power.max() < np.inf:
        return None
    # Inputs that no sample excited must not be clipped at will.
    power = moments.power / moments.power.max()
    power += 0.01 * np.median(power, 1, keepdims=True) + 1e-9
    shape = (len(power), weights.channels // len(power), power.shape[1])
    return weights.from_matrix(np.broadcast_to(power.astype(np.float32)[:, None], shape))


def _is_narrow(dtype: DType) -> bool:
    """int8 kernels count on weights above -128. Narrower types need every level that they have."""
    return dtype is DType.INT8


def _holding(low: Array, high: Array, dtype: DType) -> Array:
    least, greatest = dtype.limits
    least += _is_narrow(dtype)
    return np.asarray(np.maximum(low / least, high / greatest))


def _blockwise(weights: Weights, form: Form, searches: bool, importance: Array | None) -> Form:
    def of_rows(values: Array, rows: slice) -> Array:
        blocks = np.ascontiguousarray(form.blocked(values)[0].T)
        scale = np.maximum(_holding(blocks.min(0), blocks.max(0), form.dtype), LEAST_BLOCK_SCALE)
        if searches:
            # With nothing known of the inputs, the large weights of a block are those that matter.
            weighting = np.square(values) if importance is None else importance[rows]
            scale = _search(
                values, replace(form, scale=scale), weighting, _SHRINK[form.dtype] ** 0.3
            )
        return np.maximum(scale, LEAST_BLOCK_SCALE).astype(np.float16)

    return replace(form, scale=_by_rows(weights, of_rows))


def _search(values: Array, form: Form, importance: Array | None, shrink: float) -> Array:
    """For each scale, the best of a few from it down to `shrink` times it."""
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
