"""Corrects a layer's bias for its rounding error, and its weights for earlier layers' errors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ptq.plugin import (
    Array,
    Buffer,
    Context,
    Drift,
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

from .roundings.hessian import Hessian, center, hessian_of

_SHARE = 0.9
"""How much of the correction of weights is applied. All of it would shrink the signal too."""
_POOLED = 256
"""How many coefficients are pooled to estimate how much of them is due to chance."""
_CHANCE = 0.5
"""How much of that estimate is taken off. The damping shrinks the fit too."""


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
            errors = (drift.errors / moments.count).astype(np.float32)[:, :, None]
            shift -= weights.matrix(tensor.stored()) @ errors if drift.of_inputs else errors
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
    drift = shared.context.drift() if shared.context.drift and not shared.is_table else None
    if not drift or not drift.moments.count:
        return shared
    is_centered = bias_absorbs_mean(shared)
    if (key := (corrected_weights, is_centered)) not in drift.scratch:
        hessian = hessian_of(shared, drift.products, is_centered=is_centered)
        drift.scratch[key] = _SHARE * _correction(drift, hessian, is_centered=is_centered)
    weights, steps = shared.weights, drift.scratch[key]
    tensor = weights.tensor
    if drift.of_inputs and len(steps) == 1 and weights.axis == 0:
        # A head may be too large to hold.
        target = tensor.with_rows(lambda w: w + (w.reshape(len(w), -1) @ steps[0]).reshape(w.shape))
    else:
        matrix = weights.matrix(tensor.stored())
        values = matrix + (matrix @ steps if drift.of_inputs else steps)
        target = Tensor.constant(tensor.name, weights.from_matrix(values))
    return replace(shared, readers=[(r, w._replace(tensor=target)) for r, w in shared.readers])


def _correction(drift: Drift, hessian: Hessian, *, is_centered: bool) -> Array:
    """Returns E[e xT] E[x xT]^-1, with each whitened input shrunk by the share due to chance.

    A fit to chance would add error on new data, in every layer.
    """
    from scipy.linalg import solve_triangular

    count, order = np.float32(drift.moments.count), hessian.order
    correlations, contrasts = (
        each.take(order, 2) / count for each in (drift.correlations, drift.contrasts)
    )
    if is_centered:
        center(correlations, drift.errors / count, drift.moments.mean[:, order])
    pool = -(-_POOLED // contrasts.shape[1])
    for group, feedback in enumerate(hessian.feedback):
        if not (hessian.damping[group] and np.isfinite(correlations[group]).all()):
            correlations[group] = 0
            continue
        solve = partial(
            solve_triangular, feedback, lower=True, overwrite_b=True, check_finite=False
        )
        found, by_chance = (solve(each[group].T, trans="T") for each in (correlations, contrasts))
        costs = hessian.costs[group]
        total, noise = (
            np.add.reduceat(np.square(each).sum(1) / costs, np.arange(0, len(order), pool))
            for each in (found[:, drift.contrasted], by_chance)
        )
        noise *= _CHANCE
        kept = np.divide(total - noise, total, out=np.zeros_like(total), where=total > noise)
        found *= (kept.repeat(pool)[: len(order)] / costs)[:, None]
        correlations[group] = solve(found).T
    return np.asarray(correlations.take(np.argsort(order), 2))
