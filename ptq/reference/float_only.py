"""Operators with weights that compute only in float."""

from collections.abc import Iterator, Sequence

import numpy as np

from ptq.graph import Array
from ptq.reference.indexing import checked
from ptq.reference.kernel import Node, plain

_MEAN, _SQRTN = 1, 2


@plain("CONV_3D")
def convolution_3d(node: Node, x: Array, w: Array, bias: Array | None = None) -> Array:
    sizes, padding = _geometry(node, x.shape[1:4], w.shape[:3])
    x = np.pad(x, padding)
    y = sum(x[places] @ w[tap] for tap, places in _taps(node, w.shape[:3], sizes))
    return node.activate(np.asarray(y if bias is None else y + bias))


@plain("CONV_3D_TRANSPOSE")
def transposed_convolution_3d(
    node: Node, shape: Array, w: Array, x: Array, bias: Array | None = None
) -> Array:
    _, padding = _geometry(node, shape[1:4].tolist(), w.shape[:3])
    y = np.pad(np.zeros(shape, np.float32), padding)
    for tap, places in _taps(node, w.shape[:3], x.shape[1:4]):
        y[places] += x @ w[tap].T
    y = y[tuple(slice(start, start + n) for (start, _), n in zip(padding, shape, strict=True))]
    return node.activate(y if bias is None else y + bias)


def _steps(node: Node) -> list[tuple[int, int]]:
    """The stride and the dilation of each axis."""
    return [(node.option(f"stride_{a}"), node.option(f"dilation_{a}_factor")) for a in "dhw"]


def _geometry(
    node: Node, volume: Sequence[int], kernel: Sequence[int]
) -> tuple[list[int], list[tuple[int, int]]]:
    """The sizes that a convolution makes of a volume, and the padding of all five axes."""
    sizes, padding = [], []
    for n, k, (stride, dilation) in zip(volume, kernel, _steps(node), strict=True):
        reach = (k - 1) * dilation + 1
        sizes.append((n - (1 if node.option("padding") == "SAME" else reach)) // stride + 1)
        total = max((sizes[-1] - 1) * stride + reach - n, 0)
        padding.append((total // 2, total - total // 2))
    return sizes, [(0, 0), *padding, (0, 0)]


def _taps(
    node: Node, kernel: Sequence[int], sizes: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each position in the kernel, and the places of the padded volume that it meets."""
    for tap in np.ndindex(*kernel):
        axes = zip(tap, sizes, _steps(node), strict=True)
        yield (
            tap,
            (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, (s, d) in axes)),
        )


@plain("EMBEDDING_LOOKUP_SPARSE")
def embedding_bags(
    node: Node, ids: Array, places: Array, shape: Array, weights: Array, table: Array
) -> Array:
    bags, each = tuple(places.T[:-1]), (..., *[None] * (table.ndim - 1))
    y, totals = np.zeros((*shape[:-1], *table.shape[1:])), np.zeros(shape[:-1])
    np.add.at(y, bags, table[checked(ids, len(table))] * weights[each])
    if (power := node.option("combiner")) not in (_MEAN, _SQRTN):
        return y
    np.add.at(totals, bags, weights**power)
    return np.asarray(y / np.where(totals, totals ** (1 / power), 1)[each])


@plain("HASHTABLE_LOOKUP")
def hashtable_lookup(node: Node, wanted: Array, keys: Array, table: Array) -> list[Array]:
    rows = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    found, hits = table[rows], keys[rows] == wanted
    found[~hits] = 0
    return [found, hits]


@plain("STABLEHLO_GATHER")
def gather_slices(node: Node, table: Array, indices: Array) -> Array:
    sizes, axis = np.array(node.option("slice_sizes")), node.option("index_vector_dim")
    indices = np.moveaxis(indices, axis, -1) if axis < indices.ndim else indices[..., None]
    starts = np.zeros((*indices.shape[:-1], table.ndim), int)
    starts[..., list(node.option("start_index_map"))] = indices
    windows = np.lib.stride_tricks.sliding_window_view(table, tuple(sizes))
    y = windows[tuple(np.moveaxis(starts.clip(0, table.shape - sizes), -1, 0))]
    y = y.squeeze(tuple(a - table.ndim for a in node.option("collapsed_slice_dims") or ()))
    offsets = node.option("offset_dims") or ()
    return np.asarray(np.moveaxis(y, range(y.ndim - len(offsets), y.ndim), offsets))
