"""Writes a grouped convolution as a depthwise one, or as a plain one for each group."""

from collections.abc import Iterator

import numpy as np

from ptq.plugin import Operator, Options, PassContext, Tensor

from ._lowering import Lowering, Replacement

_MOST_JOINED = 10
"""TFLite Micro's CONCATENATION takes no more inputs."""


class UngroupConvolutions(Lowering):
    is_optional = True
    kinds = ("CONV_2D",)
    note = "ungroup_convolutions: rewrote {} without groups, which the target computes wrongly."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        x, *constants = op.operands
        if len(x.shape) != 4 or not all(t.is_constant and not t.sparsity for t in constants):
            return
        if (groups := x.shape[3] // constants[0].shape[3]) > 1:
            yield _depthwise(op, groups) if groups == x.shape[3] else _apart(op, groups)


def _depthwise(op: Operator, groups: int) -> Replacement:
    new, (x, filters, *bias) = Replacement(op), op.operands
    fields = {"depth_multiplier": filters.shape[0] // groups, **(op.options or {})}
    del fields["quantized_bias_type"]
    options = Options("DepthwiseConv2DOptions", **fields)
    taps = new.constant(filters.stored().swapaxes(0, 3))
    new.add("DEPTHWISE_CONV_2D", x, taps, *bias, options=options)
    return new


def _apart(op: Operator, groups: int) -> Replacement:
    new, (x, *constants), [result] = Replacement(op), op.operands, op.outputs
    depth, width, parts = x.shape[3] // groups, result.shape[3] // groups, []
    for group, own in enumerate(
        zip(*(np.split(t.stored(), groups) for t in constants), strict=True)
    ):
        bounds = (0, 0, 0, group * depth), (-1, -1, -1, depth)
        part = new.add("SLICE", x, *(new.constant(each, np.int32) for each in bounds), like=x)
        y = new.add(op.kind, _deep(part, depth), *map(new.constant, own), options=op.options)
        parts.append(_deep(y, width))
    while len(parts) > 1:
        joined, parts = parts[:_MOST_JOINED], parts[_MOST_JOINED:]
        y = new.add("CONCATENATION", *joined, options=Options("ConcatenationOptions", axis=3))
        parts.insert(0, _deep(y, sum(part.shape[3] for part in joined)))
    return new


def _deep(image: Tensor, channels: int) -> Tensor:
    image.shape_signature = (*image.open_shape[:3], channels)
    image.shape = (*image.shape[:3], channels)
    return image
