"""Asks the oracle about a whole model, since runtimes accept many that they compute wrongly."""

from __future__ import annotations

from typing import NamedTuple

from ptq.graph import Model, Operator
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
    for entry in model.entries:
        for tensor in entry.subgraph.inputs + entry.subgraph.outputs:
            if holds_reals(tensor) and tensor.dtype not in target.io:
                rule = f"{target.name} takes and gives only {', '.join(target.io)}"
                found.append(Finding(None, f"{tensor} is {tensor.dtype}; {rule}"))
    return found


def violations(model: Model, target: Target) -> list[Finding]:
    return [each for each in findings(model, target) if each.status is Status.REFUSED]
