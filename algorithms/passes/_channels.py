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
    Operator,
    Options,
    Subgraph,
    Tensor,
    Weights,
    spec_of,
)

from ._edits import Edits
from ._layers import carried, constant_position, input_of, is_linear, layer_weights


@dataclass(eq=False)
class Flow:
    """Tensors whose channels, along the last axis, can only be rescaled together."""

    edits: Edits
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
                self._multiply(op, constant_position(op), 1 / factors)
        for op in self.readers:
            if weights := layer_weights(op):
                by_input = np.broadcast_to(_spread(factors, weights), _matrix_shape(weights))
                self._multiply(op, weights.position, weights.from_matrix(by_input), factors)
            else:
                self._multiply(op, constant_position(op), factors)

    def _multiply(
        self, op: Operator, position: int | None, factors: Array, source: Array | None = None
    ) -> None:
        """Where the factors are spread out to the size of the constant, `source` has each once."""
        if position is not None and op.input(position):
            key = factors.shape, (factors if source is None else source).tobytes()
            self.edits.change(op, position, key, lambda values: values * factors)

    @property
    def reading_weights(self) -> list[Weights]:
        """Each matrix once."""
        return list(
            {w.tensor.buffer: w for op in self.readers if (w := layer_weights(op))}.values()
        )


class Flows:
    """Finds the flows of a model. It walks each only once, however many layers read it.

    Layers in several signatures that share their weights are twins, and always change together.
    """

    def __init__(self, model: Model, pinned: Collection[Tensor]) -> None:
        self._edits, self._keep = Edits(model), set(pinned)
        self._outputs = {tensor for graph in model.subgraphs for tensor in graph.outputs}
        self._known: dict[Tensor, Flow | None] = {}
        self._twins: dict[Operator, list[Operator]] = {}
        for op in model.operators:
            for tensor in (t for t in op.operands if t.is_constant and len(t.shape) > 1):
                if len(readers := self._edits.readers(tensor)) > 1:
                    if self._are_twins(readers, tensor):
                        self._twins[op] = readers
                    else:  # A changed copy for each reader would take room.
                        self._keep.add(tensor)

    def _are_twins(self, ops: list[Operator], tensor: Tensor) -> bool:
        if len({self._edits.editors[op] for op in ops}) < len(ops):
            return False
        views = {w and (w.tensor.buffer, w.tensor.shape, w.axis) for w in map(layer_weights, ops)}
        return len(views) == 1 and any(view and view[0] is tensor.buffer for view in views)

    def twins(self, layer: Operator) -> list[Operator]:
        """With the layer itself."""
        return self._twins.get(layer, [layer])

    def layer_inputs(self, graph: Subgraph) -> dict[Tensor, list[Operator]]:
        """Each tensor that is read by layers whose weights may change, with those layers.

        Of twins, only the first is listed.
        """
        found: dict[Tensor, list[Operator]] = {}
        for op in graph.operators:
            weights = layer_weights(op) if self.twins(op)[0] is op else None
            if weights and weights.input and weights.tensor not in self._keep:
                found.setdefault(weights.input, []).append(op)
        return found

    def of(self, tensor: Tensor) -> Flow | None:
        """All that must be rescaled with `tensor`; None if something there cannot be."""
        if tensor not in self._known:
            flow = Flow(self._edits, [tensor])
            found = flow if self._fills(flow) else None
            for member in flow.tensors:
                # What has other channels is where a walk failed, and may be in a flow of its own.
                if found or member.shape[-1:] == tensor.shape[-1:]:
                    self._known.setdefault(member, found)
        return self._known[tensor]

    def products_before(self, layers: list[Operator]) -> Flow:
        """Puts a MUL by ones between these layers and their input, to take the factors."""
        readers: dict[Tensor, list[Operator]] = {}
        for twin in (twin for layer in layers for twin in self.twins(layer)):
            readers.setdefault(input_of(twin), []).append(twin)
        flow = Flow(self._edits, [])
        for tensor, ops in readers.items():
            product = _product(tensor, tensor.like(f"{tensor.name}_rescaled", tensor.form))
            self._edits.insert_before(ops, product)
            if known := self._known.get(tensor):
                known.readers = [*(op for op in known.readers if op not in ops), product]
            flow.tensors += product.outputs
            flow.writers.append(product)
            flow.readers += ops
        return flow

    def products_after(self, layer: Operator) -> Flow:
        flow = Flow(self._edits, [], self.twins(layer)[:])
        for twin in flow.writers:
            tensor = twin.outputs[0]
            flow.tensors.append(tensor.like(f"{tensor.name}_rescaled", tensor.form))
            flow.readers.append(_product(flow.tensors[-1], tensor))
            self._edits.insert_after(twin, flow.readers[-1])
        return flow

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
                if layer_weights(op) or constant_position(op) is not None:
                    if ends_here is flow.writers and not is_linear(op):
                        return False
                    ends_here.append(op)
                    twins = [twin for twin in self.twins(op) if twin is not op]
                    is_writer = ends_here is flow.writers
                    joined = [twin.outputs[0] if is_writer else input_of(twin) for twin in twins]
                elif member not in (joined := carried(op)):
                    return False
                new = [t for t in dict.fromkeys(joined) if t not in seen]
                flow.tensors += new
                seen.update(new)
        return True


def _product(source: Tensor, result: Tensor) -> Operator:
    ones = Tensor.constant(f"{result.name}_factors", np.ones(source.shape[-1], np.float32))
    return Operator("MUL", [source, ones], [result], Options("MulOptions"))


def _matrix_shape(weights: Weights) -> tuple[int, int, int]:
    patches = weights.patches
    assert patches is not None
    return patches.groups, weights.channels // patches.groups, patches.width


def _spread(factors: Array, weights: Weights) -> Array:
    """A factor for each input channel, as one for each column of the matrix."""
    patches = weights.patches
    assert patches is not None
    return np.tile(factors.reshape(patches.groups, 1, -1), patches.width // patches.depth)
