"""Spreads outliers over all channels with orthogonal matrices, like QuaRot (Ashkboos et al., 2024).

A norm without its gain commutes with a rotation Q. So the gains move into the next layers, every
layer that writes the residual stream writes it times Q, and every reader undoes that, all in their
weights. The inputs of the writers, attention's heads and the feed-forward's hidden values, get a
Hadamard transform in blocks at run time. That leaves KV caches as they were.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ptq.plugin import (
    Array,
    Buffer,
    Model,
    Operator,
    Pass,
    PassContext,
    Rewrite,
    Tensor,
    Weights,
    bias_of,
    spec_of,
)

from ._equivariant import value_of
from ._residual import Norm, Stream, gain_of, residual_streams, stream_of
from ._rotations import Edits, hadamard

Way = Literal["fold", "bridge", "leave"]
"""A gain goes into the next layers; or into a matrix that rotates again; or one that does not."""


@dataclass(frozen=True)
class Rotate(Pass):
    block: int = 32
    """The size of the Hadamard transforms at run time."""

    is_optional = True

    def __post_init__(self) -> None:
        if not 2 <= self.block <= 1024 or self.block.bit_count() != 1:
            raise ValueError(f"block is a power of two up to 1024, so it cannot be {self.block}")

    def run(self, model: Model, context: PassContext) -> Rewrite | str:
        if not (streams := residual_streams(model)):
            return "rotate: did nothing, since no residual stream is read through norms."
        readers: dict[Buffer | None, set[Operator]] = defaultdict(set)
        for op in model.operators:
            for tensor in op.operands:
                readers[tensor.buffer].add(op)
        writers = [weights for stream in streams for weights in _writers(model, stream)]
        writers = [w for w in writers if w.input and self._fits(w.input)]
        ops = {weights.op for weights in writers}
        writers = [w for w in writers if readers[w.tensor.buffer] <= ops]
        ways = _ways(streams, readers)
        why = _refusal(streams, ways, readers, context.pinned)
        if why and not writers:
            return f"rotate: did nothing, since {why}."
        edits, blocks = Edits(model), hadamard(self.block)
        for stream in () if why else streams:
            _rotate(stream, ways, edits)
        for weights in writers:
            edits.multiply_before([weights.op], weights.op.operands[0], blocks)
            edits.change(
                weights, "blocks", lambda w: (w.reshape(-1, self.block) @ blocks).reshape(w.shape)
            )
        count = len({weights.tensor.buffer for weights in writers})
        done = f"the inputs of {count} layers in blocks of {self.block}"
        done = f"only {done}, since {why}" if why else f"the residual stream, and {done}"
        in_float = [op for op in edits.products if context.target.check(op).runs]
        return Rewrite(f"rotate: rotated {done}.", in_float)

    def _fits(self, tensor: Tensor) -> bool:
        return tensor.shape[-1] % self.block == 0 and tensor.open_shape.count(-1) < 2


def _writers(model: Model, stream: Stream) -> list[Weights]:
    """With those that have a norm between them and the stream."""
    found = stream.writers[:]
    for source in stream.sources:
        if source.producer and (gain := gain_of(model, source.producer)):
            found += stream_of(model, stream.graph, gain.op.operands[1 - gain.position]).writers
    return found


def _ways(
    streams: list[Stream], readers: dict[Buffer | None, set[Operator]]
) -> dict[Operator, Way]:
    """For each gain. Weights that are shared, as by a table and the head, must stay the same."""
    gains = {w.op: b"" for stream in streams for w in stream.tables + stream.readers}
    norms = [norm for stream in streams for norm in stream.norms]
    gains |= {w.op: norm.gain.factors.tobytes() for norm in norms for w in norm.layers}
    ways: dict[Operator, Way] = {}
    for norm in norms:
        found = {gains.get(op) for weights in norm.layers for op in readers[weights.tensor.buffer]}
        lacks_bias = norm.shift and any(spec_of(w.op).bias is None for w in norm.layers)
        way: Way = "fold" if len(found) == 1 and not lacks_bias else "bridge"
        ways[norm.gain.op] = "leave" if None in found or not found else way
    return ways


def _refusal(
    streams: list[Stream],
    ways: dict[Operator, Way],
    readers: dict[Buffer | None, set[Operator]],
    pinned: Collection[Tensor],
) -> str | None:
    """Why the streams cannot be rotated, or only with slow operators or copies of weights."""
    roles: dict[Operator, object] = {}
    for stream in streams:
        if stream.obstacles:
            return f"{stream.obstacles[0]} reads the residual stream channel by channel"
        if len(stream.sources) > 1:
            return f"the residual stream takes {stream.sources[-1]}, which no layer writes"
        if sum(ways[norm.gain.op] != "fold" for norm in stream.norms) > 1:
            return "the gains of several norms cannot move into the layers after them"
        if any(tensor in stream.graph.outputs for tensor in stream.tensors):
            return "the residual stream is an output"
        if any(t in pinned for each in (stream, *stream.norms) for t in each.tensors):
            return "the recipe states a range in the residual stream"
        roles |= {w.op: b"" for w in stream.tables + stream.readers}
        for norm in stream.norms:
            if (way := ways[norm.gain.op]) != "leave":
                gain = norm.gain.factors.tobytes() if way == "fold" else b""
                roles |= {w.op: gain for w in norm.layers}
        roles |= {w.op: ("writes", roles.get(w.op)) for w in stream.writers}
    for weights in (weights for stream in streams for weights in stream.weights):
        if len({roles.get(op) for op in readers[weights.tensor.buffer]}) > 1:
            return f"{weights.tensor} serves several purposes"
    return None


def _rotate(stream: Stream, ways: dict[Operator, Way], edits: Edits) -> None:
    q = edits.rotation(stream.width)
    for weights in stream.tables + stream.readers:
        edits.change(weights, b"", lambda w: w @ q)
    for norm in stream.norms:
        _move_gain(norm, ways[norm.gain.op], q, edits)
    for weights in stream.writers:
        edits.change(weights, "writes", lambda w: q.T @ w)
        if bias_of(weights.op):
            edits.change_bias(weights.op, lambda b: b @ q)
    for op, position in stream.constants:
        edits.rotate_constant(op, position)
    for source in stream.sources:
        edits.multiply_before(source.readers[:], source, q)


def _move_gain(norm: Norm, way: Way, q: Array, edits: Edits) -> None:
    gain = norm.gain
    edits.set(gain.op, gain.position, gain.neutral)
    scaled = gain.factors[:, None] * q
    if way == "fold":
        for weights in norm.layers:
            if norm.shift:
                _take_shift(weights, norm.shift, edits)
            edits.change(weights, gain.factors.tobytes(), lambda w: w @ scaled)
        if norm.shift:
            op, position = norm.shift
            edits.set(op, position, np.zeros(op.operands[position].shape, np.float32))
    elif way == "bridge":
        edits.multiply_after(gain.op, q.T @ scaled)
        if norm.shift:
            edits.rotate_constant(*norm.shift)
        for weights in norm.layers:
            edits.change(weights, b"", lambda w: w @ q)
    else:
        edits.multiply_after(gain.op, scaled.T)


def _take_shift(weights: Weights, shift: tuple[Operator, int], edits: Edits) -> None:
    values = value_of(shift[0].operands[shift[1]])
    assert values is not None
    added = weights.matrix(weights.tensor.stored())[0] @ values.ravel()
    edits.change_bias(weights.op, lambda b: b + added)
