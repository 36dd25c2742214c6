"""Stretches of a graph where integers would run, but lose the values that matter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, data_inputs, data_outputs, spec_of
from ptq.ops.limits import Status
from ptq.ops.masks import HUGE, absorbs
from ptq.planning.choices import Choice
from ptq.planning.ranges import Ranges, form_for
from ptq.targets import Target

_JOIN_LEVELS = {DType.INT8: 32, DType.INT16: 512}
"""A part of a join that is left with fewer levels counts as flattened."""
_RUINED_LEVELS = 4
_FEW_LEVELS = 8
_SPREADERS = ("ADD", "SUB", "MUL")
_STREAM = (*_SPREADERS, "DIV", "MEAN", "SUM", "RESHAPE", "NEG")
_BEFORE_SINGULARITY = ("ADD", "MUL", "DIV", "MEAN", "SUM", "SQRT", "RESHAPE", "MAXIMUM")


@dataclass(frozen=True)
class Hazard:
    ops: Sequence[Operator]
    """These should stay float. Layers among them get int16 activations instead."""
    reason: str
    is_fatal: bool = False
    """No integer form holds the values, so not even the recipe can insist."""
    ignores_rules: bool = False
    """The rules on these operators were meant for their layers, and do not pin them."""
    is_indivisible: bool = False
    """If one operator has to stay in integers, nothing is won by moving the others."""
    remedy: str | None = None
    """Set where only the user can avoid it; nothing is changed then."""


@dataclass
class Hazards:
    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges
    masks: dict[Tensor, float]
    smoothed: Sequence[Operator]
    """Those that `prepare` steps want in float."""

    def __iter__(self) -> Iterator[Hazard]:
        """Lazily, so that each sees what became of the earlier ones."""
        reason = "it holds outliers that `prepare` took out of a layer"
        yield Hazard(self.smoothed, reason, ignores_rules=True)
        yield from self._normalizations()
        for find in (self._masks, self._joins, self._singularities, self._kernels):
            for op, choice in self.choices.items():
                if choice.got.activations:
                    yield from find(op, choice.got.activations)

    def _is_plain_static(self, op: Operator) -> bool:
        return op in self.choices and self.choices[op].is_static and not self.choices[op].is_layer

    def _masks(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        outputs = data_outputs(op)
        for tensor in [*outputs, *data_inputs(op).values()]:
            mask = self.masks.get(tensor)
            # QUANTIZE turns huge floats into the least integer, so only constants saturate upwards.
            if mask is None or (
                (mask < 0 or tensor.is_constant) and self._may_saturate(op, mask, outputs)
            ):
                continue
            is_huge, harm = abs(mask) >= HUGE, f"({mask:.1g}), which would flatten the rest"
            if self.choices[op].is_layer and not is_huge:
                remedy = "`prepare: [smooth]` or `mode: dynamic` may help"
                yield Hazard([op], f"{tensor} holds outliers {harm}", remedy=remedy)
            else:
                yield Hazard([op], f"it handles a mask {harm}", is_fatal=is_huge)
            return

    def _may_saturate(self, op: Operator, mask: float, outputs: list[Tensor]) -> bool:
        """Whether the mask only has to lose comparisons, here or in all readers."""

        def is_lost_in(reader: Operator) -> bool:
            return absorbs(reader, mask) and not any(t in self.masks for t in reader.outputs)

        has_real_values = any(tensor not in self.masks for tensor in data_inputs(op).values())
        if is_lost_in(op):
            return True
        readers = [reader for tensor in outputs for reader in tensor.readers]
        is_copy = spec_of(op).scale is Scale.SAME and has_real_values
        return is_copy and bool(readers) and all(map(is_lost_in, readers))

    def _joins(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        parts = [t for t in data_inputs(op).values() if not t.is_constant and t not in self.masks]
        spec, outputs = spec_of(op), data_outputs(op)
        if spec.scale is not Scale.SAME or spec.keeps or len({*parts}) < 2 or not outputs:
            return
        spans = {part: span for part in parts if (span := self._span(part))}
        if not spans or outputs[0] in self.ranges.stated:
            return
        small = min(spans, key=spans.__getitem__)
        levels = self._levels(spans[small], outputs[0], dtype)
        if levels >= _JOIN_LEVELS[dtype]:
            return
        # The join's result stays wide through whatever only moves or rescales it.
        region, layers, reaches_float = [op], [], False
        for member in region:
            for tensor in data_outputs(member):
                if self._levels(spans[small], tensor, dtype) >= _JOIN_LEVELS[dtype]:
                    reaches_float = True
                    continue
                reaches_float |= not tensor.readers
                for reader in tensor.readers:
                    if not (reader in self.choices and self.choices[reader].is_static):
                        reaches_float = True
                    elif self.choices[reader].is_layer:
                        layers.append(reader)
                    elif reader not in region and _only_rescales(reader):
                        region.append(reader)
        reason = (
            f"the join {outputs[0]} mixes very different ranges, and in {dtype} its part {small} "
            f"is left with {levels:.1f} levels"
        )
        is_ruined = levels < _RUINED_LEVELS
        if reaches_float or is_ruined:
            yield Hazard(region, reason, is_indivisible=True)
        if layers and is_ruined:
            yield Hazard(layers, reason)

    def _normalizations(self) -> Iterator[Hazard]:
        """A sum of squares spans twice the bits of its input, and hides outliers from training."""
        chains = [_chain_to_singularity(op) for op in self.choices]
        region = dict.fromkeys(
            op for chain in chains if chain and _is_square(chain[-1]) for op in chain
        )
        frontier = list(region)
        for member in frontier:
            for tensor in member.operands + member.outputs:
                neighbours = [tensor.producer, *tensor.readers] if tensor.is_float else []
                for op in [] if tensor.is_constant else neighbours:
                    if op and op.kind in _STREAM and op not in region:
                        region[op] = None
                        frontier.append(op)
        if static := list(filter(self._is_plain_static, region)):
            reason = "a normalization and the stream through it span more than integers hold"
            yield Hazard(static, reason)

    def _singularities(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        tensor = op.input(spec_of(op).singular)
        seen = tensor and self.ranges.of(tensor)
        if tensor and seen and seen.low > 0 and self._levels(seen.low, tensor, dtype) < _FEW_LEVELS:
            reason = f"{tensor} comes too close to 0, where {op.kind} grows without bound"
            yield Hazard(
                list(filter(self._is_plain_static, _chain_to_singularity(op) or [op])), reason
            )

    def _kernels(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        status, why = self.target.check(op, self.choices[op].got)
        if status is Status.RISKY:
            yield Hazard([op], why)
            return
        form = spec_of(op).fixed.get(dtype)
        if form is None:
            return
        output, seen = op.outputs[0], self.ranges.of(op.outputs[0])
        if seen and (0 < seen.peak < _FEW_LEVELS * form.step or seen.low < 1.1 * form.span[0]):
            yield Hazard(
                [op],
                f"{output} runs from {seen.low:.3g} to {seen.high:.3g}, which the fixed {dtype} "
                f"scale of {op.kind} cannot resolve",
            )

    def _span(self, tensor: Tensor) -> float:
        low, high = seen.limits if (seen := self.ranges.of(tensor)) else (0, 0)
        return max(high, 0) - min(low, 0)

    def _levels(self, span: float, tensor: Tensor, dtype: DType) -> float:
        """How many steps of the tensor's own form a span covers."""
        seen = self.ranges.of(tensor)
        if seen is None or tensor in self.masks:
            return float("inf")
        return span / form_for(seen.limits, dtype).step


def _chain_to_singularity(op: Operator) -> list[Operator]:
    """An operator with a singularity, and those before it that sum or shift, up to a square."""
    tensor, chain = op.input(spec_of(op).singular), [op]
    if tensor is None or tensor.is_constant:
        return []
    while (source := tensor.producer) and (
        source.kind in _BEFORE_SINGULARITY or _is_square(source)
    ):
        activations = [t for t in source.operands if t.is_float and not t.is_constant]
        if _is_square(source):
            return [*chain, source]
        if len(activations) != 1:
            break
        chain.append(source)
        [tensor] = activations
    return chain


def _only_rescales(op: Operator) -> bool:
    has_constant = any(tensor.is_constant for tensor in op.operands)
    return spec_of(op).scale is Scale.SAME or (op.kind in _SPREADERS and has_constant)


def _is_square(op: Operator) -> bool:
    is_product = op.kind == "MUL" and len({*op.operands}) == 1
    return is_product or op.kind in ("SQUARED_DIFFERENCE", "SQUARE", "POW")
