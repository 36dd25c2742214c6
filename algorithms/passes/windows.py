"""Passes that work around a target's limits on convolutions, pools and resizes of images."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ptq.plugin import (
    Array,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Side,
    Status,
    bias_of,
    sides_of,
)

from .shapes import has_fixed_shapes

_MOST_WEIGHTS = 1 << 20
"""The greatest size of a matrix that resizes one axis."""


class LowerWindows(Pass):
    """Rewrites convolutions and pools whose stride, padding or window exceeds a limit."""

    keeps_activations = True
    replaces_if = (Status.REFUSED,)
    replaces = ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D")
    note = "lower_windows: rewrote {}, since the target limits strides, padding and windows."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not has_fixed_shapes(op) or not (sides := sides_of(op)):
            return
        is_whole = all(s.result == 1 and s.taps - s.padding[0] >= s.size for s in sides)
        if op.kind.endswith("POOL_2D") and is_whole and op.fused == "NONE":
            yield _as_reduction(op)
        is_padded = any(any(side.padding) for side in sides)
        if op.kind == "AVERAGE_POOL_2D" and is_padded:
            yield from _as_depthwise(op, sides)
        # A mirror shows a window only values that it already sees, so its maximum stays.
        elif op.kind != "MAX_POOL_2D" or all(max(side.padding) <= side.size for side in sides):
            yield from _without_padding(op, op, sides)


def _finer_strides(sides: list[Side]) -> list[tuple[int, ...]]:
    """Returns the strides themselves, and then ever smaller divisors of them."""
    divisors = [[n for n in range(1, side.stride + 1) if side.stride % n == 0] for side in sides]
    bounds = sorted({n for each in divisors for n in each}, reverse=True)
    return [tuple(max(n for n in each if n <= most) for each in divisors) for most in bounds]


def _without_padding(old: Operator, op: Operator, sides: list[Side]) -> Iterator[OpBuilder]:
    """Yields `op` after an explicit padding, at ever finer strides whose output is subsampled."""
    assert op.options is not None
    mirrors, depth = op.kind == "MAX_POOL_2D", op.outputs[0].shape[3]
    for strides in _finer_strides(sides):
        new = OpBuilder(old)
        x = new.pad(op.operands[0], [side.padding for side in sides], mirrors=mirrors)
        steps = [side.stride // stride for side, stride in zip(sides, strides, strict=True)]
        if steps == [1, 1] and not mirrors:
            # A copy, which keeps a compiler from merging the PAD back in.
            x = new.concatenate([x], 3)
        axes = zip(x.shape[1:3], sides, strides, strict=True)
        shape = (x.shape[0], *((n - side.reach) // stride + 1 for n, side, stride in axes), depth)
        options = op.options.replace(padding="VALID", stride_h=strides[0], stride_w=strides[1])
        y = new.batched(op.kind, x, *op.inputs[1:], shape=shape, options=options)
        new.slice(y, {axis: range(0, shape[axis], steps[axis - 1]) for axis in (1, 2)})
        yield new


def _as_depthwise(pool: Operator, sides: list[Side]) -> Iterator[OpBuilder]:
    """Yields an average pool as a depthwise layer, and a MUL that discounts the padding."""
    plain, kernel = OpBuilder(pool), [side.taps for side in sides]
    fields = {name: pool.option(name) for name in ("padding", "stride_h", "stride_w")}
    taps = np.full(kernel, 1 / prod(kernel))
    plain.depthwise(pool.operands[0], taps, pool.outputs[0].shape, **fields)
    for new in [plain, *_without_padding(pool, plain.ops[0], sides)]:
        factors = new.constant(1 / _coverage(sides)[None, :, :, None])
        new.binary("MUL", new.ops[-1].outputs[0], factors, fused=pool.fused)
        yield new


def _coverage(sides: list[Side]) -> Array:
    """Returns the share of each window that lies inside the image."""
    shares = []
    for side in sides:
        starts = np.arange(side.result) * side.stride - side.padding[0]
        shares.append((np.minimum(starts + side.taps, side.size) - starts.clip(0)) / side.taps)
    return np.outer(shares[0], shares[1])


def _as_reduction(pool: Operator) -> OpBuilder:
    new, kind = OpBuilder(pool), "MEAN" if pool.kind == "AVERAGE_POOL_2D" else "REDUCE_MAX"
    options = Options("ReducerOptions", keep_dims=True)
    new.add(kind, pool.inputs[0], new.ints([1, 2]), options=options)
    return new


class _Phases(NamedTuple):
    """The geometry, along one axis, of the convolutions that replace a transposed one."""

    taps: int
    padding: tuple[int, int]
    length: int
    kept: range
    """Which of the interleaved pixels of all phases are in the output."""

    @classmethod
    def of(cls, side: Side) -> _Phases:
        taps = -(-side.taps // side.stride)
        skipped, start = divmod(side.padding[0], side.stride)
        length = max(-(-(start + side.result) // side.stride), side.size - skipped)
        padding = (taps - 1 - skipped, length + skipped - side.size)
        return cls(taps, padding, length, range(start, start + side.result))


class LowerTransposedConvolutions(Pass):
    """Writes a transposed convolution as ordinary ones, with the same weights and cost.

    With stride s, the output pixels fall into s phases along each axis, and each phase sees every
    s-th tap of the kernel. One convolution computes a phase of the rows, with the phases of the
    columns side by side in its channels. Concatenated along the width, the results lie in memory
    as the image does.
    """

    keeps_activations = True
    replaces_if = (Status.REFUSED,)
    replaces = ("TRANSPOSE_CONV",)
    note = (
        "lower_transposed_convolutions: CONV_2D replaces {}, since the target limits strides and "
        "sizes."
    )

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not has_fixed_shapes(op):
            return
        size, weights, x = op.operands[:3]
        parameters = filter(None, (size, weights, bias := bias_of(op)))
        if not (sides := sides_of(op)) or not all(each.is_constant for each in parameters):
            return
        new, (down, across) = OpBuilder(op), map(_Phases.of, sides)
        (rows, columns), depth = (side.stride for side in sides), weights.shape[0]
        spare = [(0, -side.taps % side.stride) for side in sides]
        taps = np.pad(weights.real(), [(0, 0), *spare, (0, 0)])
        taps = taps.reshape(depth, down.taps, rows, across.taps, columns, -1)[:, ::-1, :, ::-1]
        kernels = taps.transpose(2, 4, 0, 1, 3, 5).reshape(
            rows, columns * depth, down.taps, across.taps, -1
        )
        offsets = np.tile(bias.real().ravel() if bias else np.zeros(depth), columns)
        dense = Options("Conv2DOptions", padding="VALID", stride_h=1, stride_w=1)
        options = dense.replace(fused_activation_function=op.fused)
        x = new.pad(x, [down.padding, across.padding])
        shape = (x.shape[0], down.length, across.length, columns * depth)
        parts = [
            new.batched(
                "CONV_2D", x, *map(new.constant, (kernel, offsets)), shape=shape, options=options
            )
            for kernel in kernels
        ]
        y = new.concatenate(parts, 2) if rows > 1 else parts[0]
        y = new.view(y, (x.shape[0], down.length * rows, across.length * columns, depth))
        yield new.finish(new.slice(y, {1: down.kept, 2: across.kept}))


class LowerResizes(Pass):
    """Rewrites resizes by a factor that the target refuses."""

    keeps_activations = True
    replaces_if = (Status.REFUSED,)
    replaces = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    note = "lower_resizes: rewrote {}, since the target limits the factors of a resize."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not has_fixed_shapes(op):
            return
        (x, size), y = op.operands, op.outputs[0]
        if not size.is_constant or not len(x.shape) == len(y.shape) == 4:
            return
        sizes = list(zip(x.shape[1:3], y.shape[1:3], strict=True))
        places = [_places(op, old, new) for old, new in sizes]
        if not any((each % 1).any() for each in places):
            yield _as_copies(op, places)
            return
        if op.option("half_pixel_centers") and all(old == 2 * new for old, new in sizes):
            yield _as_pool(op)
        if not op.option("align_corners") and all(new % old == 0 for old, new in sizes):
            factors = [new // old for old, new in sizes]
            yield from (_as_blurred_copies(op, factors, resizes) for resizes in (True, False))
        if all(old * new <= _MOST_WEIGHTS for old, new in sizes):
            yield _as_matrices(op, places)


def _places(op: Operator, old: int, new: int) -> Array:
    """Returns the input coordinate of each output pixel, in float32 as kernels compute it."""
    corners = bool(op.option("align_corners")) and new > 1
    half = np.float32(0.5 * op.option("half_pixel_centers", False))
    step = np.float32(old - corners) / np.float32(new - corners)
    places = (np.arange(new, dtype=np.float32) + half) * step
    if op.kind == "RESIZE_BILINEAR":
        return np.asarray(np.clip(places - half, 0, old - 1))
    rounding = 0.5 if op.option("align_corners") else 0
    return np.asarray(np.minimum(np.floor(places.astype(float) + rounding), old - 1))


def _as_copies(op: Operator, places: list[Array]) -> OpBuilder:
    new, x = OpBuilder(op), op.operands[0]
    for axis in (2, 1):
        x = new.take(x, axis, places[axis - 1].astype(int).tolist())
    return new.finish(x)


def _as_pool(op: Operator) -> OpBuilder:
    window = dict.fromkeys(("stride_h", "stride_w", "filter_height", "filter_width"), 2)
    options, new = Options("Pool2DOptions", padding="VALID", **window), OpBuilder(op)
    new.add("AVERAGE_POOL_2D", op.inputs[0], options=options)
    return new


def _as_blurred_copies(op: Operator, factors: list[int], resizes: bool) -> OpBuilder:
    """Interpolates linearly by repeating each pixel and applying a box filter."""
    new, x, shape = OpBuilder(op), op.operands[0], op.outputs[0].shape
    if resizes:
        options = Options("ResizeNearestNeighborOptions", half_pixel_centers=True)
        x = new.batched("RESIZE_NEAREST_NEIGHBOR", x, op.inputs[1], shape=shape, options=options)
    else:
        for axis in (2, 1):
            x = new.take(x, axis, np.arange(x.shape[axis]).repeat(factors[axis - 1]).tolist())
    if op.option("half_pixel_centers"):
        amounts = [(n // 2, n // 2) for n in factors]
        taps = [np.ones(n) if n % 2 else np.convolve(np.ones(n), [0.5, 0.5]) for n in factors]
    else:
        amounts, taps = [(0, n - 1) for n in factors], [np.ones(n) for n in factors]
    box = np.outer(*taps) / np.prod(factors)
    x = new.pad(x, amounts, mirrors=True)
    return new.finish(new.depthwise(x, box, shape, padding="VALID", stride_h=1, stride_w=1))


def _as_matrices(op: Operator, places: list[Array]) -> OpBuilder:
    """Resizes each axis with a FULLY_CONNECTED, after moving that axis to the end."""
    new, x = OpBuilder(op), op.operands[0]
    options = Options("FullyConnectedOptions", keep_num_dims=True)
    for axis, at in enumerate(places, 1):
        if len(at) == x.shape[axis]:
            continue
        shares = new.constant((1 - abs(at[:, None] - np.arange(x.shape[axis]))).clip(0))
        rows = new.transpose(new.three_axes(x, axis), (0, 2, 1))
        shape = (*rows.shape[:2], len(at))
        rows = new.batched("FULLY_CONNECTED", rows, shares, None, shape=shape, options=options)
        shape = (*x.shape[:axis], len(at), *x.shape[axis + 1 :])
        x = new.view(new.transpose(rows, (0, 2, 1)), shape)
    return new.finish(x)
