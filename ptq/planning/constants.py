"""The extremes of constants, found in one pass and then remembered."""

from __future__ import annotations

import math

import numpy as np

from ptq.calibration import Range
from ptq.errors import ModelError
from ptq.graph import Array, Operator, Tensor
from ptq.graph.buffers import results
from ptq.graph.forms import blocked
from ptq.ops import Role, spec_of, weights_of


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

    def refuse_broken(self, op: Operator) -> None:
        """Raises if the operator's weights or bias are not numbers. Tables may hold masks."""
        broken = []
        for weights in weights_of(op):
            peak = self.peak(weights.tensor, weights.axis) if weights.tensor.is_float else 0
            broken += (
                [weights.tensor] if math.isnan(peak) or (math.isinf(peak) and weights.input) else []
            )
        bias = op.input(spec_of(op).position(Role.BIAS))
        if bias and bias.is_constant and bias.is_float and np.isnan(bias.stored()).any():
            broken.append(bias)
        if broken:
            raise ModelError(
                f"the weights {broken[0]} of {op} hold NaN or infinity; "
                "the float model is broken, so train or export it again"
            )

    def range(self, tensor: Tensor) -> Range:
        key = tensor.buffer, tensor.shape
        if key not in self._ranges:
            self._ranges[key] = found = Range()
            for piece in tensor.pieces(lambda values, _: found.add(values)):
                piece.work()
        return self._ranges[key]
