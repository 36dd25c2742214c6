"""Moves a factor for each channel between layers, without changing the model's function.

Dividing a channel where it is written and multiplying it where it is read changes nothing, as long
as every operator in between treats channels separately and f(a x) = a f(x) for a > 0.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ptq.plugin import (
    Array,
    Model,
    ModelEditor,
    Operator,
    Options,
    Subgraph,
    Tensor,
    Weights,
    bias_of,
    spec_of,
    weights_of,
)

_HOMOGENEOUS = (
    *("RELU", "LEAKY_RELU", "PRELU", "ABS", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"),
    *("RESIZE_NEAREST_NEIGHBOR", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "PAD", "MEAN", "SUM"),
)


@dataclass(eq=False)
class ChannelGroup:
    """Tensors whose channels, along the last axis, can only be rescaled together."""

    editor: ModelEditor
    tensors: list[Tensor]
    writers: list[Operator] = field(default_factory=list)
    """Writers and readers are layers, or MULs by a constant."""
    readers: list[Operator] = field(default_factory=list)

    def divide(self, factors: Array) -> None:
        """Divides the channels by the factors in the writers, and undoes that in the readers."""
        factors = factors.astype(np.float32)
        for op in self.writers:
            if weights := layer_weights(op):
                rank = len(weights.tensor.shape)
                shape = [-1 if axis == weights.axis else 1 for axis in range(rank)]
                self._multiply(op, weights.position, 1 / factors.reshape(shape))
                self._multiply(op, spec_of(op).bias, 1 / factors)
            else:
                self._multiply(op, constant_position(op), 1 / factors)
        for op in self.readers:
            if weights := layer_weights(op):
                self._multiply(op, weights.position, _spread(factors, weights), factors)
            else:
                self._multiply(op, constant_position(op), factors)

    def _multiply(
        self, op: Operator, position: int | None, factors: Array, source: Array | None = None
    ) -> None:
        """Multiplies a constant operand. If `factors` is broadcast, `source` is its short form."""
        if position is not None and op.input(position):
            key = factors.shape, (factors if source is None else source).tobytes()
            self.editor.change(op, position, key, lambda values: values * factors)

    @property
    def reading_weights(self) -> list[Weights]:
        """The weights of the readers, each matrix once."""
        return list(
            {w.tensor.buffer: w for op in self.readers if (w := layer_weights(op))}.values()
        )


class ChannelGroups:
    """Finds the channel groups of a model, and remembers them.

    Layers in several signatures that share their weights are twins, and always change together.
    """

    def __init__(self, model: Model, pinned: Collection[Tensor]) -> None:
        self._editor, self._keep = ModelEditor(model), set(pinned)
        self._outputs = {tensor for graph in model.subgraphs for tensor in graph.outputs}
        self._known: dict[Tensor, ChannelGroup | None] = {}
        self._twins: dict[Operator, list[Operator]] = {}
        for op in model.operators:
            for tensor in (t for t in op.operands if t.is_constant and len(t.shape) > 1):
                if len(readers := self._editor.readers(tensor)) > 1:
                    if self._are_twins(readers, tensor):
                        self._twins[op] = readers
                    else:  # A changed copy for each reader would take room.
                        self._keep.add(tensor)

    def _are_twins(self, ops: list[Operator], tensor: Tensor) -> bool:
        if len({self._editor.editors[op] for op in ops}) < len(ops):
            return False
        views = {w and (w.tensor.buffer, w.tensor.shape, w.axis) for w in map(layer_weights, ops)}
        return len(views) == 1 and any(view and view[0] is tensor.buffer for view in views)

    def twins(self, layer: Operator) -> list[Operator]:
        """Returns the layer and its twins."""
        return self._twins.get(layer, [layer])

    def layer_inputs(self, graph: Subgraph) -> dict[Tensor, list[Operator]]:
        """Maps each tensor to the layers that read it and whose weights may change.

        Of twins, only the first is listed.
        """
        found: dict[Tensor, list[Operator]] = {}
        for op in graph.operators:
            weights = layer_weights(op) if self.twins(op)[0] is op else None
            if weights and weights.input and weights.tensor not in self._keep:
                found.setdefault(weights.input, []).append(op)
        return found

    def of(self, tensor: Tensor) -> ChannelGroup | None:
        """Returns the group of a tensor, or None if something in it cannot be rescaled."""
        if tensor not in self._known:
            group = ChannelGroup(self._editor, [tensor])
            found = group if self._grow(group) else None
            for member in group.tensors:
                # A failed walk may have stopped at a tensor of another width, in another group.
                if found or member.shape[-1:] == tensor.shape[-1:]:
                    self._known.setdefault(member, found)
        return self._known[tensor]

    def products_before(self, layers: list[Operator]) -> ChannelGroup:
        """Inserts a MUL by ones before the layers, and returns the group between the two."""
        readers: dict[Tensor, list[Operator]] = {}
        for twin in (twin for layer in layers for twin in self.twins(layer)):
            readers.setdefault(input_of(twin), []).append(twin)
        group = ChannelGroup(self._editor, [])
        for tensor, ops in readers.items():
            product = _product(tensor, tensor.like(f"{tensor.name}_rescaled", tensor.form))
            self._editor.insert_before(ops, product)
            if known := self._known.get(tensor):
                known.readers = [*(op for op in known.readers if op not in ops), product]
            group.tensors += product.outputs
            group.writers.append(product)
            group.readers += ops
        return group

    def products_after(self, layer: Operator) -> ChannelGroup:
        """Inserts a MUL by ones after the layer, and returns the group between the two."""
        group = ChannelGroup(self._editor, [], self.twins(layer)[:])
        for twin in group.writers:
            tensor = twin.outputs[0]
            group.tensors.append(tensor.like(f"{tensor.name}_rescaled", tensor.form))
            group.readers.append(_product(group.tensors[-1], tensor))
            self._editor.insert_after(twin, group.readers[-1])
        return group

    def _grow(self, group: ChannelGroup) -> bool:
        """Grows a group from its first tensor. Returns False if it cannot be rescaled."""
        seen, keep, channels = set(group.tensors), self._keep, group.tensors[0].shape[-1:]
        for member in group.tensors:
            if member in self._known or member in keep or member in self._outputs:
                return False
            if member.producer is None or member.is_constant:
                return False
            if member.shape[-1:] != channels or not member.is_float:
                return False
            neighbours = [(member.producer, True), *((op, False) for op in member.readers)]
            for op, is_writer in neighbours:
                if any(operand in keep for operand in op.operands if operand.is_constant):
                    return False
                if self._absorbs(op):
                    if is_writer and not is_linear(op):
                        return False
                    (group.writers if is_writer else group.readers).append(op)
                    twins = [twin for twin in self.twins(op) if twin is not op]
                    joined = [twin.outputs[0] if is_writer else input_of(twin) for twin in twins]
                elif member not in (joined := self._carried(op, member)):
                    return False
                new = [t for t in dict.fromkeys(joined) if t not in seen]
                group.tensors += new
                seen.update(new)
        return True

    def _absorbs(self, op: Operator) -> bool:
        """Whether the operator has a constant that takes up a factor."""
        return bool(layer_weights(op)) or constant_position(op) is not None

    def _carried(self, op: Operator, member: Tensor) -> list[Tensor]:
        """The operator's tensors that take the factors of `member`."""
        return carried(op)


