"""Corrects a layer's bias for its rounding error, and its weights for earlier layers' errors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ptq.plugin import (
    Array,
    Buffer,
    Context,
    Form,
    Layer,
    Moments,
    Operand,
    Request,
    Role,
    SharedWeights,
    Tensor,
    Weights,
)

from .roundings.hessian import center, factored

_SHARE = 0.75
"""How much of the correction of weights is applied. All of it would shrink the signal too."""
_POOLED = 2048
"""How many coefficients are pooled to estimate how much of them is due to chance."""


def is_corrected(layer: Layer) -> bool:
    """Whether the layer gets bias correction."""
    bias = layer.operand(Role.BIAS)
    can_change = bias is not None and (bias.tensor is None or bias.tensor.is_constant)
    return can_change and layer.settings.weights.bias_correction


def bias_absorbs_mean(shared: SharedWeights) -> bool:
    """Whether bias correction removes the mean error, so that only its variance matters."""
    return len(shared.readers) == 1 and is_corrected(shared.layer)


def corrected_bias(
    bias: Operand, weights: Weights, form: Form, stored: Buffer | None, context: Context
) -> Operand:
    """Returns the bias, less the mean error that the rounded weights add to each output."""
    tensor, key = weights.tensor, (weights, form, stored)
    if key not in context.memo:
        drift = context.drift() if context.drift else None
        moments = drift.moments if drift else None
        if weights.input and not drift:
            moments = context.measurements.get(Request(Moments, weights.input, weights.patches))
        if not moments or not moments.count:
            why = "its inputs cannot be measured"
            context.notes.append(f"{weights.op} has no bias correction: {why}.")
            return bias
        error = tensor.like("", form, stored or tensor.encoded(form)).real()
        error -= tensor.stored()
        shift = weights.matrix(error) @ moments.mean.astype(np.float32)[:, :, None]
        if drift:
            shift -= drift.errors[:, :, None] / moments.count
        name = bias.tensor.name if bias.tensor else f"{weights.op.name}_bias"
        values = bias.tensor.stored() if bias.tensor else np.zeros(weights.channels, np.float32)
        context.memo[key] = Tensor.constant(name, values - shift.reshape(values.shape))
    return bias._replace(tensor=context.memo[key])


def corrected_weights(shared: SharedWeights) -> SharedWeights:
    """Returns weights that give the float model's outputs from the quantized model's inputs.

    As in GPTAQ (Li et al., 2025) and Qronos (Zhang et al., 2025). For those inputs x and the error
    e that the float weights W leave, the weights with the least squared error are
    W + E[e xT] E[x xT]^-1. Rounding these minimizes the error against the float model.

    Without `sequential`, and for a table, whose rows are read as they are, this returns `shared`.
    """
    is_table = any(weights.is_lookup for _, weights in shared.readers)
    drift = shared.context.drift() if shared.context.drift and not is_table else None
    if not drift or not (count := drift.moments.count):
        return shared
    hessian = drift.products.total / np.float32(count)
    correlations = drift.correlations / np.float32(count)
    if bias_absorbs_mean(shared):
        mean = drift.moments.mean
        center(hessian, mean, mean)
        center(correlations, drift.errors / count, mean)
    groups = zip(hessian, correlations, drift.contrasts / np.float32(count), strict=True)
    steps = np.stack([_correction(*group, count) for group in groups])
    tensor = shared.weights.tensor
    values = tensor.stored() + _SHARE * shared.weights.from_matrix(steps)
    target = Tensor.constant(tensor.name, values.astype(np.float32))
    return replace(shared, readers=[(r, w._replace(tensor=target)) for r, w in shared.readers])


def _correction(hessian: Array, correlations: Array, contrasts: Array, rows: int) -> Array:
    """Solves for the change of weights, shrinking each whitened input by the share due to chance.

    A fit to chance would add error on new data, in every layer.
    """
    from scipy.linalg import solve_triangular

    order = np.argsort(-hessian.diagonal(), kind="stable")
    factor, steps = factored(hessian, order, rows), np.zeros_like(correlations)
    if factor is None or not np.isfinite(correlations).all():
        return steps
    solve = partial(solve_triangular, factor.lower, lower=True, check_finite=False)
    found, by_chance = (solve(each.T[order] / factor.size) for each in (correlations, contrasts))
    pool = -(-_POOLED // len(correlations))
    total, noise = (
        np.add.reduceat(np.square(each).sum(1), np.arange(0, len(order), pool))
        for each in (found, by_chance)
    )
    kept = np.divide(total - noise, total, out=np.zeros_like(total), where=total > noise)
    steps[:, order] = solve(found * kept.repeat(pool)[: len(order), None], trans="T").T
    return steps
