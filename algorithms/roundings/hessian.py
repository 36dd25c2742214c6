"""Damps and factors H, the mean of x xT over a layer's inputs."""

from __future__ import annotations

import numpy as np

from ptq.plugin import Array, Moments, Products, SharedWeights, Variation

_LEAST_DAMPING = 0.005
_DAMPING = (0.1, 0.4)
"""Factors on the inputs per independent row. They leave the least error on held-out samples."""
_SCARCITIES = (0.06, 0.1)
"""The inputs per independent row at which each factor holds."""
_TABLE_DAMPING = 0.5
"""The least for a table that lookups read too. Errors that a layer would not notice reach them."""
_PANEL = 256


class Hessian:
    """H + damping I = U D UT, with U unit upper triangular, for each group of a layer.

    The inputs stand in `order`. Those with the most energy go first, so that they are rounded while
    many are left to compensate.
    """

    def __init__(
        self,
        products: Array,
        means: Array | None,
        rows: int,
        independent: float,
        least_damping: float = 0,
    ) -> None:
        """`products` is [groups, inputs, inputs], summed over `rows`. `means` center it."""
        energy = np.einsum("gii->i", products) / rows
        energy = energy if means is None else energy - np.square(means).sum(0)
        self.order = order = np.argsort(-energy, kind="stable")
        self.damped = np.empty_like(products)
        """H + damping I, or I where the inputs are all zero or not finite: they tell nothing."""
        for start in range(0, len(order), _PANEL):
            some = order[start : start + _PANEL]
            panel = products[:, some].take(order, 2) / np.float32(rows)
            if means is not None:
                center(panel, means[:, some], means[:, order])
            self.damped[:, start : start + _PANEL] = panel
        self.feedback = np.empty_like(products)
        """UT. Row j weighs the errors of the inputs before j."""
        self.costs = np.empty(products.shape[:2], np.float32)
        """The diagonal of D."""
        found = [self._factor(group, independent, least_damping) for group in range(len(products))]
        self.damping = np.array(found, np.float32)
        """For each group; 0 if its inputs tell nothing."""

    def _factor(self, group: int, independent: float, least_damping: float) -> float:
        from scipy.linalg import LinAlgError, cholesky

        hessian, damping = self.damped[group], 0.0
        size = float(np.trace(hessian)) / len(hessian)
        for times in (1, 10, 100) if 0 < size < np.inf else ():
            step = times * damping or size * max(
                _damping(hessian, size, independent), least_damping
            )
            hessian[np.diag_indices(len(hessian))] += step
            damping += step
            try:
                # Factoring the matrix backwards turns the usual lower factor into an upper one.
                lower = cholesky(hessian[::-1, ::-1].T, lower=True, check_finite=False)
            except LinAlgError:
                continue
            roots = lower.diagonal()[::-1]
            if np.isfinite(roots).all():
                np.divide(lower.T[::-1, ::-1], roots[:, None], out=self.feedback[group])
                self.costs[group] = roots**2
                return damping
        hessian[:] = self.feedback[group] = np.eye(len(hessian), dtype=np.float32)
        self.costs[group] = 1
        return 0.0


def hessian_of(shared: SharedWeights, products: Products, *, is_centered: bool) -> Hessian:
    """Returns the Hessian of these weights' inputs. Layers with the same drift share one.

    `products` may hold only blocks along the diagonal, each as a group of its own.
    """
    drift = shared.context.drift
    least_damping = _TABLE_DAMPING if shared.is_table else 0
    scratch = drift().scratch if drift else shared.scratch
    key = Hessian, is_centered, least_damping
    if key not in scratch:
        moments, variation = shared.measured(Moments), shared.measured(Variation)
        assert moments is not None
        means = in_blocks(moments.mean[:, None], products.total.shape[-1])[:, 0]
        independent = variation.independent_rows if variation else moments.count
        scratch[key] = Hessian(
            products.total,
            means if is_centered else None,
            moments.count,
            independent,
            least_damping,
        )
    hessian: Hessian = scratch[key]
    return hessian


def center(products: Array, left: Array, right: Array) -> None:
    """Turns means of products into covariances, in place. The first axis of each is the group."""
    products -= left.astype(np.float32)[:, :, None] * right.astype(np.float32)[:, None]


def in_blocks(rows: Array, size: int, fill: float = 0) -> Array:
    """Splits [groups, rows, width] into [groups * blocks, rows, size], padded with `fill`."""
    groups, count, width = rows.shape
    if width == size:
        return rows
    padded = np.pad(rows, [(0, 0), (0, 0), (0, -width % size)], constant_values=fill)
    return padded.reshape(groups, count, -1, size).swapaxes(1, 2).reshape(-1, count, size)


def _damping(hessian: Array, size: float, independent: float) -> float:
    """Returns what to add to the diagonal, relative to its mean `size`, to allow for unseen inputs.

    With few independent rows, H has structure by chance, and errors moved into its weak directions
    return on new data. Where chance explains most of its spread (Chen et al., 2010), little stays.
    """
    width = len(hessian)
    scaled = (hessian[start : start + _PANEL] / size for start in range(0, width, _PANEL))
    spread = sum(float(np.vdot(panel, panel)) for panel in scaled)
    by_chance = min((spread + width**2) / ((independent + 1) * max(spread - width, 1e-9)), 0.99)
    scarcity = width / independent
    for_scarcity = scarcity * float(np.interp(scarcity, _SCARCITIES, _DAMPING))
    return _LEAST_DAMPING + max(by_chance**2 / (1 - by_chance), for_scarcity)
