"""What the kernels of recurrent operators see."""

from collections.abc import Sequence

import numpy as np

from ptq.graph import Array
from ptq.reference.kernel import Node, Value, require
from ptq.reference.weighted import dense


class Slots:
    """The inputs of a recurrent operator by position. Most are optional."""

    def __init__(self, node: Node, inputs: Sequence[Value | None]) -> None:
        self.node = node
        self.values = {i: v for i, v in enumerate(inputs) if v is not None and v.stored.size}

    def __contains__(self, position: int | None) -> bool:
        return position in self.values

    def value(self, position: int | None) -> Value:
        require(position in self, f"it lacks input {position}")
        assert position is not None
        return self.values[position]

    def __getitem__(self, position: int) -> Array:
        return self.value(position).real

    def __setitem__(self, position: int, state: Array) -> None:
        tensor = self.node.op.inputs[position]
        assert tensor is not None
        state = state.astype(tensor.dtype.numpy, copy=False)
        self.values[position] = Value(state, tensor.form)
        self.node.machine.memory[tensor] = state.reshape(tensor.shape)

    def times(self, x: Array, position: int) -> Array:
        weights = self.values[position]
        return x * weights.real if weights.stored.ndim == 1 else dense(self.node, x, weights)

    def activate(self, x: Array) -> Array:
        return np.tanh(x) if self.node.activation == "TANH" else self.node.activate(x)

    def clip(self, x: Array, option: str) -> Array:
        limit = self.node.option(option, 0)
        return x.clip(-limit, limit) if limit > 0 else x
