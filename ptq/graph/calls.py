"""Operators that run other subgraphs: the values that they pass, and how to inline them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ptq.graph.forms import DType
from ptq.graph.model import Model, Operator, Subgraph, Tensor
from ptq.graph.options import CALLEE_FIELDS

CALLS = ("IF", "WHILE", "STABLEHLO_COMPOSITE")
"""Operators that run subgraphs. Values go in and out by position, and byte for byte."""
ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")
CONTROL = (*CALLS, *ACCESSES, "CALL_ONCE", "VAR_HANDLE")


class Slot(NamedTuple):
    """One value that crosses a subgraph's boundary, with all tensors that must share its form."""

    op: Operator
    position: int | None
    """Which input of the calling operator gives the value, if any does."""
    results: list[Tensor]
    """The outputs of subgraphs that give the value."""
    copies: list[Tensor]
    """The tensors that receive it: inputs of subgraphs, and an output of the operator."""

    @property
    def sources(self) -> list[Tensor]:
        return [*filter(None, [self.op.input(self.position)]), *self.results]


def slots_of(op: Operator, model: Model) -> Iterator[Slot]:
    if op.kind not in CALLS:
        return
    graphs, first = called_by(op, model), int(op.kind == "IF")
    is_loop = op.kind == "WHILE"
    for at in range(len(op.inputs) - first):
        copies = [tensor for graph in graphs for tensor in graph.inputs[at : at + 1]]
        results = [t for body in graphs[1:] for t in body.outputs[at : at + 1] if is_loop]
        yield Slot(op, first + at, results, copies + op.outputs[at : at + is_loop])
    for at, output in enumerate([] if is_loop else op.outputs):
        yield Slot(op, None, [t for graph in graphs for t in graph.outputs[at : at + 1]], [output])


def called_by(op: Operator, model: Model) -> list[Subgraph]:
    """The subgraphs that an operator runs. For WHILE, the condition and then the body."""
    return [model.subgraphs[n] for n in op.callees if 0 <= n < len(model.subgraphs)]


def callees_of(model: Model, operators: Iterable[Operator]) -> list[int]:
    """The subgraphs that operators run, directly or not."""
    found: set[int] = set()
    waiting = list(operators)
    for op in waiting:
        for callee in set(op.callees) - found:
            found.add(callee)
            waiting += model.subgraphs[callee].operators
    return sorted(found)


def with_callees(op: Operator, model: Model) -> list[Operator]:
    """The operator, and all operators that it runs."""
    return [op, *(each for i in callees_of(model, [op]) for each in model.subgraphs[i].operators)]


def traceable(model: Model) -> set[Subgraph]:
    """The called subgraphs whose tensors the tracer can watch, by running their callers in Python.

    None can, if other operators hold values that cannot leave the runtime, such as hash tables.
    """
    entries = dict.fromkeys(entry.subgraph for entry in model.entries)
    graphs = list(entries) if len(entries) < len(model.subgraphs) else []
    for graph in graphs:
        for op in graph.operators:
            if op.kind in CONTROL:
                graphs += [each for each in called_by(op, model) if each not in graphs]
            elif any(t.dtype in (DType.RESOURCE, DType.VARIANT) for t in op.operands + op.outputs):
                return set()
    return set(graphs) - entries.keys()


def variables_of(model: Model) -> dict[object, list[Operator]]:
    """The accesses of each variable. The key None holds those whose handle cannot be traced."""
    accesses = [op for op in model.operators if op.kind in ACCESSES and op.operands]
    sources: dict[Tensor, list[Tensor]] = {}
    for slot in (slot for op in model.operators for slot in slots_of(op, model) if accesses):
        for copy in slot.copies:
            sources.setdefault(copy, []).extend(slot.sources)
    found: dict[object, list[Operator]] = {}
    for op in accesses:
        for handle in (handles := op.operands[:1]):
            handles += [each for each in sources.get(handle, ()) if each not in handles]
        makers = [handle.producer for handle in handles if handle not in sources]
        names = {m.options if m and m.kind == "VAR_HANDLE" else None for m in makers}
        found.setdefault(names.pop() if len(names) == 1 else None, []).append(op)
    return found


def renumber_callees(model: Model, numbers: Mapping[int, int]) -> None:
    for op in model.operators:
        if op.options and op.options.callees:
            fields = {
                key: tuple(numbers[n] for n in value)
                if isinstance(value, tuple)
                else numbers[value]
                for key, value in op.options.items()
                if key.endswith(CALLEE_FIELDS) and value is not None
            }
            op.options = op.options.replace(**fields)


def keep_subgraphs(model: Model, kept: Sequence[int]) -> None:
    """Drops all other subgraphs, and renumbers the calls. No kept one may call a dropped one."""
    model.subgraphs = [model.subgraphs[number] for number in kept]
    renumber_callees(model, {old: new for new, old in enumerate(kept)})


def inline_composites(model: Model, is_chosen: Callable[[Operator], bool]) -> list[Operator]:
    """Replaces composites by the operators of their subgraphs, which keep their numbers."""
    inlined: list[Operator] = []
    emptied: set[int] = set()
    for graph in model.subgraphs:
        waiting, graph.operators = graph.operators[::-1], []
        while waiting:
            op = waiting.pop()
            if op.kind == "STABLEHLO_COMPOSITE" and is_chosen(op):
                inlined.append(op)
                emptied.update(op.callees)
                waiting += reversed(body_of(op, *called_by(op, model)))
            else:
                graph.operators.append(op)
        graph.link()
    roots = {model.subgraphs[0], *(entry.subgraph for entry in model.entries)}
    others = (g for n, g in enumerate(model.subgraphs) if g in roots or n not in emptied)
    unused = emptied.difference(callees_of(model, (op for g in others for op in g.operators)))
    kept = [n for n, graph in enumerate(model.subgraphs) if graph in roots or n not in unused]
    keep_subgraphs(model, kept)
    return inlined


def body_of(call: Operator, graph: Subgraph) -> list[Operator]:
    """Copies of a composite's operators, wired to the inputs and outputs of its call."""
    twins = dict(zip(graph.inputs, call.operands, strict=True))
    copies = []
    for inner, outer in zip(graph.outputs, call.outputs, strict=True):
        if inner in twins or inner.is_constant:
            copies.append((inner, outer))
        else:
            twins[inner] = outer
    twins = {tensor: replace(tensor) for tensor in graph.tensors} | twins
    for tensor in twins.values():
        tensor.block_scales = twins.get(scales, scales) if (scales := tensor.block_scales) else None
    ops = [op.mapped(twins) for op in graph.operators]
    # No operator writes these, and the format has none that only copies.
    for inner, outer in copies:
        shape = Tensor.constant(f"{outer.name}_shape", np.array(outer.open_shape, np.int32))
        ops.append(Operator("RESHAPE", [twins[inner], shape], [outer], number=call.number))
    return ops
