"""Finds front ends: what a model computes from its inputs, ahead of a root, a LOG or a phase.

A spectrum spans many more digits than integers hold, and a root or a LOG brings out the least of
them. An angle of a thousand radians needs five digits for its sine to have two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from ptq.analysis.bounds import root_input, singular_input
from ptq.analysis.prequantized import RELUS
from ptq.analysis.probing import REDUCTIONS, scalar
from ptq.graph import Model, Operator, Tensor
from ptq.ops import Scale, spec_of, weights_of

PERIODIC = ("SIN", "COS")
_SPECTRAL = (
    *("ADD", "ADD_N", "SUB", "MUL", "DIV", "NEG", "ABS", "SQUARE", "SQUARED_DIFFERENCE"),
    *("SQRT", "POW", "CAST", "BATCH_MATMUL", "RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"),
)
_FAR_FROM_ZERO = 0.5


class FrontEnd(NamedTuple):
    last: Operator
    """The operator that would magnify a small error."""
    tensor: Tensor
    """The input in which it would."""
    ops: list[Operator]
    """The operators that compute this input, back to the first layer."""
    is_network: bool = False
    """They are a network with activations, and no plain transform."""


def front_ends(model: Model) -> Iterator[FrontEnd]:
    """The front end of each operator that magnifies errors. A normalization has none."""
    learned = _after_layers(model)
    for last in model.operators:
        if (tensor := _magnified_input(last)) is None:
            continue
        near = _back_from([tensor], partial(_leads_to, last))
        inputs = [tensor, *(t for op in near for t in op.operands)]
        layers = [op for t in inputs if (op := t.producer) and _is_linear_layer(op)]
        ops = [*near, *layers, *_back_from((t for op in layers for t in op.operands), _is_spectral)]
        inside = {*ops}
        sources = (t for op in ops for t in op.operands if t.producer not in inside)
        if ops and learned.isdisjoint(sources):
            yield FrontEnd(last, tensor, list(dict.fromkeys(ops)))
        elif layers:
            yield FrontEnd(last, tensor, _back_from([tensor], lambda _: True), is_network=True)


def _magnified_input(op: Operator) -> Tensor | None:
    if op.kind in PERIODIC:
        return next((tensor for tensor in op.operands if not tensor.is_constant), None)
    tensor = singular_input(op) or root_input(op)
    # Softsign and its like divide by 1 + x. The LOG of that still compresses a spectrum.
    if tensor and op.kind != "LOG" and (source := tensor.producer) and source.kind == "ADD":
        offsets = (scalar(each) or 0 for each in source.operands)
        return None if max(offsets) >= _FAR_FROM_ZERO else tensor
    return tensor


def _after_layers(model: Model) -> set[Tensor]:
    """The tensors that depend on a layer, or may, as the inputs of a called subgraph do."""
    entries = {entry.subgraph for entry in model.entries}
    found = {t for graph in model.subgraphs if graph not in entries for t in graph.inputs}
    for op in model.operators:
        if op.callees or not found.isdisjoint(op.operands) or weights_of(op):
            found.update(op.outputs)
    return found


def _back_from(tensors: Iterable[Tensor], passes: Callable[[Operator], bool]) -> list[Operator]:
    """The operators that `passes` accepts, from the producers of the tensors backwards."""
    found: dict[Operator, None] = {}
    for tensor in (waiting := list(tensors)):
        if (op := tensor.producer) and not tensor.is_constant and op not in found and passes(op):
            found[op] = None
            waiting += op.operands
    return list(found)


def _leads_to(last: Operator, op: Operator) -> bool:
    """Whether an operator between the last layer and `last` hands small errors on to it."""
    if weights_of(op) or op.callees:
        return False
    return last.kind in PERIODIC or op.kind in RELUS or op.kind in _SPECTRAL or _is_spectral(op)


def _is_spectral(op: Operator) -> bool:
    """Whether it can be part of a transform or a filter bank: no activation, and no statistic."""
    if op.kind in REDUCTIONS:  # Of a real and an imaginary part.
        return op.operands[0].size <= 2 * op.outputs[0].size
    is_linear = spec_of(op).scale is Scale.SAME or _is_linear_layer(op)
    return op.fused == "NONE" and (is_linear or op.kind in _SPECTRAL)


def _is_linear_layer(op: Operator) -> bool:
    """Whether it multiplies by weights once, or looks rows up in a table."""
    return any(each.input or each.is_lookup for each in weights_of(op))
