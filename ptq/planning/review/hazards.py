"""Operators that integers would ruin, as the graph and the ranges show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import nan

from ptq.analysis.aliases import Aliases
from ptq.analysis.masks import HUGE, absorbs
from ptq.calibration import Range
from ptq.graph import DType, Form, Model, Operator, Tensor
from ptq.graph.calls import CALLS, called_by, callees_of, slots_of
from ptq.ops import Precision, Scale, data_inputs, data_outputs, spec_of
from ptq.ops.limits import Status
from ptq.planning.choose import Choice
from ptq.planning.job import candidates
from ptq.planning.ranges import Ranges
from ptq.targets import Target

FEW_LEVELS = 8
_JOIN_LEVELS = {DType.INT8: 32, DType.INT16: 512}
"""A part of a join that is left with fewer levels counts as flattened."""
_RUINED_LEVELS = 4
_ATTENTION_LEVELS = 32
"""The errors of many small weights add up, so these take int16 sooner."""


@dataclass(frozen=True)
class Hazard:
    ops: Sequence[Operator]
    """These should compute in float."""
    reason: str
    is_fatal: bool = False
    """No integer form holds the values, so not even the recipe can insist."""
    ignores_rules: bool = False
    """The rules on these operators were meant for their layers, and do not pin them."""
    is_indivisible: bool = False
    """If one operator has to stay in integers, nothing is won by moving the others."""
    widens: bool = False
    """int16 is enough, and preferred to float."""


def widened(choice: Choice) -> Iterator[Precision]:
    """What an operator could have with int16 activations, nearest first."""
    wanted = choice.got._replace(activations=DType.INT16)
    return (each for each in candidates(wanted, choice.weights) if each.activations is DType.INT16)


@dataclass
class Hazards:
    choices: dict[Operator, Choice]
    target: Target
    ranges: Ranges
    masks: dict[Tensor, float]
    wants_integers: bool = False

    def __iter__(self) -> Iterator[Hazard]:
        """Lazily, so that each sees what became of the earlier ones."""
        for find in (self._masks, self._joins, self._kernels):
            for op, choice in self.choices.items():
                if choice.got.activations:
                    yield from find(op, choice.got.activations)

    def _masks(self, op: Operator, dtype: DType) -> Iterator[Hazard]:
        outputs = data_outputs(op)
        for tensor in [*outputs, *data_inputs(op).values()]:
            mask = self.masks.get(tensor)
            # QUANTIZE turns huge floats into the least integer, so only constants saturate upwards.
            if mask is None or (
                (mask < 0 or tensor.is_constant) and self._may_saturate(op, mask, outputs)
            ):
                continue
            # A layer that meets smaller ones has outliers, and only measuring tells their harm.
            if (is_huge := abs(mask) >= HUGE) or not self.choices[op].is_layer:
                reason = f"it handles a mask ({mask:.1g}), which would flatten the rest"
                yield Hazard([op], reason, is_fatal=is_huge)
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
                and self.target.check(op, next(widened(self.choices[op]))).runs
                and _resolves(forms[DType.INT16], seen, FEW_LEVELS)
            )
            levels = _ATTENTION_LEVELS if widens and "BATCH_MATMUL" in uses else FEW_LEVELS
            if not _resolves(forms[dtype], seen, levels):
                reason = (
                    f"{output} runs from {seen.low:.3g} to {seen.high:.3g}, which the fixed "
                    f"{dtype} scale of {op.kind} cannot resolve"
                )
                yield Hazard([op], reason, widens=widens)

    def _levels(self, span: float, tensor: Tensor, dtype: DType) -> float:
        return float("inf") if tensor in self.masks else self.ranges.levels(span, tensor, dtype)


def _only_rescales(op: Operator) -> bool:
    has_constant = any(tensor.is_constant for tensor in op.operands)
    return spec_of(op).scale is Scale.SAME or (op.kind in ("ADD", "SUB", "MUL") and has_constant)


def _resolves(form: Form, seen: Range, levels: int) -> bool:
    return not (0 < seen.peak < levels * form.step or seen.low < 1.1 * form.span[0])


def _uses(tensor: Tensor) -> set[str]:
    """The types of the operators that compute with its values, moved or not."""
    moves = [op for op in tensor.readers if spec_of(op).scale is Scale.SAME]
    later = (_uses(output) for op in moves for output in data_outputs(op))
    return {op.kind for op in tensor.readers if op not in moves}.union(*later)


_LASTING = 0.9
"""State that keeps this share of itself no longer follows changes of under five steps."""
_IN_PLACE = (
    "RESHAPE",
    "SQUEEZE",
    "EXPAND_DIMS",
    "SELECT",
    "SELECT_V2",
    "MAXIMUM",
    "MINIMUM",
    "RELU",
)
_INDICES = ("ARG_MAX", "ARG_MIN", "TOPK_V2", "SHAPE")


def accumulators(aliases: Aliases) -> Iterator[Hazard]:
    """State that something is added to on each call: sums, averages, counts, trained weights."""
    cycles: list[tuple[list[Operator], list[Tensor], list[Tensor]]]
    cycles = [([], [read], [written]) for written, read in aliases.fed_back]
    for accesses in aliases.variables.values():
        reads = [tensor for op in accesses for tensor in data_outputs(op)]
        cycles.append((accesses, reads, [t for op in accesses for t in data_inputs(op).values()]))
    for accesses, reads, writes in cycles:
        gains = _Gains(aliases.model, reads)
        if any(t in gains.sums and abs(gains.of[t]) >= _LASTING for t in writes):
            reason = "it works on state that adds up from call to call, as rounding errors would"
            yield Hazard([*accesses, *gains.readers], reason)


def loop_conditions(aliases: Aliases) -> Iterator[Hazard]:
    """A loop that waits for a value to reach a bound, or to settle, might never end in integers."""
    model = aliases.model
    for loop in (op for op in model.operators if op.kind == "WHILE"):
        inside = {op for n in callees_of(model, [loop]) for op in model.subgraphs[n].operators}
        found: list[Operator] = []
        waiting = [tensor for graph in called_by(loop, model)[:1] for tensor in graph.outputs]
        while waiting:
            makers = dict.fromkeys(
                t.producer for t in aliases.sources(waiting) if t.producer in inside
            )
            inside.difference_update(makers)
            new = [op for op in makers if op and op.kind not in (*_INDICES, *CALLS)]
            found += new
            waiting = [tensor for op in new for tensor in op.operands]
        yield Hazard(found, f"it decides when #{loop.number} WHILE ends")


def float_variables(aliases: Aliases, choices: dict[Operator, Choice]) -> Iterator[Hazard]:
    exact = read_in_float(aliases, choices) if aliases.variables else set()
    for accesses in aliases.variables.values():
        if any(tensor in exact for op in accesses for tensor in op.outputs):
            yield Hazard(accesses, "an operator that computes in float reads its variable")


def read_in_float(aliases: Aliases, choices: dict[Operator, Choice]) -> set[Tensor]:
    """The tensors whose values reach, as they are, an operator that would not round them."""
    ops = (op for op, choice in choices.items() if not (choice.is_static or op.kind in CALLS))
    return set(aliases.sources(tensor for op in ops for tensor in op.operands if tensor.is_float))


class _Gains:
    """How much of some state lies in each tensor, value by value, as far as the graph tells."""

    def __init__(self, model: Model, state: Iterable[Tensor]) -> None:
        self._model, self.of = model, dict.fromkeys(state, 1.0)
        self.sums: set[Tensor] = set()
        """Those to which something was added on the way."""
        self.readers: list[Operator] = []
        for graph in dict.fromkeys(entry.subgraph for entry in model.entries):
            self._follow(graph.operators)

    def _follow(self, ops: list[Operator]) -> None:
        for op in ops:
            if op.kind in CALLS:
                self._hand_over(op)
                for graph in called_by(op, self._model):
                    self._follow(graph.operators)
                self._hand_over(op)
            elif self.of.keys() & op.operands and not spec_of(op).takes_weights:
                self.readers.append(op)
                if gain := self._through(op):
                    self._set(op.outputs, gain, op.operands, op.kind in ("ADD", "SUB", "ADD_N"))

    def _hand_over(self, call: Operator) -> None:
        for slot in slots_of(call, self._model):
            if gains := [self.of[tensor] for tensor in slot.sources if tensor in self.of]:
                self._set(slot.copies, max(gains, key=abs), slot.sources, False)

    def _set(self, results: list[Tensor], gain: float, sources: list[Tensor], adds: bool) -> None:
        self.of |= dict.fromkeys(results, gain)
        self.sums.update(results if adds or self.sums.intersection(sources) else ())

    def _through(self, op: Operator) -> float:
        gains = [self.of.get(tensor, 0) for tensor in op.operands]
        factors = [t.real() for t in op.operands if t.is_constant and t.is_float and t.size]
        match op.kind:
            case "ADD" | "ADD_N":
                return sum(gains)
            case "SUB":
                return gains[0] - gains[1]
            case "MUL" if factors:
                return sum(gains) * float(max(factors[0].min(), factors[0].max(), key=abs))
            case "MUL" if any(t.producer and t.producer.kind == "LOGISTIC" for t in op.operands):
                return nan  # A gate forgets, and only measuring tells how soon.
            case "DIV" if factors and factors[0].all():
                return gains[0] / float(abs(factors[0]).min())
        return max(gains, key=abs) if op.kind in _IN_PLACE else 0
