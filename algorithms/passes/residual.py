"""Finds residual streams, with the layers that write them and the norms that read them.

A stream extends through every operator that commutes with a rotation of the last axis. The rotation
keeps the length of each row and, since it maps the row of ones to itself, its mean.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ptq.plugin import (
    Array,
    Model,
    Operator,
    Subgraph,
    Tensor,
    Weights,
    is_row_statistic,
    weights_of,
)

from .channels import layer_weights

_LEAST_WIDTH = 16
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


class Vector(NamedTuple):
    """A norm's gain or shift: the constant operand of a MUL, an ADD or a composite norm."""

    op: Operator
    position: int
    """Which of the operator's two inputs it is."""
    values: Array
    """What each channel is multiplied by, or what is added to it."""
    neutral: Array
    """The value of the operand with which the operator changes nothing."""


class Norm(NamedTuple):
    """The gain and shift of a normalization, and the layers that read its output."""

    gain: Vector
    shift: Vector | None
    tensors: list[Tensor]
    """The tensors between the gain and the layers."""
    layers: list[Weights]
    """Empty if something else reads the result too."""


@dataclass(eq=False)
class Stream:
    """Tensors that can only be rotated together, and the operators that write and read them."""

    graph: Subgraph
    tensors: list[Tensor]
    sums: int = 0
    writers: list[Weights] = field(default_factory=list)
    tables: list[Weights] = field(default_factory=list)
    constants: list[tuple[Operator, int]] = field(default_factory=list)
    """Where constants are added, such as the embeddings of positions."""
    sources: list[Tensor] = field(default_factory=list)
    """Model inputs, and tensors that any other kind of operator writes."""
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
    """Returns the streams with several sums and norms, and those that share their weights."""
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
    """Returns the stream that holds `start`."""
    stream, seen, width = Stream(graph, [start]), {start}, start.shape[-1]

    def take(tensor: Tensor) -> None:
        if tensor not in seen:
            seen.add(tensor)
            stream.tensors.append(tensor)

    for tensor in stream.tensors:
        op = tensor.producer
        if op and (table := table_of(op)):
            stream.tables.append(table)
        elif op and op.fused == "NONE" and (weights := matrix_of(op)):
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
            elif not (op.kind == "SHAPE" or is_row_statistic(op)) or op.outputs[0] in graph.outputs:
                stream.obstacles.append(op)
    return stream


def gain_of(model: Model, op: Operator) -> Vector | None:
    """Returns the gain that an operator multiplies each channel by, or None."""
    if op.kind not in ("MUL", "STABLEHLO_COMPOSITE") or (len(op.inputs), len(op.outputs)) != (2, 1):
        return None
    if op.kind != "MUL":
        return _composite_gain(model, op)
    if found := _vector(op):
        return Vector(op, found[0], found[1].ravel(), np.ones_like(found[1]))
    return None


def _vector(op: Operator, given: Mapping[Tensor, Array] = {}) -> tuple[int, Array] | None:
    """Returns the position and values of a constant operand with one value for each channel."""
    for position, tensor in enumerate(op.operands):
        other, value = op.operands[1 - position], value_of(tensor, given)
        if value is not None and other.shape[-1:] == value.shape[-1:] == (value.size,):
            is_wanted = (
                op.fused == "NONE" and value.size >= _LEAST_WIDTH and value_of(other) is None
            )
            return (position, value) if is_wanted else None
    return None


def _composite_gain(model: Model, op: Operator) -> Vector | None:
    """Returns the gain of a composite that commutes with rotations, but for a last MUL by it."""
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
            elif moves_rows(op) or (shift is None and _scales_rows(op, tensor)):
                after += op.outputs
            elif op.kind != "SHAPE":
                return Norm(gain, None, tensors[:1], [])
    if any(tensor in graph.outputs for tensor in (*tensors, *after)):
        return Norm(gain, None, tensors[:1], [])
    return Norm(gain, shift, tensors + after[1:], layers)


def _scales_rows(op: Operator, tensor: Tensor) -> bool:
    """Whether it gives each row of the tensor one factor, as a mask for padding does."""
    return op.kind in ("MUL", "DIV") and carried(op, tensor.shape[-1]) == [tensor]


def matrix_of(op: Operator) -> Weights | None:
    """Returns the weights of a matrix product; None for a convolution or any other operator."""
    return layer_weights(op) if op.option("stride_w") is None else None


def table_of(op: Operator) -> Weights | None:
    """Returns the table whose rows an operator looks up, or None."""
    for table in weights_of(op):
        if table.is_lookup and table.tensor.is_float and len(table.tensor.shape) == 2:
            is_rows = table.axis == 0 and op.kind in ("EMBEDDING_LOOKUP", "GATHER")
            is_rows |= op.kind == "GATHER_ND" and op.operands[1].shape[-1:] == (1,)
            return table if is_rows and not op.option("batch_dims") else None
    return None


def value_of(tensor: Tensor, given: Mapping[Tensor, Array] = {}) -> Array | None:
    """Returns the values of a constant, or of a sum of constants such as 1 + gain, or None."""
    if tensor in given or (tensor.is_constant and tensor.is_float and not tensor.sparsity):
        return given[tensor] if tensor in given else tensor.stored()
    op = tensor.producer
    if op is None or op.kind not in ("ADD", *_RESHAPES) or tensor.shape[-1:] != (tensor.size,):
        return None
    terms = op.operands if op.kind == "ADD" else op.operands[:1]
    # A stream of one token is a long chain of sums of this shape, and none has a constant term.
    if len(terms) > 1 and not any(term.is_constant for term in terms):
        return None
    total = np.zeros((), np.float32)
    for term in terms:
        if (value := value_of(term, given)) is None or op.fused != "NONE":
            return None
        total = total + value.ravel()
    return total.reshape(tensor.shape)


def carried(op: Operator, width: int) -> list[Tensor]:
    """Returns the operands whose rotation rotates the output; none if the operator blocks it."""
    if op.fused != "NONE" or [t.shape[-1:] for t in op.outputs] != [(width,)]:
        return []
    wide = [t for t in op.operands if t.is_float and t.shape[-1:] == (width,)]
    if op.kind in ("ADD", "SUB"):
        return wide
    if op.kind == "MUL":
        return wide if len(wide) == 1 else []
    return wide if wide == op.operands[:1] and (op.kind == "DIV" or moves_rows(op)) else []


def moves_rows(op: Operator) -> bool:
    """Whether the operator only selects or rearranges whole rows."""
    if op.kind not in (*_RESHAPES, "SLICE", "STRIDED_SLICE", "GATHER", "TRANSPOSE"):
        return False
    source, last, rank = op.operands[0], op.operands[-1], len(op.operands[0].shape)
    if not rank or source.shape[-1:] != op.outputs[0].shape[-1:]:
        return False
    if op.kind == "GATHER":
        return bool(op.option("axis", 0) % rank < rank - 1)
    if op.kind == "TRANSPOSE":
        return last.is_constant and last.stored()[-1] % rank == rank - 1
    if op.kind == "STRIDED_SLICE":
        is_odd = op.option("ellipsis_mask") or op.option("new_axis_mask")
        is_shrunk = op.option("shrink_axis_mask", 0) >> rank - 1
        return last.is_constant and bool((last.stored() > 0).all()) and not (is_odd or is_shrunk)
    return True
