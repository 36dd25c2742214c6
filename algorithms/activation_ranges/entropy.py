"""The range that keeps the most of the distribution."""

import numpy as np

from ptq.plugin import Array, DType

from ._clipping import Cost, Search, steps


class Entropy(Search):
    def cost(self, centres: Array, counts: Array, dtype: DType) -> Cost:
        """Kullback-Leibler, from the clipped distribution to what its levels can tell of it."""

        def of_range(low: float, high: float, step: float) -> float:
            first, last = np.searchsorted(centres, low), np.searchsorted(centres, high, "right")
            inside = counts[first:last]
            if np.count_nonzero(inside) < 2:
                return np.inf
            clipped = inside.copy()
            clipped[0] += counts[:first].sum()
            clipped[-1] += counts[last:].sum()
            levels = np.rint((centres[first:last] - low) / step).astype(int)
            used = clipped > 0
            spread = (np.bincount(levels, inside) / np.bincount(levels, used).clip(1))[levels][used]
            p, q = clipped[used] / counts.sum(), np.maximum(spread, 0.01) / counts.sum()
            return float(p @ np.log(p / q))

        def cost(lows: Array, highs: Array) -> Array:
            return np.array(list(map(of_range, lows, highs, steps(lows, highs, dtype))))

        return cost
