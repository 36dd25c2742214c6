"""An operator's weights, seen as [groups, outputs, inputs] whatever their layout."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ptq.graph import Array, DType, Operator, Tensor
from ptq.ops.patches import Patches
from ptq.ops.table import WEIGHT_ROLES, Role, Scale, holds_reals, spec_of


class Weights(NamedTuple):
    op: Operator
    position: int
    tensor: Tensor
    role: Role
    axis: int
    """The axis that runs over output channels, or over the rows of a table."""
    input: Tensor | None
    """What the weights multiply, if the operator is one linear map of it."""

    @classmethod
    def at(cls, op: Operator, position: int) -> Weights:
        """An input in the role of weights or a table, whether or not it is constant."""
        spec, tensor = spec_of(op), op.inputs[position]
        assert tensor is not None
        axis = op.option("axis", spec.channel_axis - op.option("adj_y", 0)) % len(tensor.shape)
        return cls(op, position, tensor, spec.role(position), axis, op.input(spec.linear_input))

    @property
    def channels(self) -> int:
        return self.tensor.shape[self.axis]

    @property
    def is_lookup(self) -> bool:
        """The operator copies rows out, instead of multiplying by them."""
        return spec_of(self.op).scale is Scale.SAME

    @property
    def patches(self) -> Patches | None:
        """How that input meets the matrix; None for tables, batches, cells and unknown ranks."""
        op, shape, data = self.op, self.tensor.shape, self.input
        if data is None:
            return None
        if op.option("stride_w") is None:
            width = shape[-1 if self.axis < len(shape) - 1 else -2]
            is_batch = self.tensor.size != width * self.channels
            return None if is_batch else Patches(width, channels_first=op.option("adj_x", False))
        if len(data.shape) != 4:
            return None
        depth = shape[3] if self.axis == 0 else 1
        return Patches(
            depth,
            data.shape[-1] // depth,
            (shape[1], shape[2]),
            (op.option("stride_h"), op.option("stride_w")),
            (op.option("dilation_h_factor", 1), op.option("dilation_w_factor", 1)),
            op.option("padding") == "SAME",
            upsamples=op.option("dilation_w_factor") is None,
        )

    def matrix(self, values: Array) -> Array:
        """Values of the tensor's shape as [groups, outputs, inputs]."""
        groups = patches.groups if (patches := self.patches) else 1
        return np.moveaxis(values, self.axis, 0).reshape(groups, self.channels // groups, -1)

    def from_matrix(self, matrix: Array) -> Array:
        rest = [size for axis, size in enumerate(self.tensor.shape) if axis != self.axis]
        return np.moveaxis(matrix.reshape(self.channels, *rest), 0, self.axis)


def weights_of(op: Operator) -> list[Weights]:
    """The operator's constant weights. Only recurrent operators and calls have several."""
    spec = spec_of(op)
    if not spec.takes_weights:
        return []
    found: list[Weights] = []
    operands: list[Weights] = []
    for position, role, tensor in spec.with_roles(op):
        if role not in WEIGHT_ROLES or not _can_be_weights(tensor):
            continue
        if role is not Role.OPERAND:
            found.append(Weights.at(op, position))
        elif len(longer := [axis for axis, size in enumerate(tensor.shape) if size > 1]) > 1:
            operands.append(Weights(op, position, tensor, role, longer[0], None))
    return found or operands


def multiplications(op: Operator) -> int:
    """For one sample. An operator without weights counts the values that it writes."""
    terms = sum(w.tensor.size // w.channels for w in weights_of(op) if not w.is_lookup)
    return max(terms, 1) * sum(abs(tensor.size) for tensor in op.outputs)


def _can_be_weights(tensor: Tensor) -> bool:
    is_dense = tensor.buffer and not tensor.sparsity and tensor.shape and 0 not in tensor.shape
    return bool(is_dense) and (holds_reals(tensor) or tensor.dtype is DType.FLOAT16)
