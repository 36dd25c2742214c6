"""Convolutions, matrix products and embeddings, in float, hybrid and integer arithmetic."""

from collections.abc import Callable

import numpy as np

from ptq.graph import Array, DType
from ptq.ops import Weights
from ptq.reference.fixed_point import Multiplier, rescale, round_away, wrap
from ptq.reference.indexing import checked
from ptq.reference.kernel import Node, Value, mixed, require

Product = Callable[[Array, Array], Array]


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
