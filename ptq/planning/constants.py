"""The extremes of constants, found in one pass and then remembered."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ptq.calibration import Range
from ptq.errors import ModelError
from ptq.graph import Array, Operator, Tensor
from ptq.graph.buffers import results
from ptq.graph.forms import blocked
from ptq.ops import Weights, bias_of, weights_of


class Extremes(NamedTuple):
    low: Array
    """One for each channel."""
    high: Array
    peak: float
    """The greatest magnitude; NaN if any value is."""


class Constants:
    def __init__(self) -> None:
        self._extremes: dict[Hashable, Extremes] = {}
        self._ranges: dict[Hashable, Range] = {}

    def extremes(self, weights: Weights) -> Extremes:
        if (key := _key(weights)) not in self._extremes:
            self._scan([weights])
        return self._extremes[key]

    def refuse_broken(self, ops: list[Operator]) -> None:
        """Raises if weights or biases are not numbers. Tables may hold masks."""
        found = [each for op in ops for each in weights_of(op) if each.tensor.is_float]
        self._scan(found)
        for weights in found:
            peak = self.extremes(weights).peak
            if math.isnan(peak) or (math.isinf(peak) and weights.input):
                raise _broken(weights.tensor, weights.op)
        for op in ops:
            bias = bias_of(op)
            if bias and bias.is_constant and bias.is_float and _has_nan(bias.stored()):
                raise _broken(bias, op)

    def range(self, tensor: Tensor) -> Range:
        key = tensor.buffer, tensor.shape
        if key not in self._ranges:
            self._ranges[key] = found = Range()
            for piece in tensor.pieces(lambda values, _: found.add(values)):
                piece.work()
        return self._ranges[key]

    def _scan(self, wanted: Iterable[Weights]) -> None:
        """In one stream of pieces, so that no core waits at the end of a tensor."""
        new = {key: each for each in wanted if (key := _key(each)) not in self._extremes}
        pieces = (
            piece
            for key, weights in new.items()
            for piece in weights.tensor.pieces(partial(_of_rows, key, weights.axis))
        )
        for key, parts in groupby(results(pieces), itemgetter(0)):
            _, lows, highs = zip(*parts, strict=True)
            if len(lows) == 1:
                low, high = lows[0], highs[0]
            elif new[key].axis == 0:
                low, high = np.concatenate(lows), np.concatenate(highs)
            else:
                low, high = np.min(lows, 0), np.max(highs, 0)
            peak = max(-low.item(low.argmin()), high.item(high.argmax()))
            self._extremes[key] = Extremes(low, high, peak)


def _key(weights: Weights) -> Hashable:
    return weights.tensor.buffer, weights.tensor.shape, weights.axis


def _of_rows(key: Hashable, axis: int, values: Array, rows: slice) -> tuple[Hashable, Array, Array]:
    channels = blocked(values, axis)
    return key, np.minimum.reduce(channels, (0, 2)), np.maximum.reduce(channels, (0, 2))


def _has_nan(values: Array) -> bool:
    return bool(np.count_nonzero(np.isnan(values)))


def _broken(tensor: Tensor, op: Operator) -> ModelError:
    return ModelError(
        f"the weights {tensor} of {op} hold NaN or infinity; "
        "the float model is broken, so train or export it again"
    )
