"""Convolutions and pools whose stride, padding or window exceeds a limit of the target."""

from collections.abc import Iterator
from math import prod

import numpy as np

from ptq.plugin import Array, Operator, Options, PassContext, Side, sides_of

from ._shapes import Moves, ShapeLowering

_ACTIVATION = "fused_activation_function"


class LowerWindows(ShapeLowering):
    kinds = ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D")
    note = "lower_windows: rewrote {}, since the target limits strides, padding and windows."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Moves]:
        if not (sides := sides_of(op)):
            return
        is_whole = all(s.result == 1 and s.taps - s.padding[0] >= s.size for s in sides)
        if op.kind.endswith("POOL_2D") and is_whole and op.option(_ACTIVATION) == "NONE":
            yield _as_reduction(op)
        is_padded = any(any(side.padding) for side in sides)
        if op.kind == "AVERAGE_POOL_2D" and is_padded:
            yield from _as_depthwise(op, sides)
        # A mirror shows a window only values that it already sees, so its maximum stays.
        elif op.kind != "MAX_POOL_2D" or all(max(side.padding) <= side.size for side in sides):
            yield from _without_padding(op, op, sides)


def _finer_strides(sides: list[Side]) -> list[tuple[int, ...]]:
    """The strides themselves, and then ever smaller divisors."""
    divisors = [[n for n in range(1, side.stride + 1) if side.stride % n == 0] for side in sides]
    bounds = sorted({n for each in divisors for n in each}, reverse=True)
    return [tuple(max(n for n in each if n <= most) for each in divisors) for most in bounds]


def _without_padding(old: Operator, op: Operator, sides: list[Side]) -> Iterator[Moves]:
    """Pads beforehand. Of the results of a finer stride, it keeps those of the old one."""
    assert op.options is not None
    mirrors, depth = op.kind == "MAX_POOL_2D", op.outputs[0].shape[3]
    for strides in _finer_strides(sides):
        new = Moves(old)
        x = new.padded(op.operands[0], [side.padding for side in sides], mirrors=mirrors)
        steps = [side.stride // stride for side, stride in zip(sides, strides, strict=True)]
        if steps == [1, 1] and not mirrors:
            x = new.joined([x], 3)  # A copy, which keeps a compiler from merging the PAD back in.
        axes = zip(x.shape[1:3], sides, strides, strict=True)
        shape = (x.shape[0], *((n - side.reach) // stride + 1 for n, side, stride in axes), depth)
        options = op.options.replace(padding="VALID", stride_h=strides[0], stride_w=strides[1])
        y = new.on(op.kind, x, *op.inputs[1:], shape=shape, options=options)
        new.sliced(y, {axis: range(0, shape[axis], steps[axis - 1]) for axis in (1, 2)})
        yield new


def _as_depthwise(pool: Operator, sides: list[Side]) -> Iterator[Moves]:
    """An average pool does not count its padding, so a factor makes up for the zeros."""
    plain, kernel = Moves(pool), [side.taps for side in sides]
    fields = {name: pool.option(name) for name in ("padding", "stride_h", "stride_w")}
    taps = np.full(kernel, 1 / prod(kernel))
    plain.filtered(pool.operands[0], taps, pool.outputs[0].shape, **fields)
    for new in [plain, *_without_padding(pool, plain.ops[0], sides)]:
        factors = new.constant(1 / _coverage(sides)[None, :, :, None])
        new.binary("MUL", new.ops[-1].outputs[0], factors, fused=pool.option(_ACTIVATION))
        yield new


def _coverage(sides: list[Side]) -> Array:
    """The share of each window that lies in the image."""
    shares = []
    for side in sides:
        starts = np.arange(side.result) * side.stride - side.padding[0]
        shares.append((np.minimum(starts + side.taps, side.size) - starts.clip(0)) / side.taps)
    return np.outer(shares[0], shares[1])


def _as_reduction(pool: Operator) -> Moves:
    new, kind = Moves(pool), "MEAN" if pool.kind == "AVERAGE_POOL_2D" else "REDUCE_MAX"
    options = Options("ReducerOptions", keep_dims=True)
    new.add(kind, pool.inputs[0], new.ints([1, 2]), options=options)
    return new
