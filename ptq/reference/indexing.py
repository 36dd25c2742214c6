"""Operators that pick or place values by indices, slices or conditions."""

from types import EllipsisType

import numpy as np
from numpy.typing import ArrayLike

from ptq.graph import Array
from ptq.reference.kernel import Node, plain, require, stored


def checked(indices: Array, sizes: ArrayLike) -> Array:
    """The indices, unless one is out of range. Unlike numpy, runtimes refuse negative ones."""
    require(((indices >= 0) & (indices < np.asarray(sizes))).all(), "an index is out of range")
    return indices


def _coordinates(indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(np.moveaxis(checked(indices, shape[: indices.shape[-1]]), -1, 0))


@stored("GATHER")
def gather(node: Node, x: Array, indices: Array) -> Array:
    axis, batches = node.option("axis", 0) % x.ndim, node.option("batch_dims", 0)
    batches += indices.ndim if batches < 0 else 0
    checked(indices, x.shape[axis])
    picked = [x[at].take(indices[at], axis - batches) for at in np.ndindex(x.shape[:batches])]
    return np.reshape(picked, x.shape[:axis] + indices.shape[batches:] + x.shape[axis + 1 :])


@stored("GATHER_ND")
def gather_nd(node: Node, x: Array, indices: Array) -> Array:
    return x[_coordinates(indices, x.shape)]


@stored("SCATTER_ND")
def scatter_nd(node: Node, indices: Array, updates: Array, shape: Array) -> Array:
    y = np.zeros(shape, updates.dtype)
    np.add.at(y, _coordinates(indices, y.shape), updates)
    return y


@stored("SLICE")
def slice_of(node: Node, x: Array, begin: Array, size: Array) -> Array:
    return x[*map(slice, begin, np.where(size < 0, x.shape, begin + size))]


@stored("STRIDED_SLICE")
def strided_slice(node: Node, x: Array, begin: Array, end: Array, strides: Array) -> Array:
    def pick(i: int) -> slice | int | EllipsisType | None:
        def has(mask: str) -> bool:
            return bool(node.option(f"{mask}_mask", 0) >> i & 1)

        if has("ellipsis"):
            return ...
        if has("new_axis"):
            return None
        start = None if has("begin") else int(begin[i])
        if has("shrink_axis"):
            return start or 0
        stop = int(end[i]) + (start or 0) * node.option("offset", False)
        return slice(start, None if has("end") else stop, strides[i])

    return x[*map(pick, range(len(begin)))]


@stored("DYNAMIC_UPDATE_SLICE")
def update_slice(node: Node, x: Array, update: Array, start: Array) -> Array:
    start, y = start.clip(0, np.subtract(x.shape, update.shape)), x.copy()
    y[*map(slice, start, start + update.shape)] = update
    return y


@stored("SELECT", "SELECT_V2")
def select(node: Node, condition: Array, a: Array, b: Array) -> Array:
    if node.op.kind == "SELECT" and condition.ndim == 1:
        condition = condition.reshape(-1, *[1] * (a.ndim - 1))
    return np.where(condition, a, b)


@plain("MATRIX_DIAG")
def matrix_diag(node: Node, diagonal: Array) -> Array:
    return np.where(np.eye(diagonal.shape[-1], dtype=bool), diagonal[..., None], 0)


@plain("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node, x: Array, diagonal: Array) -> Array:
    y, at = x.copy(), np.arange(diagonal.shape[-1])
    y[..., at, at] = diagonal
    return y


@plain("WHERE")
def where(node: Node, condition: Array) -> Array:
    return np.argwhere(condition)


@plain("ONE_HOT")
def one_hot(node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    is_hot = indices[..., None] == np.arange(depth.item())
    return np.moveaxis(np.where(is_hot, on, off), -1, node.option("axis", 0))