def _product(source: Tensor, result: Tensor) -> Operator:
    ones = Tensor.constant(f"{result.name}_factors", np.ones(source.shape[-1], np.float32))
    return Operator("MUL", [source, ones], [result], Options("MulOptions"))


def _spread(factors: Array, weights: Weights) -> Array:
    """Repeats the factors of the input channels, to give one for each weight."""
    patches = weights.patches
    assert patches is not None
    row = np.tile(factors.reshape(patches.groups, 1, -1), patches.width // patches.depth)
    shape = patches.groups, weights.channels // patches.groups, patches.width
    return weights.from_matrix(np.broadcast_to(row, shape))


def layer_weights(op: Operator) -> Weights | None:
    """Returns the float weights of a layer with channels along the last axis, or None."""
    weights = next(iter(weights_of(op)), None)
    if weights is None or not weights.tensor.is_float or weights.tensor.sparsity:
        return None
    patches, data = weights.patches, weights.input
    if patches is None or data is None or data.is_constant or patches.channels_first:
        return None
    bias = bias_of(op)
    is_channels_last = data.shape[-1:] == (patches.groups * patches.depth,)
    is_plain = is_channels_last and (not bias or bias.is_constant)
    return weights if is_plain and op.outputs[0].shape[-1:] == (weights.channels,) else None


def by_input_channel(weights: Weights) -> Array:
    """Returns the weights' magnitudes as [groups, outputs, taps, input channels]."""
    assert weights.patches is not None
    matrix = np.abs(weights.matrix(weights.tensor.stored()))
    return matrix.reshape(*matrix.shape[:2], -1, weights.patches.depth)


def exact_in_int8(factors: Array) -> Array:
    """Returns the nearest positive factors that an int8 constant holds exactly."""
    step = factors.max() / 255
    return np.asarray(np.maximum(np.rint(factors / step), 1) * step)


def is_linear(op: Operator) -> bool:
    """Whether the fused activation commutes with a positive factor."""
    return op.fused in ("NONE", "RELU")


def input_of(layer: Operator) -> Tensor:
    [weights] = weights_of(layer)
    assert weights.input is not None
    return weights.input


def carried(op: Operator) -> list[Tensor]:
    """Returns the operator's tensors that must be rescaled together; none if it blocks a factor."""
    if not is_linear(op):
        return []
    if op.kind in ("ADD", "SUB"):
        return op.operands + op.outputs
    if op.kind == "MUL" and len({*op.operands}) == 2:
        # A product follows either factor. In a gate, the one straight from a layer is the free one.
        from_layer = [t for t in op.operands if t.producer and layer_weights(t.producer)]
        return from_layer[-1:] + op.outputs if from_layer else []
    # A tensor that is also the slope of its PRELU would get the factor twice.
    if op.kind not in _HOMOGENEOUS or not op.operands[0].shape or op.operands[0] in op.operands[1:]:
        return []
    if op.kind in ("MEAN", "SUM"):
        axes, rank = op.operands[1], len(op.operands[0].shape)
        if not axes.is_constant or rank - 1 in axes.stored().ravel() % rank:
            return []
    if op.kind == "PAD" and not (
        op.operands[1].is_constant and not op.operands[1].stored()[-1].any()
    ):
        return []
    return [op.operands[0], op.outputs[0]]


def constant_position(op: Operator) -> int | None:
    """Returns the position of the constant operand of a MUL, if it has exactly one."""
    found = [at for at, tensor in enumerate(op.operands) if tensor.is_constant and tensor.is_float]
    if op.kind != "MUL" or len(found) != 1:
        return None
    return found[0] if op.operands[1 - found[0]].shape[-1:] == op.outputs[0].shape[-1:] else None
