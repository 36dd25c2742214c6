"""Writes a transposed convolution as ordinary ones, with the same weights and as many products.

With stride s, the output pixels fall into s phases along each axis, and each phase sees every s-th
tap of the kernel. One convolution gives a phase of the rows, with the phases of the columns side by
side in its channels. Joined along the width, their results lie in memory as the image does.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ptq.plugin import Operator, Options, PassContext, Side, bias_of, sides_of

from ._shapes import Moves, ShapeLowering


class _Phases(NamedTuple):
    """Along one axis."""

    taps: int
    padding: tuple[int, int]
    length: int
    kept: range
    """Of the pixels of all phases in turn."""

    @classmethod
    def of(cls, side: Side) -> "_Phases":
        taps = -(-side.taps // side.stride)
        skipped, start = divmod(side.padding[0], side.stride)
        length = max(-(-(start + side.result) // side.stride), side.size - skipped)
        padding = (taps - 1 - skipped, length + skipped - side.size)
        return cls(taps, padding, length, range(start, start + side.result))


class LowerTransposedConvolutions(ShapeLowering):
    kinds = ("TRANSPOSE_CONV",)
    note = (
        "lower_transposed_convolutions: CONV_2D replaces {}, since the target limits strides and "
        "sizes."
    )

    def ways(self, op: Operator, context: PassContext) -> Iterator[Moves]:
        size, weights, x = op.operands[:3]
        parameters = filter(None, (size, weights, bias := bias_of(op)))
        if not (sides := sides_of(op)) or not all(each.is_constant for each in parameters):
            return
        new, (down, across) = Moves(op), map(_Phases.of, sides)
        (rows, columns), depth = (side.stride for side in sides), weights.shape[0]
        spare = [(0, -side.taps % side.stride) for side in sides]
        taps = np.pad(weights.real(), [(0, 0), *spare, (0, 0)])
        taps = taps.reshape(depth, down.taps, rows, across.taps, columns, -1)[:, ::-1, :, ::-1]
        kernels = taps.transpose(2, 4, 0, 1, 3, 5).reshape(
            rows, columns * depth, down.taps, across.taps, -1
        )
        offsets = np.tile(bias.real().ravel() if bias else np.zeros(depth), columns)
        options = Options(
            "Conv2DOptions",
            padding="VALID",
            stride_h=1,
            stride_w=1,
            fused_activation_function=op.option("fused_activation_function"),
        )
        x = new.padded(x, [down.padding, across.padding])
        shape = (x.shape[0], down.length, across.length, columns * depth)
        parts = [
            new.on(
                "CONV_2D", x, *map(new.constant, (kernel, offsets)), shape=shape, options=options
            )
            for kernel in kernels
        ]
        y = new.joined(parts, 2) if rows > 1 else parts[0]
        y = new.shaped(y, (x.shape[0], down.length * rows, across.length * columns, depth))
        yield new.finish(new.sliced(y, {1: down.kept, 2: across.kept}))
