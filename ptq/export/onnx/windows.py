"""Operators over the height and width of an image: pooling, resizing and regrouping."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ptq.export.onnx.graph import NCHW, Converter, Graph, Inexpressible, plain
from ptq.export.onnx.movement import extended, padded
from ptq.graph import Form, Operator


def strides(op: Operator) -> list[int]:
    return [op.option("stride_h"), op.option("stride_w")]


def padding(
    op: Operator, kernel: Sequence[int], dilations: Sequence[int] = (1, 1)
) -> dict[str, Any]:
    """The attribute that pads a window's input. Runtimes agree best on explicit amounts."""
    if op.option("padding") != "SAME":
        return {"pads": [0, 0, 0, 0]}
    totals = []
    image = op.operands[0].open_shape[1:3]
    for size, width, gap, stride in zip(image, kernel, dilations, strides(op), strict=True):
        if size < 0 and stride > 1 and width > 1:
            if max(dilations) > 1:
                raise Inexpressible("with strides and dilation, height and width must be fixed")
            return {"auto_pad": "SAME_UPPER"}
        totals.append(max((width - 1) * gap - (size - 1) % stride, 0))
    return {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _pool(kind: str, g: Graph, op: Operator) -> None:
    x = g.real(op.operands[0], NCHW)
    kernel = [op.option("filter_height"), op.option("filter_width")]
    pads = padding(op, kernel)
    if kind == "AveragePool" and g.needs_units(op.outputs[0]) and any(pads.get("pads", [1])):
        y = _padded_average(g, op, x, kernel, pads.get("pads", []))
    else:
        y = g.node(kind, x, kernel_shape=kernel, strides=strides(op), **pads)
    g.finish(op, y, order=NCHW)


def _padded_average(g: Graph, op: Operator, x: str, kernel: list[int], pads: list[int]) -> str:
    """QNN's integer pool gets padding wrong. So pad with zeros, and make up for counting them."""
    image, [result] = op.operands[0], op.outputs
    if min(image.open_shape[1:3]) < 0:
        raise Inexpressible("with padding, its height and width must be fixed")
    x = g.rounded(g.node("Pad", x, g.ints([0, 0, *pads[:2], 0, 0, *pads[2:]])), image)
    y = g.rounded(g.node("AveragePool", x, kernel_shape=kernel, strides=strides(op)), image)
    covered = []
    for axis, (width, stride) in enumerate(zip(kernel, strides(op), strict=True)):
        starts = np.arange(result.shape[1 + axis]) * stride - pads[axis]
        covered.append(np.minimum(starts + width, image.shape[1 + axis]) - np.maximum(starts, 0))
    factors = prod(kernel) / np.outer(*covered)
    least, greatest = result.dtype.limits
    zero = least if result.dtype.bits == 8 else 0
    form = Form.per_tensor(result.dtype, 1 / max((greatest - zero) // factors.max(), 1), zero)
    return g.node("Mul", y, g.quantized(factors[None, None], form))


def _resize(mode: str, g: Graph, op: Operator) -> None:
    x, size = op.operands
    corners, centres = op.option("align_corners"), op.option("half_pixel_centers")
    if corners and centres:
        raise Inexpressible("align_corners together with half_pixel_centers is not supported")
    shape = extended(g, x, NCHW[:2], g.known(size).tolist())
    grid = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    y = g.node(
        "Resize",
        *(g.real(x, NCHW), "", "", shape),
        mode=mode,
        coordinate_transformation_mode=grid,
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )
    g.finish(op, y, order=NCHW)


def _blocks(kind: str, g: Graph, op: Operator) -> None:
    y = g.node(kind, g.real(op.operands[0], NCHW), blocksize=op.option("block_size"))
    g.finish(op, y, order=NCHW)


def _space_to_batch(g: Graph, op: Operator) -> None:
    x, _, amounts = op.operands
    block, per_axis, per_batch, interleaved = _block_layout(g, op)
    y = padded(g, x, amounts, plain(len(x.shape)), first_axis=1)
    coarse = g.node("Div", g.node("Shape", y), per_axis)
    apart = g.node("Concat", block, coarse, axis=0)
    y = g.node("Reshape", y, g.node("Gather", apart, g.ints(interleaved)))
    y = g.node("Transpose", y, perm=np.argsort(interleaved).tolist())
    g.finish(op, g.node("Reshape", y, g.node("Mul", coarse, per_batch)))


def _batch_to_space(g: Graph, op: Operator) -> None:
    x, _, crops = op.operands
    block, per_axis, per_batch, interleaved = _block_layout(g, op)
    coarse = g.node("Div", g.node("Shape", g.real(x)), per_batch)
    y = g.node("Reshape", g.real(x), g.node("Concat", block, coarse, axis=0))
    shape = g.node("Mul", coarse, per_axis)
    y = g.node("Reshape", g.node("Transpose", y, perm=interleaved), shape)
    start, cut = (g.node("Gather", g.indices(crops), g.ints(side), axis=1) for side in (0, 1))
    axes = g.ints(range(1, 1 + crops.shape[0]))
    stop = g.node("Sub", g.node("Gather", shape, axes), cut)
    g.finish(op, g.node("Slice", y, start, stop, axes))


def _block_layout(g: Graph, op: Operator) -> tuple[str, str, str, list[int]]:
    """The block; its factor on each axis, when it is in space and when it is in the batch; and the
    permutation of [*block, batch, *space, *rest] that puts each block axis after its spatial one.
    """
    block, rank = g.known(op.operands[1]).tolist(), len(op.operands[0].shape)
    count = len(block)
    spatial = (axis for i in range(count) for axis in (count + 1 + i, i))
    return (
        g.ints(block),
        g.ints([1, *block] + (rank - count - 1) * [1]),
        g.ints([prod(block)] + (rank - 1) * [1]),
        [count, *spatial, *range(2 * count + 1, count + rank)],
    )


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SPACE_TO_DEPTH": partial(_blocks, "SpaceToDepth"),
    "DEPTH_TO_SPACE": partial(_blocks, "DepthToSpace"),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
}
