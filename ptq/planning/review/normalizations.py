"""Keeps normalizations in integers, and in int16 where their ranges need that.

The variance has one scale for all tokens, so what counts is how many steps the quietest one gets.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from ptq.analysis.bounds import activations_of, singular_input
from ptq.analysis.normalizations import Normalization, find_normalizations, is_square
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, spec_of
from ptq.ops.weights import multiplications
from ptq.planning.choose import Choice
from ptq.planning.ranges import Ranges
from ptq.planning.review.hazards import FEW_LEVELS, Hazard, only_rescales, widened
from ptq.targets import Target

_VARIANCE_LEVELS = 16
_TABLE_LEVELS = 128
"""The steps up to the first knot of an int16 table."""
_CHEAP_SHARE = 0.05
"""Of the multiplications of all layers."""
_SQUARE_LEVELS = 0.5
"""What the least mean square needs. The mean evens out most of the rounding."""


@dataclass
class NormalizationHazards:
    """Normalizations whose variances span more than int8, or even int16, holds."""

    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges

    def held(self) -> list[Normalization]:
        """The normalizations that integers can compute."""
        return [each for each in self._all() if self._fits(each, DType.INT16)]

    def __iter__(self) -> Iterator[Hazard]:
        for each in self._all():
            if not self._fits(each, DType.INT16):
                reason = "the variances in a normalization span more than int16 holds"
                # Where there is no way to float, int16 still does better than int8.
                yield from (Hazard(each.ops, reason, widens=widens) for widens in (True, False))
                continue
            stream = list(self._coarse_producers(each))
            if stream or not self._fits(each, DType.INT8):
                reason = "the variances in a normalization span more than int8 holds"
                yield Hazard(each.ops, reason, widens=True)
            reason = "it feeds a normalization, whose quiet tokens int8 would lose"
            yield Hazard(stream, reason, widens=True)

    def unevened(self, products: Iterable[Operator]) -> Hazard:
        """Layers whose rounding drowns the quiet tokens, though `products` scale each channel."""
        norms = {each.input: each for each in find_normalizations(list(self.choices))}
        layers = []
        for product in (op for op in products if op.kind == "MUL" and norms):
            rounded, factors = product.operands
            layer = self.choices.get(rounded.producer) if rounded.producer else None
            if not (layer and layer.is_layer and layer.got.activations is DType.INT8):
                continue
            reader = next(filter(None, map(norms.get, _stream_from(product.outputs[0]))), None)
            if reader and factors.is_constant:
                gain = sqrt(np.mean(np.square(factors.stored())))
                if self.ranges.levels(self._quiet(reader) / gain, rounded, DType.INT8) < FEW_LEVELS:
                    layers.append(layer.op)
        reason = "a few tokens of its output are so large that int8 would lose the others"
        return Hazard(layers, reason, spares_input=True)

    def patch_embeddings(self) -> Hazard:
        """Cheap convolutions that turn a model's input into the tokens of a normalized stream."""
        norms = {each.input for each in find_normalizations(list(self.choices))}
        total = sum(multiplications(op) for op, choice in self.choices.items() if choice.is_layer)
        layers = [
            op
            for op in self.choices
            if op.kind == "CONV_2D" and norms and multiplications(op) < _CHEAP_SHARE * total
            if _is_moved_input(op.operands[0]) and not norms.isdisjoint(_stream_from(op.outputs[0]))
        ]
        reason = "it makes the tokens, and its rounding would shift all flat patches alike"
        return Hazard(layers, reason)

    def _quiet(self, normalization: Normalization) -> float:
        """The root mean square of the quietest token."""
        return sqrt(max(self._mean_square(next(iter(normalization.roots.values())))[0], 0))

    def _all(self) -> Iterator[Normalization]:
        """The normalizations whose squares and roots are all static."""
        for each in find_normalizations(list(self.choices)):
            needed = (
                op for op in each.ops if is_square(op) or singular_input(op) or op in each.roots
            )
            if all(self.choices[op].is_static for op in needed):
                yield each

    def _fits(self, normalization: Normalization, dtype: DType) -> bool:
        """Whether the type resolves its variances. True if they are unmeasured or stated."""
        for root, mean in normalization.roots.items():
            seen = self.ranges.of(variance := root.operands[0])
            if seen is None or seen.high <= 0 or variance in self.ranges.stated:
                continue
            least = _VARIANCE_LEVELS if dtype is DType.INT8 else FEW_LEVELS
            if dtype is DType.INT16 and root.kind in self.target.int16_tables:
                least = _TABLE_LEVELS
            square = self._mean_square(mean)[1] * seen.low / seen.high
            if (
                self.ranges.levels(seen.low, variance, dtype) < least
                or self.ranges.levels(square, mean.operands[0], dtype) < _SQUARE_LEVELS
            ):
                return False
        return True

    def _mean_square(self, mean: Operator) -> tuple[float, float]:
        seen, count = self.ranges.of(mean.outputs[0]), mean.operands[0].size / mean.outputs[0].size
        low, high = seen.limits if seen else (inf, inf)
        return (low / count, high / count) if mean.kind == "SUM" else (low, high)

    def _coarse_producers(self, normalization: Normalization) -> Iterator[Operator]:
        """The residual stream and the layers that add to it, as far as int8 is too coarse."""
        quiet = self._quiet(normalization)
        seen = set(tensors := [normalization.input])
        for tensor in tensors:
            op = tensor.producer
            if op not in self.choices or op is None or not self.choices[op].is_static:
                continue
            levels = self.ranges.levels(quiet, tensor, DType.INT8)
            if levels >= FEW_LEVELS or tensor in self.ranges.stated:
                continue
            choice = self.choices[op]
            if any(self.target.check(op, each).runs for each in widened(choice)):
                yield op
            if op.kind in ("ADD", "SUB", "MUL") or spec_of(op).scale is Scale.SAME:
                tensors += (new := [t for t in activations_of(op) if t not in seen])
                seen.update(new)


def _stream_from(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor, and those that moves, factors and sums make of it, the nearest first."""
    seen = set(tensors := [tensor])
    for each in tensors:
        yield each
        for op in each.readers:
            if op.kind == "ADD" or only_rescales(op):
                tensors += (new := [t for t in op.outputs if t not in seen])
                seen.update(new)


def _is_moved_input(tensor: Tensor) -> bool:
    while (op := tensor.producer) and spec_of(op).scale is Scale.SAME and activations_of(op):
        tensor = activations_of(op)[0]
    return tensor.producer is None
