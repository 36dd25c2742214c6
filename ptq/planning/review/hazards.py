"""Hazards: operators whose results integers would ruin, as the graph and the ranges show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import activations_of
from ptq.analysis.masks import HUGE, may_saturate
from ptq.analysis.state import accumulators, loop_condition
from ptq.calibration import Range
from ptq.graph import DType, Form, Operator, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import Mode, Precision, Scale, data_inputs, data_outputs, spec_of
from ptq.planning.choose import Choice
from ptq.planning.job import candidates
from ptq.planning.ranges import Ranges
from ptq.targets import Status, Target

FEW_LEVELS = 8
_JOIN_LEVELS = {DType.INT8: 32, DType.INT16: 512}
"""A part of a join that is left with fewer levels counts as flattened."""
_RUINED_LEVELS = 4
_ATTENTION_LEVELS = 32
"""The errors of many small attention weights add up, so they take int16 sooner."""
_LONG_ATTENTION = 100
"""A row's length times the greatest weight. From here on, the mean weight gets 2 or 3 steps."""


@dataclass(frozen=True)
class Hazard:
    """Operators that should compute in float, and why."""

    ops: Sequence[Operator]
    reason: str
    is_fatal: bool = False
    """No integer form holds the values, so not even the recipe can insist."""
    ignores_rules: bool = False
    """The rules on these operators were meant for their layers, and do not pin them."""
    is_indivisible: bool = False
    """If one operator has to stay in integers, nothing is won by moving the others."""
    widens: bool = False
    """int16 is enough, and preferred to float."""
    spares_input: bool = False
    """Only the output is at risk, so the dynamic mode is enough."""
    modes: Sequence[Mode] = ("static",)
    """The modes in which the operators are at risk."""


def widened(choice: Choice) -> Iterator[Precision]:
    """What an operator could have with int16 activations, nearest first."""
    wanted = choice.got._replace(activations=DType.INT16)
    return (each for each in candidates(wanted, choice.weights) if each.activations is DType.INT16)


