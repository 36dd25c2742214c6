"""Spreads outliers over all channels with orthogonal matrices, like QuaRot (Ashkboos et al., 2024).

A norm without its gain commutes with a rotation Q. So the gains move into the next layers, every
layer that writes the residual stream writes it times Q, and every reader undoes that, all in their
weights. The inputs of the writers, attention's heads and the feed-forward's hidden values, get a
Hadamard transform in blocks at run time. That leaves KV caches as they were.

Where the stream cannot be rotated, as in Gemma and BERT, whose blocks end with a gain, the readers'
inputs get Hadamard blocks too. That is about as exact, and takes twice as many added operators.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ptq.plugin import (
    Array,
    Model,
    ModelEditor,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Rewrite,
    Tensor,
    Weights,
    find_roles,
    spec_of,
)

from .channels import layer_weights
from .residual import Norm, Stream, gain_of, residual_streams, stream_of, value_of

_Way = Literal["fold", "bridge", "leave"]
"""Where a norm's gain goes: into the next layers' weights (fold), or into a new matrix product
whose output is rotated (bridge) or not rotated (leave)."""
_WITHOUT_BIAS = 6
"""The first version of FULLY_CONNECTED in which the bias is optional."""
_NORMALIZED = "its sums are normalized"


@dataclass(frozen=True)
class Rotate(Pass):
    block: int = 32
    """The size of the Hadamard transforms at run time."""

    is_optional = True

    def __post_init__(self) -> None:
        if not 2 <= self.block <= 1024 or self.block.bit_count() != 1:
            raise ValueError(f"block is a power of two up to 1024, so it cannot be {self.block}")

    def run(self, model: Model, context: PassContext) -> Rewrite | str:
        streams = residual_streams(model)
        layers = [
            weights for stream in streams for weights in stream.weights
        ] or _transformer_layers(model)
        if not layers:
            return "rotate: did nothing, since the model has no transformer blocks."
        if not any(context.runs_as_asked(w.op) for w in layers if w.input):
            return f"rotate: did nothing, since {context.target.name} runs no layer as asked."
        editor, original = ModelEditor(model), set(model.operators)
        ways = _gain_ways(streams, editor)
        why = _refusal(model, streams, ways, editor, context.pinned) if streams else _NORMALIZED
        wanted = [weights for stream in streams for weights in _writers(model, stream)]
        wanted += layers if why else []
        in_blocks = self._possible(wanted, editor, context.pinned)
        if why and not in_blocks:
            return f"rotate: did nothing, since {why}."
        if not why:
            matrices = {width: _rotation(width) for width in {stream.width for stream in streams}}
            for stream in streams:
                _rotate(stream, ways, matrices[stream.width], editor)
        _rotate_blocks(in_blocks, _hadamard(self.block), editor)
        count = len({weights.tensor.buffer for weights in in_blocks})
        done = f"the inputs of {count} layers in blocks of {self.block}"
        done = f"{done}; not the stream, since {why}" if why else f"the residual stream, and {done}"
        added = (op for op in model.operators if op not in original)
        in_float = [
            op for op in added if op.kind == "FULLY_CONNECTED" and context.target.check(op).runs
        ]
        return Rewrite(f"rotate: rotated {done}.", in_float)

    def _possible(
        self, wanted: list[Weights], editor: ModelEditor, pinned: Collection[Tensor]
    ) -> list[Weights]:
        """Returns the layers that can be rotated in blocks, and the tables that they share."""
        found = {w.op: w for w in wanted if w.tensor not in pinned and self._fits(w)}
        possible = []
        for weights in found.values():
            sharers = [found.get(op) for op in editor.readers(weights.tensor)]
            if all(sharers) and any(each and each.input for each in sharers):
                possible.append(weights)
        return possible

    def _fits(self, weights: Weights) -> bool:
        """Whether a layer's input, or the rows that a lookup gives, can be cut into blocks."""
        tensor = weights.input or weights.op.outputs[0]
        return tensor.shape[-1] % self.block == 0 and tensor.open_shape.count(-1) < 2


def _transformer_layers(model: Model) -> list[Weights]:
    """Returns the matrices of a transformer's attention and feed-forward layers."""
    ops = (op for op, role in find_roles(model).items() if role in ("attention", "feed_forward"))
    return [w for op in ops if op.kind == "FULLY_CONNECTED" and (w := layer_weights(op))]


