"""A range that covers a share of the values at each end."""

import numpy as np

from ptq.plugin import Histogram, Layer

from ._clipping import Clipping, Limits


class Percentile(Clipping):
    def clipped(self, histogram: Histogram, low: float, high: float, layer: Layer) -> Limits:
        counts = histogram.counts.copy()
        counts[len(counts) // 2] += histogram.zeros
        below = np.concatenate([[0], np.cumsum(counts)])
        spared = below[-1] * (1 - layer.settings.activations.percentile / 100)
        first = np.searchsorted(below, spared, "right") - 1
        last = np.searchsorted(below, below[-1] - spared, "left")
        limits = max(low, float(histogram.edges[first])), min(high, float(histogram.edges[last]))
        # Where nearly everything is 0, the rest is all that there is to keep.
        return limits if last - first > 2 else (low, high)