@dataclass
class Hazards:
    """Those of single operators: masks, joins of unlike ranges, and limits of kernels."""

    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges
    masks: dict[Tensor, float]
    wants_integers: bool
    is_strict: bool

    def __iter__(self) -> Iterator[Hazard]:
        """Lazy, so that each hazard is looked for after the earlier ones were avoided."""
        for find in (self._masks, self._joins, self._kernels, self._attention):
            for op, choice in self.choices.items():
                if choice.got.activations:
                    yield from find(op, choice.got.activations)

    def _masks(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        for tensor in [*data_outputs(op), *data_inputs(op).values()]:
            mask = self.masks.get(tensor)
            # QUANTIZE turns huge floats into the least integer, so only constants saturate upwards.
            if mask is None or (
                (mask < 0 or tensor.is_constant) and may_saturate(op, mask, self.masks)
            ):
                continue
            # In a layer, smaller values may be outliers, whose effect only measuring can tell.
            if (is_huge := abs(mask) >= HUGE) or not self.choices[op].is_layer:
                reason = f"it handles a mask ({mask:.1g}), which would flatten the rest"
                yield Hazard([op], reason, is_fatal=is_huge)
            return

    def _joins(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        parts = [t for t in data_inputs(op).values() if not t.is_constant and t not in self.masks]
        spec, outputs = spec_of(op), data_outputs(op)
        if spec.scale is not Scale.SAME or spec.keeps or len({*parts}) < 2 or not outputs:
            return
        spans = {part: span for part in parts if (span := self.ranges.span(part))}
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
                    elif reader not in region and only_rescales(reader):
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

    def _kernels(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        status, why = self.target.check(op, self.choices[op].got)
        forms = spec_of(op).fixed
        if status is Status.RISKY:
            yield Hazard([op], why)
        elif dtype in forms and (seen := self.ranges.of(output := op.outputs[0])):
            uses = _uses(output) if self.wants_integers else set()
            widens = (
                bool(uses)
                and dtype is DType.INT8
                and self._has_int16(op)
                and _resolves(forms[DType.INT16], seen, FEW_LEVELS)
            )
            levels = _ATTENTION_LEVELS if widens and "BATCH_MATMUL" in uses else FEW_LEVELS
            if not _resolves(forms[dtype], seen, levels):
                reason = (
                    f"{output} runs from {seen.low:.3g} to {seen.high:.3g}, which the fixed "
                    f"{dtype} scale of {op.kind} cannot resolve"
                )
                yield Hazard([op], reason, widens=widens)

    def _attention(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        """A SOFTMAX over n values gives weights of about 1 / n, which a product sums up."""
        if op.kind != "BATCH_MATMUL" or dtype is not DType.INT8 or self.is_strict:
            return
        for tensor in data_inputs(op).values():
            if not (path := _back_to_softmax(tensor)):
                continue
            length, seen = path[-1].outputs[0].shape[-1], self.ranges.of(tensor)
            if length * (seen.peak if seen else 1) < _LONG_ATTENTION:
                continue
            reason = f"attention over {length} values has weights that int8 would round to 0"
            widens = self.wants_integers and self._has_int16(op)
            yield Hazard([op, *path], reason, is_indivisible=True, widens=widens)

    def _has_int16(self, op: Operator) -> bool:
        return self.target.check(op, next(widened(self.choices[op]))).runs

    def _levels(self, span: float, tensor: Tensor, dtype: DType) -> float:
        return float("inf") if tensor in self.masks else self.ranges.levels(span, tensor, dtype)


def only_rescales(op: Operator) -> bool:
    has_constant = any(tensor.is_constant for tensor in op.operands)
    return spec_of(op).scale is Scale.SAME or (op.kind in ("ADD", "SUB", "MUL") and has_constant)


def _back_to_softmax(tensor: Tensor) -> list[Operator]:
    """The moves that bring the tensor from a SOFTMAX, and then that; empty if there is none."""
    path = []
    while (op := tensor.producer) and (inputs := activations_of(op)):
        path.append(op)
        if op.kind == "SOFTMAX":
            return path
        if not only_rescales(op):
            break
        tensor = inputs[0]
    return []


def _resolves(form: Form, seen: Range, levels: int) -> bool:
    return not (0 < seen.peak < levels * form.step or seen.low < 1.1 * form.span[0])


def _uses(tensor: Tensor) -> set[str]:
    """The types of the operators that compute with its values, moved or not."""
    moves = [op for op in tensor.readers if spec_of(op).scale is Scale.SAME]
    later = (_uses(output) for op in moves for output in data_outputs(op))
    return {op.kind for op in tensor.readers if op not in moves}.union(*later)


def state_hazards(aliases: Aliases) -> Iterator[Hazard]:
    """Rounding errors add up in an accumulator, and might keep a loop from ever ending."""
    for ops in accumulators(aliases):
        yield Hazard(
            ops, "it works on state that adds up from call to call, as rounding errors would"
        )
    for loop in (op for op in aliases.model.operators if op.kind == "WHILE"):
        yield Hazard(loop_condition(loop, aliases), f"it decides when #{loop.number} WHILE ends")


def float_variables(aliases: Aliases, choices: dict[Operator, Choice]) -> Iterator[Hazard]:
    """A variable stays float if an operator that computes in float reads it."""
    exact = read_in_float(aliases, choices) if aliases.variables else set()
    for accesses in aliases.variables.values():
        if any(tensor in exact for op in accesses for tensor in op.outputs):
            yield Hazard(accesses, "an operator that computes in float reads its variable")


def read_in_float(aliases: Aliases, choices: dict[Operator, Choice]) -> set[Tensor]:
    """The tensors whose values reach, as they are, an operator that would not round them."""
    ops = (op for op, choice in choices.items() if not (choice.is_static or op.kind in CALLS))
    return set(aliases.sources(tensor for op in ops for tensor in op.operands if tensor.is_float))
