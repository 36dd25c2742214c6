"""Scales from a search for the least squared error, weighted by the inputs if those are known."""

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

from .minmax import PIECE_BYTES, Minmax, half, of_blocks

_SHRINK = {DType.INT8: 0.7, DType.INT4: 0.3, DType.INT2: 0.12}
"""How far below the scale of the extremes the search goes. Short blocks need less: the root."""
_COARSE_STEPS = 8
_REFINEMENTS = 2


class Mse(WeightRange):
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
            else Minmax().form(shared)
        )

        def of_rows(values: Array, rows: slice) -> Array:
            weighting = None if importance is None else importance[rows]
            if not is_blockwise:
                return _search(values, form.rows(rows, tensor.shape), weighting, _SHRINK[dtype])
            # With nothing known of the inputs, the large weights of a block are those that matter.
            weighting = np.square(values) if weighting is None else weighting
            widest = replace(form, scale=of_blocks(values, form))
            return half(_search(values, widest, weighting, _SHRINK[dtype] ** 0.3))

        if is_blockwise or form.axis == 0:
            return replace(form, scale=tensor.by_rows(of_rows, PIECE_BYTES))
        return replace(form, scale=of_rows(tensor.stored(), slice(None)))


def _importance(weights: Weights, moments: Moments | None) -> Array | None:
    """For each weight, the mean square of the input that it multiplies."""
    if moments is None or not 0 < moments.power.max() < np.inf:
        return None
    # Inputs that no sample excited must not be clipped at will.
    power = moments.power / moments.power.max()
    power += 0.01 * np.median(power, 1, keepdims=True) + 1e-9
    shape = (len(power), weights.channels // len(power), power.shape[1])
    return weights.from_matrix(np.broadcast_to(power.astype(np.float32)[:, None], shape))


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
