"""Resizing images."""

import numpy as np

from ptq.graph import Array
from ptq.reference.fixed_point import divide, round_away, shift_right
from ptq.reference.kernel import Node, stored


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
