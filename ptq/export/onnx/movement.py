"""Operators that move values without changing them."""

from collections.abc import Sequence

import numpy as np

from ptq.export.onnx.graph import Converter, Graph, Inexpressible, Order, real_type
from ptq.graph import Operator, Tensor

_END = np.iinfo(np.int64).max
"""As a bound of a slice, it lies beyond any axis."""


def place(order: Order, axis: int) -> int:
    """The axis of an ONNX value that holds a tensor's axis, which may count from the end."""
    return order.index(range(len(order))[axis])


def measured(g: Graph, x: Tensor, axes: Sequence[int]) -> str:
    """The sizes of some axes at run time."""
    order = g.order(x)
    places = g.ints([order.index(axis) for axis in axes])
    return g.node("Gather", g.node("Shape", g.real(x, order)), places)


def extended(g: Graph, x: Tensor, axes: Sequence[int], others: Sequence[int]) -> str:
    """A shape made of the sizes of some axes, and then others. A constant where it can be."""
    if min(leading := [x.open_shape[axis] for axis in axes], default=0) >= 0:
        return g.ints([*leading, *others])
    return g.node("Concat", measured(g, x, axes), g.ints(others), axis=0)


def _reshape(g: Graph, op: Operator) -> None:
    x, given = op.operands[0], op.input(1)
    is_operand = given is not None and len(given.shape) == 1
    shape = g.indices(given) if given and is_operand else g.ints(op.option("new_shape") or ())
    g.finish(op, g.node("Reshape", g.real(x), shape))


def _squeeze(g: Graph, op: Operator) -> None:
    axes = [g.ints(dims)] if (dims := op.option("squeeze_dims")) else []
    g.finish(op, g.node("Squeeze", g.real(op.operands[0]), *axes))


def _expand_dims(g: Graph, op: Operator) -> None:
    x, axis = op.operands
    g.finish(op, g.node("Unsqueeze", g.real(x), g.ints(g.known(axis).ravel())))


def _transpose(g: Graph, op: Operator) -> None:
    x, permutation = op.operands
    g.finish(op, g.real(x, tuple((g.known(permutation) % len(x.shape)).tolist())))


def _concatenation(g: Graph, op: Operator) -> None:
    order = g.order(*op.operands)
    parts = (g.real(part, order) for part in op.operands)
    g.finish(op, g.node("Concat", *parts, axis=place(order, op.option("axis", 0))), order=order)


def _pack(g: Graph, op: Operator) -> None:
    axis = op.option("axis")
    parts = (g.node("Unsqueeze", g.real(part), g.ints([axis])) for part in op.operands)
    g.finish(op, g.node("Concat", *parts, axis=axis))


def _unpack(g: Graph, op: Operator) -> None:
    x, axis = g.real(op.operands[0]), op.option("axis")
    g.finish(op, *(g.node("Gather", x, g.ints(i), axis=axis) for i in range(len(op.outputs))))


def _split(g: Graph, op: Operator) -> None:
    x, axis = op.operands[::-1] if op.kind == "SPLIT" else op.operands[::2]
    order, along = g.order(x), g.known(axis).item()
    lengths = [part.open_shape[along] for part in op.outputs]
    if min(lengths) < 0:
        raise Inexpressible("the axis that it splits must have a fixed size")
    whole = g.real(x, order)
    parts = g.node_n("Split", len(lengths), whole, g.ints(lengths), axis=place(order, along))
    g.finish(op, *parts, order=order)


def padded(
    g: Graph, x: Tensor, amounts: Tensor, order: Order, *fill: str, first_axis: int = 0, **how: str
) -> str:
    """`amounts` has a row of (before, after) for each axis from `first_axis`."""
    unpadded = first_axis, len(order) - first_axis - amounts.shape[0]
    if g.constant(amounts):
        pads = g.ints(np.pad(g.known(amounts), [unpadded, (0, 0)])[list(order)].T.ravel())
    else:
        rows = g.node("Pad", g.indices(amounts), g.ints([unpadded[0], 0, unpadded[1], 0]))
        places = [2 * axis + side for side in (0, 1) for axis in order]
        pads = g.node("Gather", g.node("Reshape", rows, g.ints([-1])), g.ints(places))
    return g.node("Pad", g.real(x, order), pads, *fill, **how)


