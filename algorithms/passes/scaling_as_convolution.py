"""Writes a 1x1 depthwise layer, which only scales channels, as a convolution with a diagonal."""

from collections.abc import Iterator

import numpy as np

from ptq.plugin import Operator, Options, PassContext, Status

from ._lowering import Lowering, Replacement
from .pointwise_as_matmul import has_plain_values

_MOST_CHANNELS = 16
"""The weights grow with their square."""


class ScalingAsConvolution(Lowering):
    keeps_activations = False  # A convolution needs other measures of its input for rounding.
    is_optional = True
    kinds = ("DEPTHWISE_CONV_2D",)
    note = "For speed, CONV_2D replaces these 1x1 depthwise layers: {}."

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        if status is not Status.SLOW or context.is_named(op) or context.asked(op).mode != "static":
            return False
        return has_plain_values(op.operands[1]) and op.operands[1] not in context.keep

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        image, filters = op.operands[:2]
        if op.options is None or filters.shape[:3] != (1, 1, 1) or filters.size > _MOST_CHANNELS:
            return
        way, depth = Replacement(op), image.shape[-1]
        matrix = np.eye(depth).repeat(filters.size // depth, 0) * filters.stored().reshape(-1, 1)
        fields = {key: value for key, value in op.options.items() if key != "depth_multiplier"}
        weights, options = way.constant(matrix[:, None, None]), Options("Conv2DOptions", **fields)
        way.add("CONV_2D", image, weights, op.input(2), options=options)
        yield way
