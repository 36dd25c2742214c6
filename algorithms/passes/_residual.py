"""Finds residual streams, with the layers that write them and the norms that read them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ptq.plugin import Array, Model, Operator, Subgraph, Tensor, Weights

from ._equivariant import carried, is_invariant, is_plain, matrix_of, moves_rows, table_of, value_of

_LEAST_WIDTH = 16


class Vector(NamedTuple):
    """A norm's gain or shift: an operand of a MUL, of an ADD, or of a whole norm as a composite."""

    op: Operator
    position: int
    """Among the two inputs."""
    values: Array
    """What each channel is multiplied by, or what is added to it."""
    neutral: Array
    """The operand with which it has no effect."""


class Norm(NamedTuple):
    gain: Vector
    shift: Vector | None
    tensors: list[Tensor]
    """From the gain to the layers."""
    layers: list[Weights]
    """Empty if something else reads the result too."""


@dataclass(eq=False)
class Stream:
    """Tensors that can only be rotated together, and all that touches them."""

    graph: Subgraph
    tensors: list[Tensor]
    sums: int = 0
    writers: list[Weights] = field(default_factory=list)
    tables: list[Weights] = field(default_factory=list)
    constants: list[tuple[Operator, int]] = field(default_factory=list)
    """Where constants are added, such as the embeddings of positions."""
    sources: list[Tensor] = field(default_factory=list)
    """Those that anything else gives, the caller too."""
    readers: list[Weights] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)
    obstacles: list[Operator] = field(default_factory=list)
    """Other readers, which would notice a rotation."""

    @property
    def width(self) -> int:
        return self.tensors[0].shape[-1]

    @property
    def weights(self) -> list[Weights]:
        after_norms = (weights for norm in self.norms for weights in norm.layers)
        return [*self.writers, *self.tables, *self.readers, *after_norms]


def residual_streams(model: Model) -> list[Stream]:
    """Those that several blocks add to and read through norms, and those with their weights."""
    found, seen = [], set()
    for graph in dict.fromkeys(entry.subgraph for entry in model.entries):
        for gain in filter(None, (gain_of(model, op) for op in graph.operators)):
            if (tensor := gain.op.operands[1 - gain.position]) not in seen:
                found.append(stream_of(model, graph, tensor))
                seen.update(found[-1].tensors)
    main = [s for s in found if s.sums > 1 and sum(bool(norm.layers) for norm in s.norms) > 1]
    buffers = {weights.tensor.buffer for stream in main for weights in stream.weights}
    return [s for s in found if s in main or any(w.tensor.buffer in buffers for w in s.weights)]


def stream_of(model: Model, graph: Subgraph, start: Tensor) -> Stream:
    stream, seen, width = Stream(graph, [start]), {start}, start.shape[-1]

    def take(tensor: Tensor) -> None:
        if tensor not in seen:
            seen.add(tensor)
            stream.tensors.append(tensor)

    for tensor in stream.tensors:
        op = tensor.producer
        if op and (table := table_of(op)):
            stream.tables.append(table)
        elif op and is_plain(op) and (weights := matrix_of(op)):
            stream.writers.append(weights)
        elif op and (operands := carried(op, width)):
            stream.sums += sum(value_of(operand) is None for operand in operands) > 1
            for operand in operands:
                if value_of(operand) is None:
                    take(operand)
                else:
                    stream.constants.append((op, op.inputs.index(operand)))
        else:
            stream.sources.append(tensor)
        for op in tensor.readers:
            if weights := matrix_of(op):
                stream.readers.append(weights)
            elif tensor in carried(op, width):
                take(op.outputs[0])
            elif gain := gain_of(model, op):
                stream.norms.append(_norm(graph, gain))
            elif not is_invariant(op) or op.outputs[0] in graph.outputs:
                stream.obstacles.append(op)
    return stream


def gain_of(model: Model, op: Operator) -> Vector | None:
    if op.kind not in ("MUL", "STABLEHLO_COMPOSITE") or (len(op.inputs), len(op.outputs)) != (2, 1):
        return None
    if op.kind != "MUL":
        return _composite_gain(model, op)
    if found := _vector(op):
        return Vector(op, found[0], found[1].ravel(), np.ones_like(found[1]))
    return None


def _vector(op: Operator, given: dict[Tensor, Array] | None = None) -> tuple[int, Array] | None:
    """The operand that has one value for each channel of the other."""
    for position, tensor in enumerate(op.operands):
        other, value = op.operands[1 - position], value_of(tensor, given or {})
        if value is not None and other.shape[-1:] == value.shape[-1:] == (value.size,):
            is_wanted = is_plain(op) and value.size >= _LEAST_WIDTH and value_of(other) is None
            return (position, value) if is_wanted else None
    return None


def _composite_gain(model: Model, op: Operator) -> Vector | None:
    """Goes by the decomposition: it must let a rotation through, up to a last MUL by the gain."""
    body = model.subgraphs[op.option("decomposition_subgraph_index")]
    if (len(body.inputs), len(body.outputs)) != (2, 1):
        return None
    (x, parameter), last, value = body.inputs, body.outputs[0].producer, value_of(op.operands[-1])
    if last is None or last.kind != "MUL" or value is None or x.shape[-1:] != (value.size,):
        return None
    if not (found := _vector(last, {parameter: value})):
        return None
    inner, at_zero = stream_of(model, body, x), _vector(last, {parameter: np.zeros_like(value)})
    assert at_zero is not None
    neutral = 1 - at_zero[1].reshape(value.shape)
    at_neutral = _vector(last, {parameter: neutral})
    is_norm = (inner.sources, inner.obstacles) == ([x], [last]) and not (
        inner.weights or inner.constants or inner.norms
    )
    if is_norm and len(parameter.readers) == 1 and at_neutral and (at_neutral[1] == 1).all():
        return Vector(op, 1, found[1].ravel(), neutral)
    return None


def _norm(graph: Subgraph, gain: Vector) -> Norm:
    tensors, shift, layers = gain.op.outputs[:], None, []
    match tensors[0].readers:
        case [op] if op.kind == "ADD" and (found := _vector(op)):
            shift = Vector(op, found[0], found[1].ravel(), np.zeros_like(found[1]))
            tensors += op.outputs
    for tensor in (after := tensors[-1:]):
        for op in tensor.readers:
            if weights := matrix_of(op):
                layers.append(weights)
            elif moves_rows(op):
                after += op.outputs
            elif op.kind != "SHAPE":
                return Norm(gain, None, tensors[:1], [])
    if any(tensor in graph.outputs for tensor in (*tensors, *after)):
        return Norm(gain, None, tensors[:1], [])
    return Norm(gain, shift, tensors + after[1:], layers)