def _rotate_blocks(found: list[Weights], blocks: Array, editor: ModelEditor) -> None:
    """Rotates the layers' inputs at run time, and turns back the rows of a shared table."""
    for weights in found:
        _change_rows(editor, weights, "blocks", lambda w: w.reshape(-1, len(blocks)) @ blocks)
    readers: dict[Tensor, list[Operator]] = {}
    for weights in found:
        if weights.input:
            readers.setdefault(weights.op.operands[0], []).append(weights.op)
    for source, ops in readers.items():
        _multiply_before(editor, ops, source, blocks)
    for weights in found:
        if weights.is_lookup:
            _multiply_after(editor, weights.op, blocks.T)


def _writers(model: Model, stream: Stream) -> list[Weights]:
    """Returns the layers that write the stream, directly or through a norm."""
    found = stream.writers[:]
    for source in stream.sources:
        if source.producer and (gain := gain_of(model, source.producer)):
            found += stream_of(model, stream.graph, gain.op.operands[1 - gain.position]).writers
    return found


def _rotate(stream: Stream, ways: dict[Operator, _Way], q: Array, editor: ModelEditor) -> None:
    for weights in stream.tables + stream.readers:
        _change_rows(editor, weights, "reads", lambda w: w @ q)
    for norm in stream.norms:
        _move_gain(norm, ways[norm.gain.op], q, editor)
    for weights in stream.writers:
        _change_matrix(editor, weights, "writes", lambda w: q.T @ w)
        _rotate_constant(editor, weights.op, spec_of(weights.op).bias, q)
    for op, position in stream.constants:
        _rotate_constant(editor, op, position, q)
    for source in stream.sources:
        _multiply_before(editor, source.readers[:], source, q)


def _move_gain(norm: Norm, way: _Way, q: Array, editor: ModelEditor) -> None:
    gain, shift = norm.gain, norm.shift
    editor.set(gain.op, gain.position, gain.neutral)
    scaled = gain.values[:, None] * q
    if way == "leave":
        _multiply_after(editor, gain.op, scaled.T)
    elif way == "bridge":
        _multiply_after(editor, gain.op, q.T @ scaled)
        if shift:
            _rotate_constant(editor, shift.op, shift.position, q)
        for weights in norm.layers:
            _change_rows(editor, weights, "reads", lambda w: w @ q)
    else:
        for weights in norm.layers:
            if shift:
                matrix = weights.matrix(weights.tensor.stored())[0]
                _add_to_bias(editor, weights.op, matrix @ shift.values)
            _change_rows(editor, weights, gain.values.tobytes(), lambda w: w @ scaled)
        if shift:
            editor.set(shift.op, shift.position, shift.neutral)


def _gain_ways(streams: list[Stream], editor: ModelEditor) -> dict[Operator, _Way]:
    """Chooses how to remove each gain. Shared weights, such as a tied table, must stay equal."""
    gains = {w.op: b"" for stream in streams for w in stream.tables + stream.readers}
    norms = [norm for stream in streams for norm in stream.norms]
    gains |= {w.op: norm.gain.values.tobytes() for norm in norms for w in norm.layers}
    ways: dict[Operator, _Way] = {}
    for norm in norms:
        found = {gains.get(op) for weights in norm.layers for op in editor.readers(weights.tensor)}
        lacks_bias = norm.shift and any(spec_of(w.op).bias is None for w in norm.layers)
        way: _Way = "fold" if len(found) == 1 and not lacks_bias else "bridge"
        ways[norm.gain.op] = "leave" if None in found or not found else way
    return ways


def _refusal(
    model: Model,
    streams: list[Stream],
    ways: dict[Operator, _Way],
    editor: ModelEditor,
    pinned: Collection[Tensor],
) -> str | None:
    """Returns why the streams cannot be rotated without slow operators or copies, or None."""
    roles: dict[Operator, object] = {}
    for stream in streams:
        if any(weights.tensor in pinned for weights in stream.weights):
            return "weights that were rounded already keep their integers"
        if stream.obstacles:
            return f"{stream.obstacles[0]} reads the residual stream channel by channel"
        if len(stream.sources) > 1 and _writers(model, stream) != stream.writers:
            return "its blocks end with a norm"
        if len(stream.sources) > 1:
            return f"the residual stream takes {stream.sources[-1]}, which no layer writes"
        if sum(ways[norm.gain.op] != "fold" for norm in stream.norms) > 1:
            return "the gains of several norms cannot move into the layers after them"
        if any(tensor in stream.graph.outputs for tensor in stream.tensors):
            return "the residual stream is an output"
        changed = stream.tensors + [tensor for norm in stream.norms for tensor in norm.tensors]
        if any(tensor in pinned for tensor in changed):
            return "the recipe states a range in the residual stream"
        roles |= {w.op: b"" for w in stream.tables + stream.readers}
        for norm in stream.norms:
            if (way := ways[norm.gain.op]) != "leave":
                gain = norm.gain.values.tobytes() if way == "fold" else b""
                roles |= {w.op: gain for w in norm.layers}
        roles |= {w.op: ("writes", roles.get(w.op)) for w in stream.writers}
    for weights in (weights for stream in streams for weights in stream.weights):
        if len({roles.get(op) for op in editor.readers(weights.tensor)}) > 1:
            return f"{weights.tensor} is shared by layers that would need different rotations"
    return None


