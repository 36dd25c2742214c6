"""The extremes of constants, found in one pass and then remembered."""

from __future__ import annotations

import numpy as np

from ptq.calibration import Range
from ptq.graph import Array, Tensor
from ptq.graph.buffers import results
from ptq.graph.forms import blocked


class Constants:
    def __init__(self) -> None:
        self._extremes: dict[object, tuple[Array, Array]] = {}
        self._ranges: dict[object, Range] = {}

    def extremes(self, tensor: Tensor, axis: int) -> tuple[Array, Array]:
        """The least and the greatest value for each index along `axis`."""
        key = tensor.buffer, tensor.shape, axis
        if key not in self._extremes:

            def of_rows(values: Array, rows: slice) -> tuple[Array, Array]:
                channels = blocked(values, axis)
                return channels.min((0, 2)), channels.max((0, 2))

            lows, highs = zip(*results(tensor.pieces(of_rows)), strict=True)
            self._extremes[key] = (
                (np.concatenate(lows), np.concatenate(highs))
                if axis == 0
                else (np.min(lows, 0), np.max(highs, 0))
            )
        return self._extremes[key]

    def peak(self, tensor: Tensor, axis: int) -> float:
        """The greatest magnitude; NaN if any value is."""
        low, high = self.extremes(tensor, axis)
        return float(np.maximum(-low, high).max())

    def range(self, tensor: Tensor) -> Range:
        key = tensor.buffer, tensor.shape
        if key not in self._ranges:
            self._ranges[key] = found = Range()
            for piece in tensor.pieces(lambda values, _: found.add(values)):
                piece.work()
        return self._ranges[key]
