"""An operator's weights as [groups, outputs, inputs] in any layout, and the rows they read."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ptq.graph import Array, DType, Operator, Tensor
from ptq.ops.table import WEIGHT_ROLES, Role, Scale, holds_reals, spec_of

Pair = tuple[int, int]

PATCH_BYTES = 32 << 20
"""The size of one piece of patches. All at once would be the image's size times the window's."""


class Patches(NamedTuple):
    """The geometry of a layer's input. The defaults describe a plain matrix product."""

    depth: int
    """Input channels of one group."""
    groups: int = 1
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    same_padding: bool = False
    upsamples: bool = False
    """A transposed convolution: the stride spreads the input out."""
    channels_first: bool = False
    """A matrix product that sums over the last axis but one."""
    output_size: Pair | None = None
    """The output size of a transposed convolution, if it is not the usual one for its padding."""

    @property
    def width(self) -> int:
        """How many inputs one output reads."""
        return self.depth * self.kernel[0] * self.kernel[1]

    def simplest(self) -> Patches:
        """The same geometry, with a 1x1 convolution as a matrix product, so both share measures."""
        is_plain = self.kernel == self.stride == (1, 1) and self.groups == 1 and not self.upsamples
        return Patches(self.depth, channels_first=self.channels_first) if is_plain else self

    def of(self, x: Array) -> Array:
        """The input's patches as [groups, positions, width], ordered like the weights' matrix."""
        [rows] = self.pieces(x, sys.maxsize)
        return rows

    def pieces(self, x: Array, nbytes: int = PATCH_BYTES) -> Iterator[Array]:
        """The same patches as `of`, in pieces of about `nbytes` at most."""
        if self.channels_first:
            x = x.swapaxes(-1, -2)
        if self.kernel == self.stride == (1, 1):
            yield x.reshape(-1, self.groups, self.depth).swapaxes(0, 1)
            return
        windows = self._spread_windows(x) if self.upsamples else self.windows(x)
        for part in _split(windows, nbytes):
            grouped = part.reshape(*part.shape[:3], self.groups, self.depth, *self.kernel)
            yield grouped.transpose(3, 0, 1, 2, 5, 6, 4).reshape(self.groups, -1, self.width)

    def grid(self, x: Array) -> list[int]:
        """The height and width of the output."""
        axes = zip(x.shape[1:3], self._reach, self.stride, strict=True)
        if not self.upsamples:
            return [(n - (1 if self.same_padding else k)) // stride + 1 for n, k, stride in axes]
        usual = [n * stride + max(k - stride, 0) * (not self.same_padding) for n, k, stride in axes]
        return list(self.output_size or usual)

    def windows(self, x: Array, fill: float = 0) -> Array:
        """A view of [batch, down, across, channels, *kernel], with `fill` beyond the image."""
        if self.same_padding:
            widths = [(total // 2, total - total // 2) for total in self._padding(x.shape[1:3])]
            x = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
        windows = sliding_window_view(x, self._reach, axis=(1, 2))
        (down, across), (gap_down, gap_across) = self.stride, self.dilation
        return windows[:, ::down, ::across, :, ::gap_down, ::gap_across]

    @property
    def _reach(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def _padding(self, sizes: Sequence[int]) -> list[int]:
        """What a convolution adds to each axis of an image, on both sides together."""
        axes = zip(sizes, self._reach, self.stride, strict=True)
        return [max(k - 1 - (n - 1) % stride, 0) * self.same_padding for n, k, stride in axes]

    def _spread_windows(self, x: Array) -> Array:
        height, width = grid = self.grid(x)
        shape = (len(x), height + self.kernel[0] - 1, width + self.kernel[1] - 1, x.shape[3])
        spread = np.zeros(shape, x.dtype)
        top, left = np.subtract(self.kernel, 1) - np.floor_divide(self._padding(grid), 2)
        places = spread[:, top :: self.stride[0], left :: self.stride[1]]
        places[:, : x.shape[1], : x.shape[2]] = x[:, : places.shape[1], : places.shape[2]]
        return sliding_window_view(spread, self.kernel, axis=(1, 2))[..., ::-1, ::-1]


def _split(windows: Array, nbytes: int) -> Iterator[Array]:
    """Halves the batch, then the rows, then a row, until the parts are small enough."""
    axes = [axis for axis in range(3) if windows.shape[axis] > 1]
    if windows.nbytes <= nbytes or not axes:
        yield windows
        return
    for half in np.array_split(windows, 2, axes[0]):
        yield from _split(half, nbytes)


class Weights(NamedTuple):
    """One input of an operator that holds weights or a table."""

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
        """Whether the operator copies rows out, instead of multiplying by them."""
        return spec_of(self.op).scale is Scale.SAME

    @property
    def patches(self) -> Patches | None:
        """The input's geometry. None for tables, batched or recurrent weights, unknown ranks."""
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
    if not spec.takes_weights or (op.outputs and op.outputs[0].is_constant):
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
    """The multiplications for one sample. Without weights, the number of output values."""
    terms = sum(w.tensor.size // w.channels for w in weights_of(op) if not w.is_lookup)
    return max(terms, 1) * sum(abs(tensor.size) for tensor in op.outputs)


def _can_be_weights(tensor: Tensor) -> bool:
    is_dense = tensor.buffer and not tensor.sparsity and tensor.shape and 0 not in tensor.shape
    return bool(is_dense) and (holds_reals(tensor) or tensor.dtype is DType.FLOAT16)
