"""Damps, factors and solves with H, the mean of x xT over a layer's inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ptq.plugin import Array

_LEAST_DAMPING = 0.005


class Factor(NamedTuple):
    """H / size + damping I = lower lowerT."""

    lower: Array
    size: float
    damping: float


def factored(hessian: Array, order: Array | slice, rows: int) -> Factor | None:
    """Returns the Cholesky factor for inputs in this order; None if H is zero or not finite."""
    from scipy.linalg import LinAlgError, cholesky

    size = np.trace(hessian) / len(hessian)
    if not 0 < size < np.inf:
        return None
    scaled, total = hessian[order][:, order] / size, 0.0
    damping = _damping(scaled, rows)
    for times in (1, 10, 100):
        scaled[np.diag_indices(len(scaled))] += times * damping
        total += times * damping
        try:
            return Factor(cholesky(scaled, lower=True, check_finite=False), size, total)
        except LinAlgError:
            continue
    return None


def center(products: Array, left: Array, right: Array) -> None:
    """Turns means of products into covariances, in place. The first axis of each is the group."""
    for group, a, b in zip(
        products, left.astype(np.float32), right.astype(np.float32), strict=True
    ):
        group -= np.outer(a, b)


def _damping(hessian: Array, rows: int) -> float:
    """Returns what to add to a diagonal whose mean is 1, to allow for unseen inputs.

    With few rows, H has structure by chance, and errors moved into its weak directions return on
    new data. The share of its spread that chance explains is shrunk away (Chen et al., 2010).
    """
    width, spread = len(hessian), float(np.einsum("ij,ij", hessian, hessian))
    by_chance = min((spread + width**2) / ((rows + 1) * max(spread - width, 1e-9)), 0.99)
    return _LEAST_DAMPING + max(by_chance / (1 - by_chance), 0.05 * width / rows)
