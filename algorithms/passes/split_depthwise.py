"""Cuts a depthwise kernel into pieces whose results add up, where a large one has no fast code."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ptq.plugin import Operator, PassContext, Status, sides_of

from ._lowering import Lowering, Replacement
from ._shapes import Moves
from .pointwise_as_matmul import has_plain_values

_MOST_PIECES = 4
"""Each one rounds its result."""


class SplitDepthwise(Lowering):
    keeps_activations = False  # The sums run in another order, which shows in the last bits.
    is_optional = True
    kinds = ("DEPTHWISE_CONV_2D",)
    note = "For speed, sums of smaller kernels replace these: {}."

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        if status is not Status.SLOW or context.is_named(op) or not sides_of(op):
            return False
        image, filters = op.operands[:2]
        is_fixed = min(image.open_shape[1:]) > 0
        return is_fixed and has_plain_values(filters) and filters not in context.keep

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        """The fewest pieces first."""
        height, width = op.operands[1].shape[1:3]
        if context.asked(op).mode == "static":
            for count in range(2, _MOST_PIECES + 1):
                for down in (n for n in range(count, 0, -1) if count % n == 0):
                    if down <= height and count // down <= width:
                        yield _in_pieces(op, (down, count // down))


def _in_pieces(op: Operator, counts: tuple[int, int]) -> Replacement:
    assert op.options is not None
    new, sides, shape = Moves(op), sides_of(op), op.outputs[0].shape
    image = new.padded(op.operands[0], [side.padding for side in sides])
    options = op.options.replace(padding="VALID", fused_activation_function="NONE")
    runs = (np.array_split(range(side.taps), n) for side, n in zip(sides, counts, strict=True))
    bias, parts = op.input(2), []
    for rows, columns in product(*runs):
        read = {
            axis: range(
                taps[0] * side.dilation,
                taps[-1] * side.dilation + (side.result - 1) * side.stride + 1,
            )
            for axis, side, taps in zip((1, 2), sides, (rows, columns), strict=True)
        }
        piece = new.sliced(image, read)
        filters = new.constant(op.operands[1].stored()[:, rows][:, :, columns])
        parts.append(new.on(op.kind, piece, filters, bias, shape=shape, options=options))
        bias = new.constant(np.zeros(shape[3]))
    total = parts[0]
    for part in parts[1:]:
        activation = op.option("fused_activation_function") if part is parts[-1] else "NONE"
        total = new.binary("ADD", total, part, fused=activation)
    return new
