"""Resizes by a factor that the target does not take."""

from collections.abc import Iterator

import numpy as np

from ptq.plugin import Array, Operator, Options, PassContext

from ._shapes import Moves, ShapeLowering

_MOST_WEIGHTS = 1 << 20
"""Of a matrix that resizes one axis."""


class LowerResizes(ShapeLowering):
    kinds = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    note = "lower_resizes: rewrote {}, since the target limits the factors of a resize."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Moves]:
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
    """Where each pixel of the result lies in the input. Kernels work this out in float32."""
    corners = bool(op.option("align_corners")) and new > 1
    half = np.float32(0.5 * op.option("half_pixel_centers", False))
    step = np.float32(old - corners) / np.float32(new - corners)
    places = (np.arange(new, dtype=np.float32) + half) * step
    if op.kind == "RESIZE_BILINEAR":
        return np.asarray(np.clip(places - half, 0, old - 1))
    rounding = 0.5 if op.option("align_corners") else 0
    return np.asarray(np.minimum(np.floor(places.astype(float) + rounding), old - 1))


def _as_copies(op: Operator, places: list[Array]) -> Moves:
    new, x = Moves(op), op.operands[0]
    for axis in (2, 1):
        x = new.taken(x, axis, places[axis - 1].astype(int).tolist())
    return new.finish(x)


def _as_pool(op: Operator) -> Moves:
    window = dict.fromkeys(("stride_h", "stride_w", "filter_height", "filter_width"), 2)
    options, new = Options("Pool2DOptions", padding="VALID", **window), Moves(op)
    new.add("AVERAGE_POOL_2D", op.inputs[0], options=options)
    return new


def _as_blurred_copies(op: Operator, factors: list[int], resizes: bool) -> Moves:
    """Repeats each pixel, and then averages over the width of one: steps become ramps."""
    new, x, shape = Moves(op), op.operands[0], op.outputs[0].shape
    if resizes:
        options = Options("ResizeNearestNeighborOptions", half_pixel_centers=True)
        x = new.on("RESIZE_NEAREST_NEIGHBOR", x, op.inputs[1], shape=shape, options=options)
    else:
        for axis in (2, 1):
            x = new.taken(x, axis, np.arange(x.shape[axis]).repeat(factors[axis - 1]).tolist())
    if op.option("half_pixel_centers"):
        amounts = [(n // 2, n // 2) for n in factors]
        taps = [np.ones(n) if n % 2 else np.convolve(np.ones(n), [0.5, 0.5]) for n in factors]
    else:
        amounts, taps = [(0, n - 1) for n in factors], [np.ones(n) for n in factors]
    box = np.outer(*taps) / np.prod(factors)
    x = new.padded(x, amounts, mirrors=True)
    return new.finish(new.filtered(x, box, shape, padding="VALID", stride_h=1, stride_w=1))


def _as_matrices(op: Operator, places: list[Array]) -> Moves:
    """Along each axis it is a linear map, which a layer applies once that axis comes last."""
    new, x = Moves(op), op.operands[0]
    options = Options("FullyConnectedOptions", keep_num_dims=True)
    for axis, at in enumerate(places, 1):
        if len(at) == x.shape[axis]:
            continue
        shares = new.constant((1 - abs(at[:, None] - np.arange(x.shape[axis]))).clip(0))
        rows = new.transposed(new.around(x, axis), (0, 2, 1))
        shape = (*rows.shape[:2], len(at))
        rows = new.on("FULLY_CONNECTED", rows, shares, None, shape=shape, options=options)
        shape = (*x.shape[:axis], len(at), *x.shape[axis + 1 :])
        x = new.shaped(new.transposed(rows, (0, 2, 1)), shape)
    return new.finish(x)
