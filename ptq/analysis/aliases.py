"""Finds the tensors that hold the same values, in all subgraphs and signatures of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from itertools import product
from typing import Generic, TypeVar, cast

from ptq.graph import Buffer, Model, Operator, Tensor
from ptq.graph.calls import Slot, slots_of, variables_of
from ptq.ops import Scale, data_inputs, data_outputs, spec_of

Member = TypeVar("Member", bound=Hashable)
Some = TypeVar("Some", bound=Hashable)


class UnionFind(Generic[Member]):
    """Disjoint sets. A member that was never united is a set of its own."""

    def __init__(self, pairs: Iterable[tuple[Member, Member]] = ()) -> None:
        self._parents: dict[Member, Member] = {}
        for pair in pairs:
            self.unite(*pair)

    def find(self, member: Member) -> Member:
        """The representative of its set."""
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = grandparent = self._parents.get(parent, parent)
            member = grandparent
        return member

    def unite(self, kept: Member, other: Member) -> None:
        self._parents[self.find(other)] = self.find(kept)

    def groups(self, members: Iterable[Some]) -> list[list[Some]]:
        found: dict[Member, list[Some]] = {}
        for member in members:
            found.setdefault(self.find(cast(Member, member)), []).append(member)
        return list(found.values())


class Aliases:
    """Tensors between which values pass unchanged: through moves, variables, calls and state."""

    def __init__(self, model: Model, feedback: Mapping[str, str] | None = None) -> None:
        """`feedback` names, for some inputs, the output that the caller hands back to them."""
        self.model, self._feedback = model, feedback or {}

    @cached_property
    def variables(self) -> dict[object, list[Operator]]:
        """For each resource variable, the operators that read or assign it."""
        return variables_of(self.model)

    @cached_property
    def slots(self) -> list[list[Slot]]:
        """The float slots of calls, grouped by the subgraph input or output that they share."""
        slots = [slot for slot in self._slots if any(tensor.is_float for tensor in slot.copies)]
        links = (
            (number, tensor)
            for number, slot in enumerate(slots)
            for tensor in (*slot.copies, *(("result", each) for each in slot.results))
        )
        groups = UnionFind[Hashable](links).groups(range(len(slots)))
        return [[slots[number] for number in group] for group in groups]

    @cached_property
    def fed_back(self) -> list[tuple[Tensor, Tensor]]:
        """The outputs that `feedback` names, each with an input that it becomes."""
        entries = self.model.entries
        return [
            (giver.outputs[output], taker.inputs[name])
            for name, output in self._feedback.items()
            for giver, taker in product(entries, entries)
            if output in giver.outputs and name in taker.inputs
        ]

    @cached_property
    def states(self) -> list[list[Tensor]]:
        """Inputs and outputs that the caller copies from one call to the next, byte for byte.

        The recipe names them, they have one name, or an output is an input of its shape with some
        values replaced.
        """
        entries = self.model.entries
        named = [
            ((name, len(tensor.shape)), tensor)
            for entry in entries
            for name, tensor in (*entry.inputs.items(), *entry.outputs.items())
            if tensor.is_float
        ]
        same: UnionFind[Hashable] = UnionFind([*named, *self.fed_back])
        inputs = {tensor for entry in entries for tensor in entry.inputs.values()}
        outputs = {tensor for entry in entries for tensor in entry.outputs.values()}
        for output in outputs:
            moved = [t for t in self.sources([output]) if t in inputs and t.shape == output.shape]
            if len(moved) == 1:
                same.unite(output, moved[0])
        groups = same.groups(dict.fromkeys(tensor for _, tensor in named))
        return [each for each in groups if inputs.intersection(each) and outputs.intersection(each)]

    def sources(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The tensors, and all others from which values are moved, stored or passed into them."""
        seen = set(found := list(dict.fromkeys(tensors)))
        for tensor in found:
            op = tensor.producer
            moved = data_inputs(op).values() if op and spec_of(op).scale is Scale.SAME else ()
            for source in (*moved, *self.handed_over.get(tensor, ())):
                if source not in seen:
                    seen.add(source)
                    found.append(source)
        return found

    def producers(
        self,
        tensors: Iterable[Tensor],
        inputs: Callable[[Operator], Iterable[Tensor]],
        counts: Callable[[Tensor], bool] = lambda tensor: not tensor.is_constant,
    ) -> list[Operator]:
        """The operators that compute or move the tensors, and in turn the `inputs` of those.

        Only a tensor that `counts` leads to its producer.
        """
        found: dict[Operator, None] = {}
        waiting = list(tensors)
        while waiting:
            sources = filter(counts, self.sources(waiting))
            new = dict.fromkeys(
                t.producer for t in sources if t.producer and t.producer not in found
            )
            found |= new
            waiting = [tensor for op in new for tensor in inputs(op)]
        return list(found)

    @cached_property
    def _slots(self) -> list[Slot]:
        return [slot for op in self.model.operators for slot in slots_of(op, self.model)]

    @cached_property
    def handed_over(self) -> dict[Tensor, list[Tensor]]:
        """For each tensor that a call or a variable fills, the tensors that it may be a copy of."""
        pairs = [pair for slot in self._slots for pair in product(slot.sources, slot.copies)]
        for accesses in self.variables.values():
            written = [tensor for op in accesses for tensor in data_inputs(op).values()]
            pairs += [(t, read) for op in accesses for read in data_outputs(op) for t in written]
        found: dict[Tensor, list[Tensor]] = {}
        for source, copy in pairs:
            found.setdefault(copy, []).append(source)
        return found


def shared_matrices(model: Model) -> set[Buffer]:
    """The buffers of constants of rank 2 or more that several operators read."""
    matrices = (tensor for tensor in model.tensors if tensor.is_constant and len(tensor.shape) > 1)
    readers = Counter(tensor.buffer for tensor in matrices for _ in tensor.readers)
    return {buffer for buffer, count in readers.items() if buffer is not None and count > 1}
