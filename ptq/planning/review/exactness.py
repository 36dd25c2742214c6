"""Values that have to arrive unrounded, and the operators that must compute in float for that.

Leaving a reader in float wins nothing while its producer, or a move on the way, rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import activations_of, clamp_of, cut, is_square, singular_input
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, spec_of
from ptq.planning.choose import Choice
from ptq.planning.ranges import Ranges, union
from ptq.planning.review.hazards import FEW_LEVELS, Hazard
from ptq.planning.review.normalizations import Normalizations
from ptq.targets import Target

_ROUNDERS = ("FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD")
_EQUALITIES = ("EQUAL", "NOT_EQUAL", "WHERE", "UNIQUE")
_ORDERINGS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
_STREAM = (*_ARITHMETIC, "MEAN", "SUM", "RESHAPE", "NEG")
_BEFORE_SINGULARITY = ("ADD", "MUL", "DIV", "MEAN", "SUM", "SQRT", "RESHAPE", "MAXIMUM")
_TABLE_LEVELS = 512
"""An int16 table has a knot every 128 steps, and the least input should lie beyond a few."""
_CLAMPED_LEVELS = 16


@dataclass
class Exactness:
    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges
    aliases: Aliases
    outputs: Collection[Tensor]
    wants_integers: bool = False
    compared: dict[Tensor, Operator] = field(default_factory=dict)
    """Tensors whose exact values decide something, and where."""

    def __iter__(self) -> Iterator[Hazard]:
        held: set[Operator] = set()
        if self.wants_integers:
            normalizations = Normalizations(self.choices, self.target, self.ranges)
            held.update(op for each in normalizations.held() for op in each.roots)
            yield from normalizations
        yield self._normalizations(held)
        yield self._whole_numbers()
        for op, choice in self.choices.items():
            yield from self._comparisons(op)
            if dtype := choice.got.activations or choice.asked.activations:
                yield from () if op in held else self._singularities(op, dtype)
                yield from self._clamped_averages(op, dtype)

    def idle_moves(self, integer_inputs: Collection[Tensor]) -> Hazard:
        """Moves that would be the only ones to round what passes from float to float."""
        rounded, moves = set(integer_inputs), set()
        for op, choice in self.choices.items():
            if choice.is_static:
                spec = spec_of(op)
                is_move = spec.scale is Scale.SAME and not (spec.mixes or choice.got.weights)
                if is_move and activations_of(op) and rounded.isdisjoint(op.operands):
                    moves.add(op)
                else:
                    rounded.update(op.outputs)
        read = [
            t for op, each in self.choices.items() if not each.is_static for t in activations_of(op)
        ]
        makers = self._makers(read, lambda op: op in moves, activations_of)
        return Hazard(
            [op for op in makers if op in moves], "it only moves values from float to float"
        )

    def _is_layer(self, op: Operator) -> bool:
        return op in self.choices and bool(self.choices[op].weights)

    def _makers(
        self,
        tensors: Iterable[Tensor],
        goes_on: Callable[[Operator], bool],
        inputs: Callable[[Operator], Iterable[Tensor]],
    ) -> list[Operator]:
        """What makes and moves the tensors, and the `inputs` of those at which it `goes_on`."""
        found: dict[Operator, None] = {}
        waiting, seen = list(tensors), set[Tensor]()
        while waiting:
            sources = [
                t for t in self.aliases.sources(waiting) if t not in seen and not t.is_constant
            ]
            seen.update(sources)
            makers = [t.producer for t in sources if t.producer and t.producer not in found]
            found |= dict.fromkeys(makers)
            waiting = [t for op in makers if goes_on(op) for t in inputs(op) if t not in seen]
        return list(found)

    def _comparisons(self, op: Operator) -> Iterator[Hazard]:
        """Also conversions to integers, which compare with each whole number."""
        is_cast = op.kind == "CAST" and not op.outputs[0].dtype.startswith(("float", "complex"))
        is_ordering = op.kind in _ORDERINGS and not self.choices[op].is_static
        if not (is_cast or is_ordering or op.kind in _ROUNDERS + _EQUALITIES):
            return
        makers = self._makers(activations_of(op), lambda op: not self._is_layer(op), activations_of)
        # Sentinels come with the inputs, and what a layer gives is inexact anyway. Pixels, as in
        # a generator's 8-bit output, are no indices.
        is_lenient = is_ordering or (is_cast and op.outputs[0].dtype in (DType.UINT8, DType.INT8))
        if not (is_lenient and any(map(self._is_layer, makers))):
            for reader in (op, *(each for each in makers if not self._is_layer(each))):
                self.compared |= dict.fromkeys(activations_of(reader), op)
            yield Hazard(makers, f"its values reach #{op.number} {op.kind}, which needs them exact")

    def _whole_numbers(self) -> Hazard:
        """Arithmetic on indices that are held in floats."""
        whole: set[Tensor] = set()
        found = []
        for op in self.choices:
            inputs, types = activations_of(op), {tensor.dtype for tensor in op.operands}
            if op.kind in _ROUNDERS or (op.kind == "CAST" and types <= {DType.INT32, DType.INT64}):
                whole.update(op.outputs)
            elif (
                inputs
                and whole.issuperset(inputs)
                and (op.kind in _ARITHMETIC or spec_of(op).scale is Scale.SAME)
            ):
                whole.update(op.outputs)
                found.append(op)
        return Hazard(found, "it computes with whole numbers, which rounding would change")

    def _singularities(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        def levels(tensor: Tensor, dtype: DType = dtype) -> float:
            """Between 0 and the value nearest to it."""
            seen = self.ranges.of(tensor)
            return (
                self.ranges.levels(max(seen.low, -seen.high, 0), tensor, dtype)
                if seen
                else _TABLE_LEVELS
            )

        def terms(maker: Operator) -> Iterator[Tensor]:
            """Those inputs of which the small values are made."""
            for tensor in activations_of(maker):
                seen = self.ranges.of(tensor)
                if seen and seen.low >= 0 and levels(tensor) < FEW_LEVELS:
                    yield tensor

        if (tensor := singular_input(op)) is None:
            return
        reason = f"{tensor} comes too close to 0, where {op.kind} grows without bound"
        least_in_int16 = _TABLE_LEVELS if op.kind in self.target.int16_tables else FEW_LEVELS
        if levels(tensor) < FEW_LEVELS:
            makers = self._makers([tensor], lambda op: not self._is_layer(op), terms)
            if self.wants_integers and levels(tensor, DType.INT16) >= least_in_int16:
                yield Hazard([op, *makers, *_products_of(op)], reason, widens=True)
            else:
                yield Hazard([op, *makers], reason)
        elif dtype is DType.INT16 and levels(tensor) < least_in_int16:
            yield Hazard([op], reason)

    def _clamped_averages(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        """An average needs the whole range of its input, of which a clamp may leave little."""
        if op.kind not in ("AVERAGE_POOL_2D", "RESIZE_BILINEAR") or not op.outputs:
            return
        [output], inputs = op.outputs, activations_of(op)
        if not inputs or (seen := self.ranges.of(output)) is None:
            return
        is_inner = output.readers and output not in self.outputs
        kept = cut(seen.limits, union(*map(clamp_of, output.readers))) if is_inner else seen.limits
        if kept == seen.limits and op.option("fused_activation_function", "NONE") == "NONE":
            return
        span = max(kept[1], 0) - min(kept[0], 0)
        if span and (levels := self.ranges.levels(span, inputs[0], dtype)) < _CLAMPED_LEVELS:
            reason = f"a clamp leaves {levels:.1f} levels of {inputs[0]} in {dtype}"
            yield Hazard([op, *self._makers(inputs, lambda _: False, activations_of)], reason)

    def _normalizations(self, held: Collection[Operator]) -> Hazard:
        """A sum of squares spans twice the bits of its input, and hides outliers from training."""
        chains = [_chain_to_singularity(op) for op in self.choices if op not in held]
        region = dict.fromkeys(
            op for chain in chains if chain and is_square(chain[-1]) for op in chain
        )
        frontier = list(region)
        for member in frontier:
            for tensor in member.operands + member.outputs:
                neighbours = [tensor.producer, *tensor.readers] if tensor.is_float else []
                for op in [] if tensor.is_constant else neighbours:
                    if op and op.kind in _STREAM and op not in region:
                        region[op] = None
                        frontier.append(op)
        reason = "a normalization and the stream through it span more than integers hold"
        return Hazard(list(region), reason)


def _products_of(op: Operator) -> list[Operator]:
    """Its result spans as much as its input, until it has scaled something else."""
    products = [reader for reader in op.outputs[0].readers if reader.kind == "MUL"]
    return products + [
        each for square in filter(is_square, products) for each in _products_of(square)
    ]


def _chain_to_singularity(op: Operator) -> list[Operator]:
    """An operator with a singularity, and those before it that sum or shift, up to a square."""
    tensor, chain = singular_input(op), [op]
    if tensor is None:
        return []
    while (source := tensor.producer) and (source.kind in _BEFORE_SINGULARITY or is_square(source)):
        activations = activations_of(source)
        if is_square(source):
            return [*chain, source]
        if len(activations) != 1:
            break
        chain.append(source)
        [tensor] = activations
    return chain
