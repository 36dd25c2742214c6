"""Aims a layer at the float model's outputs, from the inputs that the quantized model gives it.

As in GPTAQ (Li et al., 2025) and Qronos (Zhang et al., 2025). For those inputs x and the error e
that the float weights W leave, the weights with the least squared error are W + E[e xT] E[x xT]^-1.
Rounding these, for inputs x, minimizes the error against the float model.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ptq.plugin import Array, SharedWeights, Tensor

from .bias_correction import takes_the_mean
from .roundings._hessian import centered, factored

_SHARE = 0.75
"""Of the correction. All of it would shrink the signal along with the error."""
_POOLED = 2048
"""How many coefficients it takes to tell how much of them is chance."""


def aimed(shared: SharedWeights) -> SharedWeights:
    """With corrected values in place of the weights, if they are rounded in sequence.

    A table keeps its values, since its rows are read as they are.
    """
    is_table = any(weights.is_lookup for _, weights in shared.readers)
    drift = shared.context.drift() if shared.context.drift and not is_table else None
    if not drift or not (count := drift.moments.count):
        return shared
    hessian = drift.products.total / np.float32(count)
    correlations = drift.correlations / np.float32(count)
    if takes_the_mean(shared):
        mean = drift.moments.mean
        centered(hessian, mean, mean)
        centered(correlations, drift.errors / count, mean)
    groups = zip(hessian, correlations, drift.contrasts / np.float32(count), strict=True)
    steps = np.stack([_correction(*group, count) for group in groups])
    tensor = shared.weights.tensor
    values = tensor.stored() + _SHARE * shared.weights.from_matrix(steps)
    target = Tensor.constant(tensor.name, values.astype(np.float32))
    return replace(shared, readers=[(r, w._replace(tensor=target)) for r, w in shared.readers])


def _correction(hessian: Array, correlations: Array, contrasts: Array, rows: int) -> Array:
    """Least squares, with each whitened input shrunk by the share that chance explains.

    What is fitted by chance comes back on new data as error, and would do so in every layer.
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
