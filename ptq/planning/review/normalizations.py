"""Keeps normalizations in integers, and in int16 where their ranges need that.

The variance has one scale for all tokens, so what counts is how many steps the quietest one gets.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, sqrt

from ptq.analysis.bounds import activations_of, is_square, singular_input
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, spec_of
from ptq.planning.choose import Choice
from ptq.planning.ranges import Ranges
from ptq.planning.review.hazards import FEW_LEVELS, Hazard, widened
from ptq.targets import Target

_REDUCTIONS = ("MEAN", "SUM")
_ROOTS = ("RSQRT", "SQRT")
_ARITHMETIC = ("ADD", "SUB", "MUL")
_PARTS = (*_REDUCTIONS, *_ROOTS, *_ARITHMETIC, "DIV", "NEG", "MAXIMUM", "RELU", "RESHAPE")
_VARIANCE_LEVELS = 16
_TABLE_LEVELS = 128
"""Up to the first knot of an int16 table."""
_SQUARE_LEVELS = 0.5
"""Of the mean square. The mean evens out most of the rounding."""


@dataclass
class Normalization:
    input: Tensor
    ops: list[Operator]
    """All that follows from the input alone, by arithmetic."""
    roots: dict[Operator, Operator]
    """For each root, the MEAN or SUM of the squares before it."""


@dataclass
class Normalizations:
    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges

    def held(self) -> list[Normalization]:
        """Those that integers can compute."""
        return [each for each in self._all() if self._fits(each, DType.INT16)]

    def __iter__(self) -> Iterator[Hazard]:
        for each in self._all():
            if not self._fits(each, DType.INT16):
                reason = "the variances in a normalization span more than int16 holds"
                # Where there is no way to float, int16 still does better than int8.
                yield from (Hazard(each.ops, reason, widens=widens) for widens in (True, False))
                continue
            stream = list(self._coarse_makers(each))
            if stream or not self._fits(each, DType.INT8):
                reason = "the variances in a normalization span more than int8 holds"
                yield Hazard(each.ops, reason, widens=True)
            reason = "it feeds a normalization, whose quiet tokens int8 would lose"
            yield Hazard(stream, reason, widens=True)

    def _all(self) -> Iterator[Normalization]:
        squares = (op for op in self.choices if _sums_squares(op))
        places = {op: place for place, op in enumerate(self.choices)}
        for tensor in dict.fromkeys(_origin(op.operands[0]) for op in squares):
            ops = sorted((op for op in _derived(tensor) if op in places), key=places.__getitem__)
            roots, last = {}, None
            for op in ops:
                last = op if _sums_squares(op) else last
                if last and op.kind in _ROOTS:
                    roots[op] = last
            needed = [op for op in ops if is_square(op) or singular_input(op) or op in roots]
            if roots and all(self.choices[op].is_static for op in needed):
                yield Normalization(tensor, ops, roots)

    def _fits(self, normalization: Normalization, dtype: DType) -> bool:
        """Before calibration everything does, and so does a range that the recipe states."""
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

    def _coarse_makers(self, normalization: Normalization) -> Iterator[Operator]:
        """The residual stream and the layers that add to it, as far as int8 is too coarse."""
        quiet = sqrt(max(self._mean_square(next(iter(normalization.roots.values())))[0], 0))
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
            if op.kind in _ARITHMETIC or spec_of(op).scale is Scale.SAME:
                tensors += (new := [t for t in activations_of(op) if t not in seen])
                seen.update(new)


def _sums_squares(op: Operator) -> bool:
    source = op.operands[0].producer if op.kind in _REDUCTIONS else None
    return source is not None and is_square(source) and bool(activations_of(source))


def _origin(squares: Tensor) -> Tensor:
    """The values before they were centred, scaled for each token and squared."""
    tensor = squares
    while (op := tensor.producer) and (inputs := activations_of(op)):
        *rest, largest = sorted(inputs, key=lambda each: each.size)
        is_by_token = op.kind in _ARITHMETIC and rest and rest[0].size < largest.size
        if not (tensor is squares or is_by_token or op.kind == "RESHAPE"):
            break
        tensor = largest
    return tensor


def _derived(tensor: Tensor) -> list[Operator]:
    found, known = [], set(tensors := [tensor])
    for each in tensors:
        for op in each.readers:
            is_new = (op.kind in _PARTS or is_square(op)) and op.outputs[0] not in known
            if is_new and known.issuperset(activations_of(op)):
                found.append(op)
                known.update(op.outputs)
                tensors += op.outputs
    return found
