"""Values that have to arrive unrounded, and the operators that must compute in float for that.

Leaving a reader in float wins nothing while its producer, or a move on the way, rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import activations_of, clamp_of, cut, root_input, singular_input
from ptq.analysis.front_ends import PERIODIC
from ptq.analysis.guards import COMPARISONS, SELECTS
from ptq.analysis.ids import GIVE_WHOLE_NUMBERS, index_arithmetic
from ptq.analysis.normalizations import is_square, normalized_stream
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, spec_of
from ptq.planning.choose import Choice
from ptq.planning.ranges import Ranges, union
from ptq.planning.review.hazards import FEW_LEVELS, Hazard
from ptq.planning.review.magnifiers import RADIAN_LEVELS
from ptq.planning.review.normalizations import NormalizationHazards
from ptq.targets import Target

_EQUALITIES = ("EQUAL", "NOT_EQUAL", "WHERE", "UNIQUE")
_ORDERINGS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
_TABLE_LEVELS = 512
"""An int16 table has a knot every 128 steps, and the least input should lie beyond a few."""
_CLAMPED_LEVELS = 16
_OFFSET_LEVELS = 32


@dataclass
class Exactness:
    """The hazards of NaN, normalizations, indices, comparisons, singularities and offsets."""

    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges
    aliases: Aliases
    outputs: Collection[Tensor]
    wants_integers: bool
    compared: dict[Tensor, Operator] = field(default_factory=dict)
    """Tensors whose exact values decide something, each with the operator that decides."""

    def __iter__(self) -> Iterator[Hazard]:
        yield from self._missing_values()
        held: set[Operator] = set()
        if self.wants_integers:
            normalizations = NormalizationHazards(self.choices, self.target, self.ranges)
            held.update(op for each in normalizations.held() for op in each.roots)
            yield from normalizations
        # A sum of squares spans twice the bits of its input, and hides outliers from training.
        stream = normalized_stream(op for op in self.choices if op not in held)
        yield Hazard(
            stream, "a normalization and the stream through it span more than integers hold"
        )
        reason = "it computes with whole numbers, which rounding would change"
        yield Hazard(index_arithmetic(self.choices), reason)
        # Without float, a root has int16 at best, and the check decides whether it needs that.
        spared = self.choices.keys() if self.wants_integers else set(stream)
        for op, choice in self.choices.items():
            yield from self._comparisons(op)
            if dtype := choice.got.activations or choice.asked.activations:
                tensor = singular_input(op) or (None if op in spared else root_input(op))
                if tensor and op not in held:
                    yield from self._singularities(op, tensor, dtype)
                yield from self._clamped_averages(op, dtype)
                yield from self._phases(op, dtype)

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
        producers = self.aliases.producers(
            read, lambda op: activations_of(op) if op in moves else ()
        )
        return Hazard(
            [op for op in producers if op in moves], "it only moves values from float to float"
        )

    def offsets(self) -> Iterator[Hazard]:
        """Integers reach to 0, so few of them fall on an output that varies far from it."""

        def is_flattened(tensor: Tensor) -> bool:
            choice = self.choices.get(tensor.producer) if tensor.producer else None
            dtype, seen = choice and choice.got.activations, self.ranges.of(tensor)
            if not (dtype and seen and seen.low < seen.high):
                return False
            return self.ranges.levels(seen.high - seen.low, tensor, dtype) < _OFFSET_LEVELS

        def flattened_inputs(op: Operator) -> Iterable[Tensor]:
            return filter(is_flattened, activations_of(op))

        for entry in self.aliases.model.entries:
            for output in (t for t in entry.subgraph.outputs if t.is_float and is_flattened(t)):
                ops = self._back_to_layers([output], flattened_inputs)
                reason = f"the output {output} varies little beside its offset"
                yield Hazard(ops, reason, spares_input=True)

    def _is_layer(self, op: Operator) -> bool:
        return op in self.choices and bool(self.choices[op].weights)

    def _back_to_layers(
        self, tensors: Iterable[Tensor], inputs: Callable[[Operator], Iterable[Tensor]]
    ) -> list[Operator]:
        """The producers of the tensors and of their `inputs`, up to and with the nearest layers."""
        return self.aliases.producers(tensors, lambda op: () if self._is_layer(op) else inputs(op))

    def _comparisons(self, op: Operator) -> Iterator[Hazard]:
        """Comparisons need exact inputs, and so do roundings and casts to integers."""
        is_cast = op.kind == "CAST" and not op.outputs[0].dtype.startswith(("float", "complex"))
        is_ordering = op.kind in _ORDERINGS and not self.choices[op].is_static
        if not (is_cast or is_ordering or op.kind in GIVE_WHOLE_NUMBERS + _EQUALITIES):
            return
        producers = self._back_to_layers(activations_of(op), activations_of)
        # Sentinels come with the inputs, and what a layer gives is inexact anyway. Pixels, as in
        # a generator's 8-bit output, are no indices.
        is_lenient = is_ordering or (is_cast and op.outputs[0].dtype in (DType.UINT8, DType.INT8))
        if not (is_lenient and any(map(self._is_layer, producers))):
            for reader in (op, *(each for each in producers if not self._is_layer(each))):
                self.compared |= dict.fromkeys(activations_of(reader), op)
            yield Hazard(
                producers, f"its values reach #{op.number} {op.kind}, which needs them exact"
            )

    def _missing_values(self) -> Iterator[Hazard]:
        """No integer stands for NaN. A layer may lose it, unless a comparison looks for it."""

        def with_nan(tensors: Iterable[Tensor]) -> list[Tensor]:
            floats = (t for t in tensors if t.is_float and not t.is_constant)
            return [t for t in floats if (seen := self.ranges.of(t)) and seen.has_nan]

        reason = "it meets NaN, which the model discards later"
        ops = [op for op in self.choices if with_nan(op.operands + op.outputs)]
        self.compared |= {tensor: op for op in ops for tensor in with_nan(op.operands)}
        yield Hazard([op for op in ops if not self.choices[op].is_layer], reason, is_fatal=True)
        tested = (t for op in ops if op.kind in COMPARISONS for t in with_nan(op.operands))
        before = self.aliases.producers(tested, lambda op: with_nan(op.operands))
        yield Hazard(before, reason, modes=("static", "dynamic"))

    def _phases(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        """The error of a sine is that of its angle, however large the angle is."""
        for angle in activations_of(op) if op.kind in PERIODIC else ():
            if self.ranges.levels(1, angle, dtype) < RADIAN_LEVELS[dtype]:
                reason = f"it computes the phase of #{op.number} {op.kind}, which spans many turns"
                yield Hazard(self._back_to_layers([angle], activations_of), reason)

    def _singularities(self, op: Operator, tensor: Tensor, dtype: DType) -> Iterator[Hazard]:
        """`tensor` is the input near whose 0 the operator, or its slope, grows without bound."""

        def levels(tensor: Tensor, dtype: DType = dtype) -> float:
            """The steps between 0 and the tensor's value that is nearest to it."""
            seen = self.ranges.of(tensor)
            if seen is None:
                return _TABLE_LEVELS
            return self.ranges.levels(max(seen.low, -seen.high, 0), tensor, dtype)

        def terms(producer: Operator) -> Iterator[Tensor]:
            """The inputs that come close to 0 too."""
            # The square root of a square is no steeper than its input.
            drops_sign = producer.kind == "ABS" or (
                op.kind in ("LOG", "POW") and is_square(producer)
            )
            is_signed = drops_sign and not self.wants_integers
            for tensor in activations_of(producer):
                seen = self.ranges.of(tensor)
                if seen and (seen.low >= 0 or is_signed) and levels(tensor) < FEW_LEVELS:
                    yield tensor

        what = op.kind if singular_input(op) else f"the slope of {op.kind}"
        reason = f"{tensor} comes too close to 0, where {what} grows without bound"
        least_in_int16 = _TABLE_LEVELS if op.kind in self.target.int16_tables else FEW_LEVELS
        if levels(tensor) < FEW_LEVELS:
            producers = self._back_to_layers([tensor], terms)
            if self.wants_integers and levels(tensor, DType.INT16) >= least_in_int16:
                yield Hazard([op, *producers, *_products_of(op)], reason, widens=True)
            else:
                yield Hazard([op, *producers], reason)
        elif dtype is DType.INT16 and levels(tensor) < least_in_int16:
            yield Hazard([op], reason)
        elif not self.wants_integers and any(r.kind in SELECTS for r in op.outputs[0].readers):
            yield Hazard(
                [op], "the model guards it against values on which its integer kernel fails"
            )

    def _clamped_averages(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        """An average needs the whole range of its input, of which a clamp may leave little."""
        if op.kind not in ("AVERAGE_POOL_2D", "RESIZE_BILINEAR") or not op.outputs:
            return
        [output], inputs = op.outputs, activations_of(op)
        if not inputs or (seen := self.ranges.of(output)) is None:
            return
        is_inner = output.readers and output not in self.outputs
        clamped = (
            cut(seen.limits, union(*map(clamp_of, output.readers))) if is_inner else seen.limits
        )
        if clamped == seen.limits and op.fused == "NONE":
            return
        span = max(clamped[1], 0) - min(clamped[0], 0)
        if span and (levels := self.ranges.levels(span, inputs[0], dtype)) < _CLAMPED_LEVELS:
            reason = f"a clamp leaves {levels:.1f} levels of {inputs[0]} in {dtype}"
            yield Hazard([op, *self.aliases.producers(inputs, lambda _: ())], reason)


def _products_of(op: Operator) -> list[Operator]:
    """The MULs that read the operator's result or its square, whose range is as wide."""
    products = [reader for reader in op.outputs[0].readers if reader.kind == "MUL"]
    return products + [
        each for square in filter(is_square, products) for each in _products_of(square)
    ]
