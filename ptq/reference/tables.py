"""Functions of one quantized value, by the tables that the runtimes build for them."""

from collections.abc import Callable

import numpy as np

from ptq.graph import Array, DType
from ptq.reference.fixed_point import round_away, saturate, wrap
from ptq.reference.kernel import Node, Value
from ptq.reference.rounding import FloatType

Function = Callable[[Array], Array]


def precisely(function: Function) -> Function:
    """Rounds the result correctly, as C libraries nearly do; numpy's float32 routines do not."""
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def tabulated(node: Node, function: Function, x: Value) -> Array:
    """`function` of x, in the form of the output."""
    if x.form.dtype is DType.INT16:
        return interpolate(sampled(function, x.step, 0, node.out.step, np.float32), x.steps)
    return node.store(round_away(function(x.real) * (1 / node.out.scale[0])))


def sampled(function: Function, step: float, zero: int, out_step: float, real: FloatType) -> Array:
    """The ends of 512 segments over int16, each moved to halve the error at its middle."""
    ends = np.array([-32768, 32767], real)
    low, high = (ends - zero) * step
    gain, width = 65536 / np.diff(ends * out_step), (high - low) / 512
    points = low + np.arange(513, dtype=real) * width
    exact, middles = function(points) * gain, function(points[:-1] + width / 2) * gain
    table = round_away(exact)
    errors = round_away((exact[1:] + table[:-1]) / 2) - round_away(middles)
    table[:-1] -= round_away(np.nan_to_num(errors) / 2)
    return saturate(table, 16).astype(np.int64)


def interpolate(table: Array, x: Array) -> Array:
    segment = 256 + (x >> 7)
    slope = wrap(np.diff(table), 16)[segment]
    return wrap(table[segment] + (slope * (x & 127) + 64 >> 7), 16)