def _pad(g: Graph, op: Operator) -> None:
    x, amounts, *given = op.operands
    fill = [g.number(g.known(value).item(), real_type(x)) for value in given]
    order = g.order(x)
    g.finish(op, padded(g, x, amounts, order, *fill), order=order)


def _mirror_pad(g: Graph, op: Operator) -> None:
    x, amounts = op.operands
    repeats_edge, order = op.option("mode"), g.order(x)
    if repeats_edge and g.known(amounts).max() > 1:
        raise Inexpressible("symmetric padding by more than 1 is not supported")
    y = padded(g, x, amounts, order, mode="edge" if repeats_edge else "reflect")
    g.finish(op, y, order=order)


def _sliced(g: Graph, x: Tensor, order: Order, bounds: list[tuple[int, int, int]]) -> str:
    """`bounds` has the start, stop and step of each axis."""
    start, stop, step = map(g.ints, zip(*(bounds[axis] for axis in order), strict=True))
    return g.node("Slice", g.real(x, order), start, stop, g.ints(range(len(order))), step)


def _slice(g: Graph, op: Operator) -> None:
    x, *operands = op.operands
    pairs = zip(*(g.known(operand).tolist() for operand in operands), strict=True)
    bounds = [(start, _END if size < 0 else start + size, 1) for start, size in pairs]
    g.finish(op, _sliced(g, x, g.order(x), bounds), order=g.order(x))


def _strided_slice(g: Graph, op: Operator) -> None:
    if op.option("ellipsis_mask") or op.option("new_axis_mask") or op.option("offset"):
        raise Inexpressible("ellipsis_mask, new_axis_mask and offset are not supported")
    x, *operands = op.operands
    bounds, dropped = len(x.shape) * [(0, _END, 1)], []
    given = zip(*(g.known(operand).tolist() for operand in operands), strict=True)
    for axis, (start, stop, step) in enumerate(given):
        if op.option("begin_mask") >> axis & 1:
            start = 0 if step > 0 else -1
        if op.option("end_mask") >> axis & 1:
            stop = _END if step > 0 else -_END
        if op.option("shrink_axis_mask") >> axis & 1:
            stop, step = start + 1 or _END, 1
            dropped.append(axis)
        bounds[axis] = start, stop, step
    order = g.order(x)
    y = _sliced(g, x, order, bounds)
    if dropped:
        y = g.node("Squeeze", y, g.ints([order.index(axis) for axis in dropped]))
    g.finish(op, y, order=without(order, dropped))


def without(order: Order, dropped: list[int]) -> Order:
    """The order of what remains when some axes go."""
    kept = [axis for axis in order if axis not in dropped]
    return tuple(sorted(kept).index(axis) for axis in kept)


def _reverse(g: Graph, op: Operator) -> None:
    x, axes = op.operands
    order, flipped = g.order(x), g.known(axes) % len(x.shape)
    bounds = [(-1, -_END, -1) if axis in flipped else (0, _END, 1) for axis in sorted(order)]
    g.finish(op, _sliced(g, x, order, bounds), order=order)


def _tile(g: Graph, op: Operator) -> None:
    x, repeats = op.operands
    g.finish(op, g.node("Tile", g.real(x), g.indices(repeats)))


def _expand(g: Graph, op: Operator) -> None:
    x, shape = op.operands[::-1] if op.kind == "FILL" else op.operands
    g.finish(op, g.node("Expand", g.real(x), g.indices(shape)))


def _shape(g: Graph, op: Operator) -> None:
    x = op.operands[0]
    g.finish(op, g.cast(measured(g, x, range(len(x.shape))), op.outputs[0].dtype))


CONVERTERS: dict[str, Converter] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": _split,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    "TILE": _tile,
    "BROADCAST_TO": _expand,
    "FILL": _expand,
    "SHAPE": _shape,
}
