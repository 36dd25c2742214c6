"""Measures how much the products of a layer's inputs differ from sample to sample."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ptq.calibration.measures import Measure
from ptq.graph import Array

_GROUPS, _INPUTS = 16, 64
"""How many of them stand for all."""

_nothing = partial(np.zeros, ())


@dataclass
class Variation(Measure):
    """Sums over samples, where one has n rows and P is the sum of their products x xT.

    Saved statistics refer to this class by its module and name, so it cannot move.
    """

    samples: int = 0
    rows: int = 0
    squared_rows: int = 0
    products: Array = field(default_factory=_nothing)
    weighted_products: Array = field(default_factory=_nothing)
    """The sum of n P."""
    squared_products: Array = field(default_factory=_nothing)

    IS_EXACT = False

    def add(self, values: Array) -> None:
        groups, count, width = values.shape
        some = np.ascontiguousarray(values[:: -(-groups // _GROUPS), :, :: -(-width // _INPUTS)])
        products = (some.swapaxes(1, 2) @ some).astype(np.float64)
        self.merge(Variation(1, count, count**2, products, count * products, products**2))

    def merge(self, other: Variation) -> None:
        self.samples += other.samples
        self.rows += other.rows
        self.squared_rows += other.squared_rows
        self.products = self.products + other.products
        self.weighted_products = self.weighted_products + other.weighted_products
        self.squared_products = self.squared_products + other.squared_products

    @property
    def independent_rows(self) -> float:
        """How many independent normal rows would give the mean product as exactly.

        The rows of one image or passage are alike, so that is often a tenth of them. One sample
        shows no variation, and all its rows count.
        """
        if self.samples < 2 or self.products.shape[-1] < 2:
            return self.rows
        mean = self.products / self.rows
        spread = self.squared_products + mean * (
            mean * self.squared_rows - 2 * self.weighted_products
        )
        variance = spread * self.samples / ((self.samples - 1) * self.rows**2)
        power = np.einsum("gii->gi", mean)
        # An input that few rows excite must not count as much as the others.
        power = power + 0.01 * power.mean()
        with np.errstate(all="ignore"):
            relative = variance / (power[:, :, None] * power[:, None])
        error = relative[:, ~np.eye(mean.shape[-1], dtype=bool)].mean()
        return float(min(1 / error, self.rows)) if error > 0 else self.rows
