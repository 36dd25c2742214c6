"""Convolutions, matrix products and embeddings, in float, hybrid and integer form."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ptq.graph import Array, DType
from ptq.ops import Weights
from ptq.reference.fixed_point import Multiplier, rescale, round_away, wrap
from ptq.reference.indexing import checked
from ptq.reference.kernel import Node, Value, mixed, plain, require

Product = Callable[[Array, Array], Array]

_MEAN, _SQRTN = 1, 2


@mixed("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(
    node: Node, x: Value, w: Value, bias: Value | None = None, size: tuple[int, int] | None = None
) -> Array:
    weights = Weights.at(node.op, 1)
    assert weights.patches is not None
    patches = weights.patches._replace(output_size=size)

    def product(x: Array, w: Array) -> Array:
        y = patches.of(x) @ weights.matrix(w).mT
        return np.asarray(y.swapaxes(0, 1).reshape(len(x), *patches.grid(x), weights.channels))

    if x.form.is_quantized:
        return _in_integers(node, product, x, w, bias)
    is_asymmetric = node.op.kind != "CONV_2D" or w.form.scale.size > 1
    items = as_seen_by(w, x.stored.reshape(len(x.stored), -1), is_asymmetric)
    return _biased(node, product(items.reshape(x.stored.shape), w.real), bias)


@mixed("TRANSPOSE_CONV")
def transposed_convolution(
    node: Node, shape: Value, w: Value, x: Value, bias: Value | None = None
) -> Array:
    return convolution(node, x, w, bias, tuple(shape.stored[1:3].tolist()))


@mixed("FULLY_CONNECTED")
def fully_connected(node: Node, x: Value, w: Value, bias: Value | None = None) -> Array:
    require(not node.option("weights_format"), "its weights are shuffled")
    units, depth = w.stored.shape
    rows = Value(x.stored.reshape(-1, depth), x.form)
    if x.form.is_quantized:
        y = _in_integers(node, np.inner, rows, w, bias, node.rounding.dense_in_float)
    else:
        y = _biased(node, dense(node, rows.stored, w), bias)
    return y.reshape(*x.stored.shape[:-1], units) if node.option("keep_num_dims") else y


@mixed("BATCH_MATMUL")
def batch_matmul(node: Node, x: Value, w: Value) -> Array:
    def product(x: Array, w: Array) -> Array:
        return np.asarray(x @ (w.mT if node.option("adj_y") else w))

    x = Value(x.stored.mT, x.form) if node.option("adj_x") else x
    if x.form.is_quantized:
        return _in_integers(node, product, x, w, None)
    return product(as_seen_by(w, x.stored, node.option("asymmetric_quantize_inputs")), w.real)


@mixed("EMBEDDING_LOOKUP")
def embedding_lookup(node: Node, indices: Value, table: Value) -> Array:
    shape = table.stored.shape
    picked = table.stored[checked(indices.stored, shape[0])]
    if node.out.is_quantized or not table.form.is_quantized:
        return np.asarray(picked)
    forms = [table.form.rows(slice(i, i + 1), shape) for i in indices.stored]
    rows = [form.decode(row[None]) for form, row in zip(forms, picked, strict=True)]
    return np.reshape(rows, picked.shape)


def dense(node: Node, x: Array, w: Value) -> Array:
    """Float rows times a matrix of [outputs, inputs] in any form."""
    is_asymmetric = node.option("asymmetric_quantize_inputs") or w.form.block_size is not None
    return np.asarray(as_seen_by(w, x, is_asymmetric) @ w.real.T)


def as_seen_by(w: Value, x: Array, is_asymmetric: bool) -> Array:
    """Float rows as a kernel sees them: before integer weights, each is rounded to 8 bits."""
    if not w.form.is_quantized:
        return x
    low = x.min(-1, keepdims=True, initial=0).astype(float)
    high = x.max(-1, keepdims=True, initial=0).astype(float)
    step = (high - low) / 255 if is_asymmetric else np.maximum(high, -low) / 127
    step[step == 0] = 1
    zero = round_away(-128 - low / step).astype(np.float32) * bool(is_asymmetric)
    step = step.astype(np.float32)
    return np.asarray((round_away(zero + x * (1 / step)).clip(-128, 127) - zero) * step)


def _biased(node: Node, y: Array, bias: Value | None) -> Array:
    return node.activate(y if bias is None else y + bias.real)


def _in_integers(
    node: Node, product: Product, x: Value, w: Value, bias: Value | None, in_float: bool = False
) -> Array:
    """Sums products of steps, and rescales the sums in fixed point or `in_float`."""
    require(w.form.is_quantized, "its input is quantized, but its weights are not")
    # float64 holds these sums exactly, and multiplies many times faster than integers do.
    sums = product(x.steps.astype(float), w.steps.astype(float)).astype(np.int64)
    sums = sums if bias is None else sums + bias.stored
    is_wide = x.form.dtype is DType.INT16 and (bias is None or bias.form.dtype is DType.INT64)
    sums = sums if is_wide else wrap(sums)
    ratio = x.step * w.form.scale.astype(float) / node.out.step
    if in_float:
        return node.store(round_away(sums * ratio))
    return node.store(Multiplier.of(ratio).scale_wide(sums) if is_wide else rescale(sums, ratio))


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
