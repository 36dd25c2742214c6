"""Asks the oracle about a whole model, since runtimes accept many that they compute wrongly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ptq.graph import Model, Operator
from ptq.graph.calls import slots_of, variables_of
from ptq.ops.limits import Status
from ptq.ops.structure import faults
from ptq.ops.table import holds_reals
from ptq.targets.target import Target


class Finding(NamedTuple):
    op: Operator | None
    """None where it is about the model as a whole."""
    why: str
    status: Status = Status.REFUSED

    def __str__(self) -> str:
        return f"{self.op}: {self.why}" if self.op else self.why


def findings(model: Model, target: Target) -> list[Finding]:
    """All that is refused, risky or slow. It looks only at the graph, so it judges any model."""
    if found := [Finding(None, fault) for graph in model.subgraphs for fault in faults(graph)]:
        return found
    for op in model.operators:
        status, why = target.check(op)
        if status is not Status.FAST:
            found.append(Finding(op, why, status))
    found += _untied(model)
    for entry in model.entries:
        for tensor in entry.subgraph.inputs + entry.subgraph.outputs:
            if holds_reals(tensor) and tensor.dtype not in target.io:
                rule = f"{target.name} takes and gives only {', '.join(target.io)}"
                found.append(Finding(None, f"{tensor} is {tensor.dtype}; {rule}"))
    return found


def _untied(model: Model) -> Iterator[Finding]:
    """Runtimes copy the bytes, into and out of subgraphs and variables."""
    groups = [(s.op, s.sources + s.copies) for op in model.operators for s in slots_of(op, model)]
    for name, accesses in variables_of(model).items():
        if name is not None:
            groups.append(
                (accesses[0], [t for op in accesses for t in op.operands[1:] + op.outputs])
            )
    for op, tensors in groups:
        other = next((tensor for tensor in tensors if tensor.form != tensors[0].form), None)
        if other and any(tensor.form.is_quantized for tensor in tensors):
            why = f"{tensors[0]} and {other} hold the same bytes, but differ in type or scale"
            yield Finding(op, why)


def violations(model: Model, target: Target) -> list[Finding]:
    return [each for each in findings(model, target) if each.status is Status.REFUSED]
