"""Operators that make, join, cut, pad and reorder values."""

import numpy as np

from ptq.graph import Array, DType
from ptq.reference.fixed_point import round_away
from ptq.reference.kernel import Node, Value, mixed, plain, stored


@stored("SHAPE")
def shape_of(node: Node, x: Array) -> Array:
    return np.array(x.shape)


@stored("RANK")
def rank(node: Node, x: Array) -> Array:
    return np.array(x.ndim)


@plain("BROADCAST_ARGS")
def broadcast_shapes(node: Node, a: Array, b: Array) -> Array:
    return np.array(np.broadcast_shapes(a.tolist(), b.tolist()))


@plain("RANGE")
def arange(node: Node, start: Array, stop: Array, step: Array) -> Array:
    return np.asarray(np.arange(start.item(), stop.item(), step.item()))


@plain("ZEROS_LIKE")
def zeros_like(node: Node, x: Array) -> Array:
    return np.zeros_like(x)


@stored("FILL")
def fill(node: Node, shape: Array, value: Array) -> Array:
    return np.full(shape, value)


@stored("RESHAPE")
def reshape(node: Node, x: Array, shape: Array | None = None) -> Array:
    is_given = shape is not None and shape.ndim == 1
    return x.reshape(shape if is_given else node.option("new_shape") or ())


@stored("SQUEEZE")
def squeeze(node: Node, x: Array) -> Array:
    return x.squeeze(node.option("squeeze_dims") or None)


@stored("EXPAND_DIMS")
def expand_dims(node: Node, x: Array, axis: Array) -> Array:
    return np.expand_dims(x, axis.item())


@stored("TRANSPOSE")
def transpose(node: Node, x: Array, order: Array) -> Array:
    return x.transpose(order)


@stored("TILE")
def tile(node: Node, x: Array, counts: Array) -> Array:
    return np.tile(x, counts)


@stored("BROADCAST_TO")
def broadcast_to(node: Node, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, shape)


@mixed("CONCATENATION")
def concatenation(node: Node, *parts: Value) -> Array:
    def converted(x: Value) -> Array:
        if x.form.dtype is not DType.UINT8 or x.form == node.out:
            return x.stored
        ratio = x.form.scale * (1 / node.out.scale)
        return node.store(round_away(x.stored * ratio - x.form.zero * ratio))

    return np.concatenate([converted(x) for x in parts], node.option("axis", 0))


@stored("PACK")
def pack(node: Node, *parts: Array) -> Array:
    return np.stack(parts, node.option("axis", 0))


@stored("UNPACK")
def unpack(node: Node, x: Array) -> list[Array]:
    return list(np.moveaxis(x, node.option("axis", 0), 0))


@stored("SPLIT")
def split(node: Node, axis: Array, x: Array) -> list[Array]:
    return np.split(x, len(node.op.outputs), axis.item())


@stored("SPLIT_V")
def split_unevenly(node: Node, x: Array, sizes: Array, axis: Array) -> list[Array]:
    sizes = np.where(sizes < 0, x.shape[axis.item()] - sizes[sizes > 0].sum(), sizes)
    return np.split(x, sizes.cumsum()[:-1], axis.item())


@stored("PAD", "PADV2")
def pad(node: Node, x: Array, widths: Array, value: Array | None = None) -> Array:
    return np.pad(x, widths, constant_values=node.out.zero if value is None else value.item())


@stored("MIRROR_PAD")
def mirror_pad(node: Node, x: Array, widths: Array) -> Array:
    return np.pad(x, widths, "symmetric" if node.option("mode") else "reflect")


@stored("REVERSE_V2")
def reverse(node: Node, x: Array, axes: Array) -> Array:
    return np.flip(x, axes.tolist())


@stored("REVERSE_SEQUENCE")
def reverse_sequence(node: Node, x: Array, lengths: Array) -> Array:
    y = x.copy()
    rows = np.moveaxis(y, (node.option("batch_dim", 0), node.option("seq_dim", 0)), (0, 1))
    for row, length in zip(rows, lengths, strict=True):
        row[:length] = row[:length][::-1]
    return y


@stored("SPACE_TO_DEPTH")
def space_to_depth(node: Node, x: Array) -> Array:
    (batch, height, width, depth), n = x.shape, node.option("block_size")
    blocks = x.reshape(batch, height // n, n, width // n, n, depth).swapaxes(2, 3)
    return blocks.reshape(*blocks.shape[:3], -1)


@stored("DEPTH_TO_SPACE")
def depth_to_space(node: Node, x: Array) -> Array:
    (batch, height, width, _), n = x.shape, node.option("block_size")
    blocks = x.reshape(batch, height, width, n, n, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height * n, width * n, -1)


@stored("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node, x: Array, block: Array, widths: Array) -> Array:
    x = pad(node, x, np.pad(widths, [(1, 1), (0, 0)]))
    return np.concatenate([x[:, *picks] for picks in _phases(block)])


@stored("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node, x: Array, block: Array, crops: Array) -> Array:
    parts, sizes = np.split(x, block.prod()), x.shape[1:-1] * block
    y = np.empty((len(parts[0]), *sizes, x.shape[-1]), x.dtype)
    for part, picks in zip(parts, _phases(block), strict=True):
        y[:, *picks] = part
    return y[:, *map(slice, crops[:, 0], sizes - crops[:, 1])]


def _phases(block: Array) -> list[list[slice]]:
    """For each place in a block, the slices that pick it from all blocks."""
    places = np.ndindex(*block)
    return [[slice(i, None, n) for i, n in zip(at, block, strict=True)] for at in places]
