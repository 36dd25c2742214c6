"""Reductions over axes and over windows, and resizing."""

from collections.abc import Callable
from functools import reduce
from math import prod

import numpy as np

from ptq.graph import Array
from ptq.ops.weights import Patches
from ptq.reference.fixed_point import Multiplier, divide, rescale, round_away, shift_right
from ptq.reference.kernel import Node, Value, mixed, plain, quantized, stored

REDUCTIONS: dict[str, Callable[..., Array]] = {
    "MEAN": np.mean,
    "SUM": np.sum,
    "REDUCE_PROD": np.prod,
    "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
    "REDUCE_ANY": np.any,
    "REDUCE_ALL": np.all,
}


def _gathered(node: Node, x: Array, axes: Array) -> Array:
    """x in the shape of the output, with one more axis that holds the values to reduce."""
    reduced = sorted({range(x.ndim)[axis] for axis in axes.flat})
    moved = np.moveaxis(x, reduced, range(-len(reduced), 0))
    kept = x.ndim - len(reduced)
    rows = moved.reshape(*moved.shape[:kept], prod(moved.shape[kept:]))
    return np.expand_dims(rows, reduced) if node.option("keep_dims") else rows


@plain(*REDUCTIONS)
@stored("REDUCE_MAX", "REDUCE_MIN")
def reduction(node: Node, x: Array, axes: Array) -> Array:
    return REDUCTIONS[node.op.kind](_gathered(node, x, axes), -1)


@quantized("SUM")
def quantized_sum(node: Node, x: Value, axes: Value) -> Array:
    sums = _gathered(node, x.steps, axes.stored).sum(-1)
    return node.store(rescale(sums, x.step / node.out.step))


@quantized("MEAN")
def quantized_mean(node: Node, x: Value, axes: Value) -> Array:
    rows = _gathered(node, x.steps, axes.stored)
    count, (mantissa, exponent) = max(rows.shape[-1], 1), Multiplier.of(x.step / node.out.step)
    shift = min(count.bit_length() - 1, 31 + int(exponent))
    ratio = Multiplier((mantissa << shift) // count, exponent - shift)
    return node.store(ratio.scale(rows.sum(-1)))


@quantized("REDUCE_PROD")
def quantized_product(node: Node, x: Value, axes: Value) -> Array:
    factors = np.moveaxis(_gathered(node, x.steps, axes.stored), -1, 0)
    # Each factor brings its share of the rescaling, so that the running product stays small.
    share = Multiplier.of(x.step / node.out.step ** (1 / len(factors)))
    return node.store(share.scale_wide(reduce(lambda a, b: share.scale_wide(a * b), factors)))


@plain("CUMSUM")
def cumulative_sum(node: Node, x: Array, axis: Array) -> Array:
    order = slice(None, None, -1 if node.option("reverse") else 1)
    sums = np.moveaxis(x, axis.item(), 0)[order].cumsum(0)
    if node.option("exclusive"):
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, axis.item())


@stored("ARG_MAX", "ARG_MIN")
def arg_extreme(node: Node, x: Array, axis: Array) -> Array:
    return np.asarray((x.argmax if node.op.kind == "ARG_MAX" else x.argmin)(axis.item()))


@stored("TOPK_V2")
def top_k(node: Node, x: Array, count: Array) -> list[Array]:
    order = np.argsort(-x.astype(np.float64), kind="stable")[..., : count.item()]
    return [np.take_along_axis(x, order, -1), order]


def _pooled(node: Node, x: Array, function: Callable[..., Array], padding: float = 0) -> Array:
    patches = Patches(
        depth=1,
        kernel=(node.option("filter_height"), node.option("filter_width")),
        stride=(node.option("stride_h"), node.option("stride_w")),
        same_padding=node.option("padding") == "SAME",
    )
    return function(patches.windows(x, padding), (-2, -1))


@mixed("MAX_POOL_2D")
def max_pool(node: Node, x: Value) -> Array:
    y = _pooled(node, x.stored, np.max, x.stored.min())
    return node.store(y.astype(int) - node.out.zero) if x.form.is_quantized else node.activate(y)


@mixed("AVERAGE_POOL_2D")
def average_pool(node: Node, x: Value) -> Array:
    sums = _pooled(node, x.stored, np.sum)
    counts = _pooled(node, np.ones_like(x.stored[:1, ..., :1]), np.sum)
    if not x.form.is_quantized:
        return node.activate(sums / counts)
    return node.store(round_away(sums / counts) - node.out.zero)


def _spans(node: Node, old: int, new: int) -> tuple[int, int]:
    """The lengths of input and output that are laid over each other."""
    return (old - 1, new - 1) if node.option("align_corners") and new > 1 else (old, new)


def _positions(node: Node, old: int, new: int) -> Array:
    """Where each output pixel lies in the input."""
    source, target = _spans(node, old, new)
    pixels = np.arange(new, dtype=np.float32) + 0.5 * node.option("half_pixel_centers", False)
    return np.asarray(pixels * (np.float32(source) / np.float32(target)))


def _blend(x: Array, axis: int, low: Array, high: Array, share: Array, whole: int) -> Array:
    share = share.reshape(-1, *[1] * (3 - axis))
    before, after = (x.take(pixels.astype(int), axis, mode="clip") for pixels in (low, high))
    return np.asarray(before * (whole - share) + after * share)


@stored("RESIZE_NEAREST_NEIGHBOR")
def nearest(node: Node, x: Array, size: Array) -> Array:
    for axis, new in enumerate(size.tolist(), 1):
        at = _positions(node, x.shape[axis], new)
        pixels = round_away(at) if node.option("align_corners") else np.floor(at)
        x = x.take(pixels.astype(int), axis, mode="clip")
    return x


@stored("RESIZE_BILINEAR")
def bilinear(node: Node, x: Array, size: Array) -> Array:
    if x.dtype.kind == "i":
        return _bilinear_in_fixed_point(node, x, size)
    for axis, new in enumerate(size.tolist(), 1):
        at = _positions(node, x.shape[axis], new) - 0.5 * node.option("half_pixel_centers", False)
        x = _blend(x, axis, np.floor(at), np.ceil(at), at % 1, 1)
    return round_away(x) if node.out.dtype.is_integer else x


def _bilinear_in_fixed_point(node: Node, x: Array, size: Array) -> Array:
    """Positions have ten bits after the point."""
    for axis, new in enumerate(size.tolist(), 1):
        source, target = _spans(node, x.shape[axis], new)
        step = (1024 * source + target // 2) // target
        at = np.arange(new) * step + (step // 2 - 512) * node.option("half_pixel_centers", False)
        low = divide(at, 1024)
        x = _blend(x, axis, low, divide(at + 1023, 1024), at - 1024 * low, 1024)
    return shift_right(x, 20)