def _rotation(width: int) -> Array:
    """Returns an orthogonal matrix that mixes all channels, and maps the row of ones to itself."""
    angles = 2 * np.pi / width * (np.outer(np.arange(width), np.arange(width)) % width)
    hartley = _signs(width) * (np.cos(angles) + np.sin(angles)) / np.sqrt(width)
    mirror = hartley.sum(0) - 1
    reflected = hartley - np.outer(hartley @ mirror, mirror * (2 / (mirror @ mirror)))
    return np.asarray(reflected, np.float32)


def _hadamard(size: int) -> Array:
    from scipy.linalg import hadamard as sylvester

    return np.asarray(_signs(size) * sylvester(size) / np.sqrt(size), np.float32)


def _signs(count: int) -> Array:
    return np.where(np.random.default_rng(0).random((count, 1)) < 0.5, -1, 1)


def _change_matrix(
    editor: ModelEditor, weights: Weights, key: Hashable, how: Callable[[Array], Array]
) -> None:
    """Replaces weights by `how(matrix)`, where both matrices are [outputs, inputs]."""

    def changed(values: Array) -> Array:
        return weights.from_matrix(how(weights.matrix(values)[0])[None])

    editor.change(weights.op, weights.position, (weights.axis, key), changed)


def _change_rows(
    editor: ModelEditor, weights: Weights, key: Hashable, how: Callable[[Array], Array]
) -> None:
    """The same, for a change to each row by itself. A large table is then never held in memory."""
    if weights.axis == 0:
        editor.change_rows(weights.op, weights.position, key, how)
    else:
        _change_matrix(editor, weights, key, how)


def _rotate_constant(
    editor: ModelEditor, op: Operator, position: int | None, matrix: Array
) -> None:
    if position is not None and (tensor := op.input(position)):
        values = value_of(tensor)
        assert values is not None
        editor.set(op, position, values @ matrix)


def _add_to_bias(editor: ModelEditor, op: Operator, values: Array) -> None:
    position = spec_of(op).bias
    assert position is not None
    editor.set(op, position, values + (old.stored() if (old := op.input(position)) else 0))


def _multiply_after(editor: ModelEditor, op: Operator, matrix: Array) -> None:
    """Inserts a product of the operator's output with the matrix."""
    result = op.outputs[0]
    source = result.like(f"{result.name}_rotated", result.form)
    editor.insert_after(op, *_times(editor, op, source, result, matrix))


def _multiply_before(
    editor: ModelEditor, readers: list[Operator], source: Tensor, matrix: Array
) -> None:
    """Makes the readers read `source` times the matrix."""
    result = source.like(f"{source.name}_rotated", source.form)
    editor.insert_before(readers, *_times(editor, readers[0], source, result, matrix))


def _times(
    editor: ModelEditor, served: Operator, source: Tensor, result: Tensor, matrix: Array
) -> list[Operator]:
    """Returns the operators for `result = source @ matrix`. A small matrix acts on blocks."""
    new, size = OpBuilder(served), len(matrix)
    if size == source.shape[-1]:
        _product(editor, new, source, result, matrix)
    else:
        signature = (-1, size) if -1 in source.open_shape else None
        rows = Tensor(
            f"{source.name}_blocks", (source.size // size, size), shape_signature=signature
        )
        mixed = rows.like(f"{result.name}_blocks", rows.form)
        _product(editor, new, new.reshape_into(source, rows), mixed, matrix)
        new.reshape_into(mixed, result)
    return new.ops


def _product(
    editor: ModelEditor, new: OpBuilder, source: Tensor, result: Tensor, matrix: Array
) -> None:
    weights = editor.constant(f"{result.name}_matrix", matrix.tobytes(), lambda: matrix.T)
    options = Options("FullyConnectedOptions", keep_num_dims=len(source.shape) != 2)
    new.add("FULLY_CONNECTED", source, weights, None, options=options, result=result)
    new.ops[-1].version = _WITHOUT_BIAS
