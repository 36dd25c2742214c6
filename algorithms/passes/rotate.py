"""Spreads outliers over all channels with orthogonal matrices, like QuaRot (Ashkboos et al., 2024).

A norm without its gain commutes with a rotation Q. So the gains move into the next layers, every
layer that writes the residual stream writes it times Q, and every reader undoes that, all in their
weights. The inputs of the writers, attention's heads and the feed-forward's hidden values, get a
Hadamard transform in blocks at run time. That leaves KV caches as they were.
"""

from __future__ import annotations

from dataclasses import dataclass

from ptq.plugin import Array, Model, Operator, Pass, PassContext, Rewrite, Tensor, Weights, spec_of

from ._foldable import Way, gain_ways, refusal
from ._residual import Norm, Stream, gain_of, residual_streams, stream_of
from ._rotations import Rotations, hadamard, rotation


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
        edits, blocks = Rotations(model), hadamard(self.block)
        found = {
            w.op: w for s in streams for w in _writers(model, s) if self._fits(w.op.operands[0])
        }
        writers = [w for w in found.values() if all(op in found for op in edits.readers(w.tensor))]
        ways = gain_ways(streams, edits)
        if why := refusal(streams, ways, edits, context.pinned):
            if not writers:
                return f"rotate: did nothing, since {why}."
        else:
            matrices = {width: rotation(width) for width in {stream.width for stream in streams}}
            for stream in streams:
                _rotate(stream, ways, matrices[stream.width], edits)
        for weights in writers:
            edits.multiply_before([weights.op], weights.op.operands[0], blocks)
            edits.change_matrix(weights, "blocks", lambda w: w.reshape(-1, self.block) @ blocks)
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


def _rotate(stream: Stream, ways: dict[Operator, Way], q: Array, edits: Rotations) -> None:
    for weights in stream.tables + stream.readers:
        edits.change_matrix(weights, "reads", lambda w: w @ q)
    for norm in stream.norms:
        _move_gain(norm, ways[norm.gain.op], q, edits)
    for weights in stream.writers:
        edits.change_matrix(weights, "writes", lambda w: q.T @ w)
        edits.rotate_constant(weights.op, spec_of(weights.op).bias, q)
    for op, position in stream.constants:
        edits.rotate_constant(op, position, q)
    for source in stream.sources:
        edits.multiply_before(source.readers[:], source, q)


def _move_gain(norm: Norm, way: Way, q: Array, edits: Rotations) -> None:
    gain, shift = norm.gain, norm.shift
    edits.set(gain.op, gain.position, gain.neutral)
    scaled = gain.values[:, None] * q
    if way == "leave":
        edits.multiply_after(gain.op, scaled.T)
    elif way == "bridge":
        edits.multiply_after(gain.op, q.T @ scaled)
        if shift:
            edits.rotate_constant(shift.op, shift.position, q)
        for weights in norm.layers:
            edits.change_matrix(weights, "reads", lambda w: w @ q)
    else:
        for weights in norm.layers:
            if shift:
                matrix = weights.matrix(weights.tensor.stored())[0]
                edits.add_to_bias(weights.op, matrix @ shift.values)
            edits.change_matrix(weights, gain.values.tobytes(), lambda w: w @ scaled)
        if shift:
            edits.set(shift.op, shift.position, shift.neutral)
