"""The range with the least squared error."""

import numpy as np

from ptq.plugin import Array, DType

from ._clipping import Cost, Search, steps


class Mse(Search):
    def cost(self, centres: Array, counts: Array, dtype: DType) -> Cost:
        """Rounding noise within the range, and the distance to it outside."""
        sums = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]

        def beyond(limit: Array, start: Array | int, stop: Array | int) -> Array:
            count, first, second = (total[stop] - total[start] for total in sums)
            return np.asarray(np.maximum(second - 2 * limit * first + limit**2 * count, 0))

        def cost(lows: Array, highs: Array) -> Array:
            first, last = np.searchsorted(centres, lows), np.searchsorted(centres, highs, "right")
            noise = (sums[0][last] - sums[0][first]) * steps(lows, highs, dtype) ** 2 / 12
            return np.asarray(noise + beyond(lows, 0, first) + beyond(highs, last, -1))

        return cost
