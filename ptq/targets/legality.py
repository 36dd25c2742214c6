"""Checks a whole model against a target, since runtimes load many that they compute wrongly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ptq.analysis.structure import faults
from ptq.graph import Model, Operator
from ptq.graph.calls import slots_of, variables_of
from ptq.targets.interface import interface_problems
from ptq.targets.target import Status, Target, load_target
from ptq.text import listed


class Finding(NamedTuple):
    """Something in a model that is refused, risky or slow on a target."""

    op: Operator | None
    """None where it is about the model as a whole."""
    why: str
    status: Status = Status.REFUSED

    def __str__(self) -> str:
        return f"{self.op}: {self.why}" if self.op else self.why


def findings(model: Model, target: Target) -> list[Finding]:
    """All that is refused, risky or slow on a target. It needs only the graph, of any model."""
    if found := [Finding(None, fault) for graph in model.subgraphs for fault in faults(graph)]:
        return found
    for op in model.operators:
        status, why = target.check(op)
        if status is not Status.FAST:
            found.append(Finding(op, why, status))
        if status is not Status.REFUSED and (caveat := target.caveat(op)):
            found.append(Finding(op, caveat, Status.RISKY))
    found += _mismatched_aliases(model)
    return found + [Finding(None, why) for why in interface_problems(model, target)]


def _mismatched_aliases(model: Model) -> Iterator[Finding]:
    """Tensors that differ in form, though a call or a variable copies the bytes between them."""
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
    """The findings that keep the model from running."""
    return [each for each in findings(model, target) if each.status is Status.REFUSED]


def caveats(model: Model, target: Target) -> list[str]:
    """A warning for each way in which the target computes the model wrongly in some uses."""
    return _sentences(f"on {target.name},", _caveats(model, target))


def shortcomings(model: Model, target: Target) -> list[str]:
    """A warning for each reason for which something is refused, risky or slow."""
    return _sentences(f"on {target.name},", findings(model, target))


def variant_notes(model: Model, target: Target) -> list[str]:
    """What the target's variants would refuse, or compute wrongly."""
    notes = []
    for source in target.variants:
        variant = load_target(source)
        found = _sentences(f"{variant.name} would refuse", violations(model, variant))
        found += _sentences(f"On {variant.name},", _caveats(model, variant))
        notes += [f"{note}. If you use it, quantize with --target {source}." for note in found]
    return notes


def _caveats(model: Model, target: Target) -> list[Finding]:
    return [Finding(op, why, Status.RISKY) for op in model.operators if (why := target.caveat(op))]


def _sentences(lead: str, found: Iterable[Finding]) -> list[str]:
    """One sentence for each reason, which lists the operators that it concerns."""
    places: dict[str, list[str]] = {}
    for op, why, _ in found:
        place = f"#{op.number} {op.kind}" if op and op.number >= 0 else op.kind if op else "it"
        places.setdefault(why, []).append(place)
    return [f"{lead} {listed(names)}: {why}" for why, names in places.items()]
