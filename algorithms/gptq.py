"""GPTQ (Frantar et al., 2022): each weight's rounding error is made up for by those still to come.

It minimizes the error of the layer's output, (w - q) H (w - q)T, where H is the mean of x xT over
its inputs. With H = U D UT and U unit upper triangular, the best value for column j, given the
columns before it, is w_j + (w - q)[:j] U[:j, j]. So one Cholesky factor is enough, with no inverse.
"""

from __future__ import annotations

import numpy as np

from ptq.plugin import Array, Form, Weights

DAMPING = 0.01
"""Of the mean of H's diagonal. It stands for inputs that the samples did not show."""
_BATCH = 64
"""Columns whose errors are passed on together, in one matrix product."""
_ROWS = 8192


def gptq(weights: Weights, form: Form, hessian: Array) -> Array:
    """The integers, in the shape of the weights. `hessian` is [groups, inputs, inputs]."""
    # The inputs with the most energy go first, while many are left to make up for them.
    order = np.argsort(-np.einsum("gii->i", hessian), kind="stable")
    feedback = np.stack([_feedback(group, order) for group in hessian])
    real = weights.tensor.stored()
    scales = np.broadcast_to(form.scale[:, None], form.blocked(real).shape).reshape(real.shape)
    real, scales = weights.matrix(real), weights.matrix(scales)
    integers = np.empty(real.shape, np.int8)
    for start in range(0, real.shape[1], _ROWS):
        rows = slice(start, start + _ROWS)
        columns, steps = (
            a[:, rows].swapaxes(1, 2)[:, order].astype(np.float32) for a in (real, scales)
        )
        rounded = _round(columns, steps, feedback, form.limits)
        integers[:, rows, order] = rounded.swapaxes(1, 2)
    return weights.from_matrix(integers)


def _round(real: Array, scales: Array, feedback: Array, limits: tuple[int, int]) -> Array:
    """All arrays are [groups, inputs, outputs]."""
    errors, integers = np.zeros_like(real), np.empty(real.shape, np.int8)
    for start in range(0, real.shape[1], _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = real[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for j in range(start, min(start + _BATCH, real.shape[1])):
            target = (
                wanted[:, j - start] + (feedback[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            )
            integers[:, j] = rounded = np.rint(target / scales[:, j]).clip(*limits)
            errors[:, j] = real[:, j] - rounded * scales[:, j]
    return integers


def _feedback(hessian: Array, order: Array) -> Array:
    """UT: row j says how much of each earlier column's error column j takes on."""
    from scipy.linalg import LinAlgError, cholesky

    size = np.trace(hessian) / len(hessian)
    if 0 < size < np.inf:
        # Factoring the matrix backwards turns the usual lower factor into an upper one.
        backwards = hessian[np.ix_(order[::-1], order[::-1])] / size
        for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):
            backwards[np.diag_indices(len(order))] += damping
            try:
                upper = cholesky(backwards, lower=True, check_finite=False)[::-1, ::-1]
            except LinAlgError:
                continue
            return np.ascontiguousarray((upper / upper.diagonal()).T)
    # Dead inputs say nothing about rounding, so each weight goes to its nearest.
    return np.zeros_like(hessian)
