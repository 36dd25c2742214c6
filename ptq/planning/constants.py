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
from ptq.graph import Array, Buffer, Operator, Tensor
from ptq.graph.buffers import results
from ptq.graph.forms import blocked
from ptq.ops import bias_of, weights_of

_Key = tuple[Buffer | None, tuple[int, ...], int]
"""Values, their shape, and the axis of their channels."""


class _Extremes(NamedTuple):
    low: Array
    high: Array
    peak: float


class Constants:
    def __init__(self) -> None:
        self._extremes: dict[_Key, _Extremes] = {}
        self._ranges: dict[Hashable, Range] = {}

    def extremes(self, tensor: Tensor, axis: int) -> tuple[Array, Array]:
        """The least and the greatest value for each index along `axis`."""
        return self._of(tensor, axis)[:2]

    def peak(self, tensor: Tensor, axis: int) -> float:
        """The greatest magnitude; NaN if any value is."""
        return self._of(tensor, axis).peak

    def refuse_broken(self, ops: list[Operator]) -> None:
        """Raises if weights or biases are not numbers. Tables may hold masks."""
        found = [each for op in ops for each in weights_of(op) if each.tensor.is_float]
        self._scan((weights.tensor, weights.axis) for weights in found)
        for weights in found:
            peak = self.peak(weights.tensor, weights.axis)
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

    def _of(self, tensor: Tensor, axis: int) -> _Extremes:
        if (key := (tensor.buffer, tensor.shape, axis)) not in self._extremes:
            self._scan([(tensor, axis)])
        return self._extremes[key]

    def _scan(self, wanted: Iterable[tuple[Tensor, int]]) -> None:
        """In one stream of pieces, so that no core waits at the end of a tensor."""
        tensors = {(tensor.buffer, tensor.shape, axis): tensor for tensor, axis in wanted}
        pieces = (
            piece
            for key, tensor in tensors.items()
            if key not in self._extremes
            for piece in tensor.pieces(partial(_of_rows, key))
        )
        for key, parts in groupby(results(pieces), itemgetter(0)):
            _, lows, highs = zip(*parts, strict=True)
            if len(lows) == 1:
                low, high = lows[0], highs[0]
            elif key[-1] == 0:
                low, high = np.concatenate(lows), np.concatenate(highs)
            else:
                low, high = np.min(lows, 0), np.max(highs, 0)
            peak = max(-low.item(low.argmin()), high.item(high.argmax()))
            self._extremes[key] = _Extremes(low, high, peak)


def _of_rows(key: _Key, values: Array, rows: slice) -> tuple[_Key, Array, Array]:
    channels = blocked(values, key[-1])
    return key, channels.min((0, 2)), channels.max((0, 2))


def _has_nan(values: Array) -> bool:
    return bool(np.count_nonzero(np.isnan(values)))


def _broken(tensor: Tensor, op: Operator) -> ModelError:
    return ModelError(
        f"the weights {tensor} of {op} hold NaN or infinity; "
        "the float model is broken, so train or export it again"
    )
