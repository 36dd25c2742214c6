"""Decides which values enter and leave the subgraphs of IF, WHILE and composites as integers."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from ptq.analysis.aliases import Aliases, UnionFind
from ptq.graph import DType, Form, Operator, Subgraph, Tensor
from ptq.graph.calls import CALLS, Slot, called_by
from ptq.ops import FLOAT_PRECISION, Precision, Role, data_tensors
from ptq.planning.algorithm import Operand, Plan, TensorTransformationParams, Transformation
from ptq.planning.choose import Choice, Chooser
from ptq.planning.ranges import Ranges
from ptq.text import counted, quoted

_UNEVEN = 8
_BITS = attrgetter("bits")


@dataclass(eq=False)
class SubgraphBoundary:
    """Slots that share one integer form."""

    slots: list[Slot]
    dtype: DType

    @property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for slot in self.slots for tensor in slot.sources))

    @property
    def copies(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for slot in self.slots for tensor in slot.copies))

    def add_to(self, plan: Plan, form: Form) -> None:
        for op, position, results, copies in self.slots:
            plan.outputs |= dict.fromkeys(results, form)
            plan.inputs |= {tensor: form for tensor in copies if tensor.producer is None}
            operands = [
                Operand(at, tensor, Role.DATA, form, is_output=True)
                for at, tensor in enumerate(op.outputs)
                if tensor in copies
            ]
            if position is not None:
                operands.append(Operand(position, op.inputs[position], Role.DATA, form))
            plan.operators.setdefault(op, []).extend(
                TensorTransformationParams(each, Transformation.QUANTIZE, form) for each in operands
            )


@dataclass
class SubgraphCalls:
    """Settles the operators that call subgraphs."""

    choices: dict[Operator, Choice]
    chooser: Chooser
    aliases: Aliases
    ranges: Ranges
    _is_calibrated: bool = False

    def leave_unreached(self) -> list[str]:
        """After calibration, takes what no sample ran out of static mode, and warns of it."""
        self._is_calibrated, model, warnings = True, self.aliases.model, dict[Subgraph, str]()
        for call in model.operators:
            for graph in called_by(call, model):
                own = filter(None, map(self.choices.get, graph.operators))
                unseen = [c for c in own if c.is_static and self._is_unseen(data_tensors(c.op))]
                for choice in unseen:
                    self.chooser.settle(choice, "calibration never saw its subgraph run")
                if unseen:
                    warnings[graph] = (
                        f"calibration never saw #{call.number} {call.kind} run its subgraph "
                        f"{quoted(graph.name)}, which keeps float activations in "
                        f"{counted(len(unseen), 'operator')}; add samples that take it"
                    )
        return list(warnings.values())

    def uneven(self) -> Iterator[Tensor]:
        """Tensors too quiet for the form that their slot would have, as in a branch for silence."""
        for group in self.aliases.slots:
            spans = {t: self.ranges.span(t) for slot in group for t in slot.copies if t.readers}
            yield from (t for t, span in spans.items() if 0 < _UNEVEN * span < max(spans.values()))

    def settle(self, in_float: Collection[Tensor]) -> list[SubgraphBoundary]:
        """The integer boundaries, once all other operators are settled. None rounds `in_float`."""
        found = []
        for groups in _connected([g for g in self.aliases.slots if self._may_round(g, in_float)]):
            if dtype := self._type_for([slot for group in groups for slot in group]):
                found += [SubgraphBoundary(group, dtype) for group in groups]
        integer = {(s.op, s.copies[-1]): each.dtype for each in found for s in each.slots}
        by_call: dict[Operator, list[Slot]] = {}
        for slot in (slot for group in self.aliases.slots for slot in group):
            by_call.setdefault(slot.op, []).append(slot)
        for op, slots in by_call.items():
            if any(types := [integer.get((op, slot.copies[-1])) for slot in slots]):
                _record(self.choices[op], slots, types)
        return found

    def _may_round(self, slots: list[Slot], in_float: Collection[Tensor]) -> bool:
        if any(tensor in in_float for slot in slots for tensor in slot.copies):
            return False
        tensors = [tensor for slot in slots for tensor in slot.sources + slot.copies]
        has_masks = any(seen.has_outliers for seen in map(self.ranges.of, tensors) if seen)
        return not (has_masks or self._is_unseen(tensors))

    def _type_for(self, slots: list[Slot]) -> DType | None:
        """The widest of the readers' types, or else of the writers'."""
        copies = [tensor for slot in slots for tensor in slot.copies]
        sources = [tensor for slot in slots for tensor in slot.sources]
        for ops in ([op for t in copies for op in t.readers], [t.producer for t in sources]):
            own = (self.choices.get(op) for op in ops if op and op.kind not in CALLS)
            if types := [c.got.activations for c in own if c and c.got.activations]:
                static = Precision("static", activations=max(types, key=_BITS))
                return static.activations if all(self._takes(s.op, static) for s in slots) else None
        return None

    def _takes(self, call: Operator, static: Precision) -> bool:
        model = self.aliases.model
        is_inner = not any(entry.subgraph in called_by(call, model) for entry in model.entries)
        is_asked = self.choices[call].asked.mode == "static"
        return is_inner and is_asked and self.chooser.target.check(call, static).runs

    def _is_unseen(self, tensors: list[Tensor]) -> bool:
        return self._is_calibrated and not all(map(self.ranges.of, tensors))


def _connected(groups: list[list[Slot]]) -> Iterator[list[list[Slot]]]:
    """Collects the groups that hand values straight to each other, and so need one type."""
    copies = {tensor for group in groups for slot in group for tensor in slot.copies}
    linked = UnionFind[Hashable](
        (number, tensor)
        for number, group in enumerate(groups)
        for slot in group
        for tensor in slot.sources + slot.copies
        if tensor in copies
    )
    for numbers in linked.groups(range(len(groups))):
        yield [groups[number] for number in numbers]


def _record(choice: Choice, slots: list[Slot], types: list[DType | None]) -> None:
    """Updates a call's choice. It counts as static if all its values are passed as integers."""
    floats = [slot for slot, dtype in zip(slots, types, strict=True) if dtype is None]
    choice.weights = [w for w in choice.weights if w.position in {s.position for s in floats}]
    if not choice.weights:
        choice.asked = Precision("static", activations=choice.asked.activations)
        choice.got, choice.is_prequantized = FLOAT_PRECISION, False
    if floats:
        choice.reasons = [f"{len(floats)} of the {len(slots)} real values that cross it stay float"]
    else:
        widest = max(filter(None, types), key=_BITS)
        choice.got = choice.asked = choice.asked._replace(activations=widest)
        choice.reasons = []
