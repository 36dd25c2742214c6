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
    Editor,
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
_SUMS = ("ADD", "SUB")


@dataclass(eq=False)
class Flow:
    """Tensors whose channels, along the last axis, can only be rescaled together."""

    editor: Editor
    tensors: list[Tensor]
    writers: list[Operator] = field(default_factory=list)
    """Layers, and products with a constant."""
    readers: list[Operator] = field(default_factory=list)

    def divide(self, factors: Array) -> None:
        factors = factors.astype(np.float32)
        for op in self.writers:
            if weights := layer_weights(op):
                shape = [
                    -1 if axis == weights.axis else 1 for axis in range(len(weights.tensor.shape))
                ]
                self._multiply(op, weights.position, 1 / factors.reshape(shape))
                self._multiply(op, spec_of(op).bias, 1 / factors)
            else:
                self._multiply(op, _constant_position(op), 1 / factors)
        for op in self.readers:
            if weights := layer_weights(op):
                by_input = np.broadcast_to(_spread(factors, weights), _matrix_shape(weights))
                self._multiply(op, weights.position, weights.from_matrix(by_input))
            else:
                self._multiply(op, _constant_position(op), factors)

    def _multiply(self, op: Operator, position: int | None, factors: Array) -> None:
        """Gives the operator its own changed copy, since others may share the constant."""
        if position is not None and (old := op.input(position)):
            self.editor.set_input(op, position, Tensor.constant(old.name, old.stored() * factors))

    @property
    def reading_weights(self) -> list[Weights]:
        return [weights for op in self.readers if (weights := layer_weights(op))]


def layer_weights(op: Operator) -> Weights | None:
    """The weights of a layer that reads and writes channels along the last axis."""
    weights = next(iter(weights_of(op)), None)
    if weights is None or not weights.tensor.is_float or weights.tensor.sparsity:
        return None
    patches, data = weights.patches, weights.input
    if patches is None or data is None or data.is_constant or patches.channels_first:
        return None
    bias = bias_of(op)
    is_plain = data.shape[-1:] == (patches.groups * patches.depth,) and (
        not bias or bias.is_constant
    )
    return weights if is_plain and op.outputs[0].shape[-1:] == (weights.channels,) else None


def by_input_channel(weights: Weights) -> Array:
    """The magnitudes as [groups, outputs, taps, input channels]."""
    assert weights.patches is not None
    matrix = np.abs(weights.matrix(weights.tensor.stored()))
    return matrix.reshape(*matrix.shape[:2], -1, weights.patches.depth)


def on_grid(factors: Array) -> Array:
    """The nearest positive factors that an int8 constant holds exactly."""
    step = factors.max() / 255
    return np.asarray(np.maximum(np.rint(factors / step), 1) * step)


class Flows:
    """Finds the flows of one subgraph. It walks each only once, however many layers read it."""

    def __init__(self, graph: Subgraph, keep: Collection[Tensor]) -> None:
        self._editor, self._keep, self._outputs = Editor(graph), keep, set(graph.outputs)
        self._known: dict[Tensor, Flow | None] = {}

    def layer_inputs(self) -> dict[Tensor, list[Operator]]:
        """Each tensor that is read by layers whose weights may change, with those layers."""
        found: dict[Tensor, list[Operator]] = {}
        for op in self._editor.graph.operators:
            weights = layer_weights(op)
            if weights and weights.input and weights.tensor not in self._keep:
                found.setdefault(weights.input, []).append(op)
        return found

    def of(self, tensor: Tensor) -> Flow | None:
        """All that must be rescaled with `tensor`; None if something there cannot be."""
        if tensor not in self._known:
            flow = Flow(self._editor, [tensor])
            found = flow if self._fills(flow) else None
            for member in flow.tensors:
                # What has other channels is where a walk failed, and may be in a flow of its own.
                if found or member.shape[-1:] == tensor.shape[-1:]:
                    self._known.setdefault(member, found)
        return self._known[tensor]

    def product_before(self, layers: list[Operator], tensor: Tensor) -> Flow:
        """Puts a MUL by ones between a tensor and some of its readers, to take the factors."""
        product = _product(tensor, scaled := tensor.like(f"{tensor.name}_rescaled", tensor.form))
        self._editor.insert_before(layers[0], product)
        for layer in layers:
            self._editor.set_input(layer, layer.inputs.index(tensor), scaled)
        if flow := self._known.get(tensor):
            flow.readers = [*(op for op in flow.readers if op not in layers), product]
        return Flow(self._editor, [scaled], [product], layers)

    def product_after(self, layer: Operator) -> Flow:
        tensor = layer.outputs[0]
        self._editor.set_output(
            layer, 0, scaled := tensor.like(f"{tensor.name}_rescaled", tensor.form)
        )
        self._editor.insert_after(layer, product := _product(scaled, tensor))
        return Flow(self._editor, [scaled], [layer], [product])

    def _fills(self, flow: Flow) -> bool:
        seen, keep, channels = set(flow.tensors), self._keep, flow.tensors[0].shape[-1:]
        for member in flow.tensors:
            if member in self._known or member in keep or member in self._outputs:
                return False
            if member.producer is None or member.is_constant:
                return False
            if member.shape[-1:] != channels or not member.is_float:
                return False
            ends = [(member.producer, flow.writers), *((op, flow.readers) for op in member.readers)]
            for op, ends_here in ends:
                if any(operand in keep for operand in op.operands if operand.is_constant):
                    return False
                if layer_weights(op) or _constant_position(op) is not None:
                    if ends_here is flow.writers and not is_linear(op):
                        return False
                    ends_here.append(op)
                elif member not in (carried := _carried(op)):
                    return False
                else:
                    new = [t for t in dict.fromkeys(carried) if t not in seen]
                    flow.tensors += new
                    seen.update(new)
        return True


def is_linear(op: Operator) -> bool:
    """Whether its fused activation lets a positive factor through."""
    return op.option("fused_activation_function", "NONE") in ("NONE", "RELU")


def _product(source: Tensor, result: Tensor) -> Operator:
    ones = Tensor.constant(f"{result.name}_factors", np.ones(source.shape[-1], np.float32))
    return Operator("MUL", [source, ones], [result], Options("MulOptions"))


def _carried(op: Operator) -> list[Tensor]:
    """The tensors that a factor passes through together."""
    if not is_linear(op):
        return []
    if op.kind in _SUMS:
        return op.operands + op.outputs
    if op.kind == "MUL" and len({*op.operands}) == 2:
        # A product follows either factor. In a gate, the one straight from a layer is the free one.
        from_layer = [t for t in op.operands if t.producer and layer_weights(t.producer)]
        return from_layer[-1:] + op.outputs if from_layer else []
    # As a slope too, a tensor would take its factor twice.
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


def _constant_position(op: Operator) -> int | None:
    """Of a MUL's one constant."""
    found = [at for at, tensor in enumerate(op.operands) if tensor.is_constant and tensor.is_float]
    if op.kind != "MUL" or len(found) != 1:
        return None
    return found[0] if op.operands[1 - found[0]].shape[-1:] == op.outputs[0].shape[-1:] else None


def _matrix_shape(weights: Weights) -> tuple[int, int, int]:
    patches = weights.patches
    assert patches is not None
    return patches.groups, weights.channels // patches.groups, patches.width


def _spread(factors: Array, weights: Weights) -> Array:
    """A factor for each input channel, as one for each column of the matrix."""
    patches = weights.patches
    assert patches is not None
    return np.tile(factors.reshape(patches.groups, 1, -1), patches.width // patches.depth)
