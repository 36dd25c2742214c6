"""Finds the tensors that hold the same values, in all subgraphs and signatures of a model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Generic, TypeVar

from ptq.graph import Model, Operator, Subgraph, Tensor
from ptq.ops import Scale, data_inputs, data_outputs, spec_of

Member = TypeVar("Member", bound=Hashable)


class UnionFind(Generic[Member]):
    def __init__(self, pairs: Iterable[tuple[Member, Member]] = ()) -> None:
        self._parents: dict[Member, Member] = {}
        for pair in pairs:
            self.unite(*pair)

    def find(self, member: Member) -> Member:
        """The one that stands for its group."""
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = grandparent = self._parents.get(parent, parent)
            member = grandparent
        return member

    def unite(self, kept: Member, other: Member) -> None:
        self._parents[self.find(other)] = self.find(kept)

    def groups(self, members: Iterable[Member]) -> list[list[Member]]:
        found: dict[Member, list[Member]] = {}
        for member in members:
            found.setdefault(self.find(member), []).append(member)
        return list(found.values())


class Ties:
    """Where values pass unchanged: nothing there can rescale them, or undo their rounding."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def variables(self) -> dict[object, list[Operator]]:
        """The accesses of each variable. The key None holds those whose handle cannot be traced."""
        found: dict[object, list[Operator]] = {}
        for op in self._model.operators:
            if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") and op.operands:
                source = op.operands[0].producer
                name = source.options if source and source.kind == "VAR_HANDLE" else None
                found.setdefault(name, []).append(op)
        return found

    @cached_property
    def states(self) -> list[list[Tensor]]:
        """Inputs and outputs that the caller copies from one call to the next, byte for byte.

        They have one name, or an output is an input of its shape with some values replaced.
        """
        entries = self._model.entries
        ends = [
            ((name, len(tensor.shape)), tensor)
            for entry in entries
            for name, tensor in (*entry.inputs.items(), *entry.outputs.items())
            if tensor.is_float
        ]
        tied: UnionFind[Hashable] = UnionFind(ends)
        inputs = {tensor for entry in entries for tensor in entry.inputs.values()}
        outputs = {tensor for entry in entries for tensor in entry.outputs.values()}
        for output in outputs:
            moved = [t for t in self.sources([output]) if t in inputs and t.shape == output.shape]
            if len(moved) == 1:
                tied.unite(output, moved[0])
        groups = tied.groups(dict.fromkeys(tensor for _, tensor in ends))
        return [
            [tensor for tensor in group if isinstance(tensor, Tensor)]
            for group in groups
            if inputs.intersection(group) and outputs.intersection(group)
        ]

    def sources(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """These, and all tensors from which values are moved, stored or passed into them."""
        seen = set(found := list(dict.fromkeys(tensors)))
        for tensor in found:
            op = tensor.producer
            moved = data_inputs(op).values() if op and spec_of(op).scale is Scale.SAME else ()
            for source in (*moved, *self._handed_over.get(tensor, ())):
                if source not in seen:
                    seen.add(source)
                    found.append(source)
        return found

    @cached_property
    def _handed_over(self) -> dict[Tensor, list[Tensor]]:
        pairs = [pair for op in self._model.operators for pair in _slots(op, self._model.subgraphs)]
        for accesses in self.variables.values():
            written = [tensor for op in accesses for tensor in data_inputs(op).values()]
            pairs += [(t, read) for op in accesses for read in data_outputs(op) for t in written]
        found: dict[Tensor, list[Tensor]] = {}
        for source, copy in pairs:
            found.setdefault(copy, []).append(source)
        return found


def _slots(op: Operator, graphs: list[Subgraph]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each value that enters or leaves a called subgraph, and the tensor that it becomes."""
    if op.kind not in ("IF", "WHILE", "STABLEHLO_COMPOSITE") or op.options is None:
        return
    given = op.operands[op.kind == "IF" :]
    callees = [graphs[index] for index in op.options.callees if 0 <= index < len(graphs)]
    if op.kind == "WHILE" and len(callees) == 2:
        condition, body = callees
        for sources in (given, body.outputs):
            for copies in (condition.inputs, body.inputs, op.outputs):
                yield from zip(sources, copies, strict=False)
        return
    for callee in callees:
        yield from zip(given, callee.inputs, strict=False)
        yield from zip(callee.outputs, op.outputs, strict=False)
