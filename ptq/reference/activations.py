"""Functions of one value, and the tables by which the runtimes compute them in integers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ptq.graph import Array, DType
from ptq.reference.fixed_point import (
    ONE,
    Multiplier,
    divide,
    exp_of_negative,
    inverse_root,
    rescale,
    round_away,
    saturate,
    shift_right,
    times,
    two_over_one_plus,
    wrap,
)
from ptq.reference.kernel import BOUNDS, FloatType, Node, Value, plain, quantized, require

Function = Callable[[Array], Array]

_TABLE = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int64)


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


FUNCTIONS: dict[str, Function] = {
    "ABS": np.abs,
    "NEG": np.negative,
    "SIGN": np.sign,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "ROUND": np.rint,
    "SQUARE": np.square,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "EXP": precisely(np.exp),
    "LOG": precisely(np.log),
    "SIN": np.sin,
    "COS": np.cos,
    "ELU": lambda x: np.where(x < 0, precisely(np.expm1)(x), x),
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LOGICAL_NOT": np.logical_not,
}


@plain(*FUNCTIONS)
def unary(node: Node, x: Array) -> Array:
    return FUNCTIONS[node.op.kind](x)


@plain(*BOUNDS)
def relu(node: Node, x: Array) -> Array:
    return node.activate(x)


@plain("LEAKY_RELU", "PRELU")
def leaky_relu(node: Node, x: Array, alpha: Array | None = None) -> Array:
    return np.where(x >= 0, x, x * node.option("alpha", alpha))


@plain("GELU")
def gelu(node: Node, x: Array) -> Array:
    from scipy.special import erfc  # Slow to import, and every command imports this module.

    if node.option("approximate"):
        inner = (2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)
        return np.asarray(0.5 * x * (1 + precisely(np.tanh)(inner)))
    return np.asarray(0.5 * x * precisely(erfc)(x * -(0.5**0.5)))


@quantized(*BOUNDS, "ABS")
def quantized_relu(node: Node, x: Value) -> Array:
    steps = np.abs(x.steps) if node.op.kind == "ABS" else x.steps
    return node.store(rescale(steps, x.step / node.out.step))


@quantized("LEAKY_RELU", "PRELU")
def quantized_leaky_relu(node: Node, x: Value, alpha: Value | None = None) -> Array:
    slopes, unit = (1, node.option("alpha")) if alpha is None else (alpha.steps, alpha.step)
    below = rescale(x.steps * slopes, x.step * unit / node.out.step)
    return node.store(np.where(x.steps >= 0, rescale(x.steps, x.step / node.out.step), below))


@quantized("HARD_SWISH")
def quantized_hard_swish(node: Node, x: Value) -> Array:
    fine, step = x.steps << 7, x.step / 128
    to_output, to_gate = Multiplier.of(step / node.out.step), Multiplier.of(step / (3 / 32768))
    # The gate is x / 3, saturated to [-1, 1] and then moved to [0, 1].
    if to_gate.exponent > 0:
        raised = saturate(fine << to_gate.exponent - 1, 16)
        gate = saturate(2 * times(raised, to_gate.short_mantissa, 16), 16)
    else:
        gate = shift_right(times(fine, to_gate.short_mantissa, 16), -to_gate.exponent)
    gated = divide((gate + 32768 >> 1) * times(fine, to_output.short_mantissa, 16), 32768)
    return node.store(shift_right(gated, -to_output.exponent))


@quantized("EXP", "ELU")
def quantized_exp(node: Node, x: Value) -> Array:
    return tabulated(node, FUNCTIONS[node.op.kind], x)


@quantized("GELU")
def quantized_gelu(node: Node, x: Value) -> Array:
    return tabulated(node, partial(gelu, node), x)


@quantized("LOG")
def quantized_log(node: Node, x: Value) -> Array:
    return tabulated(node, lambda x: np.where(x > 0, FUNCTIONS["LOG"](x), node.out.span[0]), x)


@quantized("SQRT")
def quantized_sqrt(node: Node, x: Value) -> Array:
    require((x.steps >= 0).all(), "an input is negative")
    return node.store(np.trunc(np.sqrt(x.real) / node.out.step))


@quantized("RSQRT")
def quantized_rsqrt(node: Node, x: Value) -> Array:
    if x.form.dtype is DType.INT16 and node.rounding.prefers_tables:
        return tabulated(node, lambda x: np.where(x > 0, 1 / np.sqrt(x), node.out.span[1]), x)
    require((x.steps >= 0).all(), "an input is negative")
    ratio = Multiplier.of(1 / (np.sqrt(x.step) * node.out.step))
    y = ratio.shifted(-20).scale(inverse_root(x.steps).shifted(20).scale(1))
    return node.store(np.where(x.steps == 0, np.inf, y))


# The int16 kernels share a table of the logistic function in steps of 1/24, in which these
# entries are one more than the nearest value.
_RAISED = [
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40),
    *(41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
]
_TABLE[_RAISED] += 1


@plain("LOGISTIC")
def logistic(node: Node, x: Array) -> Array:
    return np.asarray(1 / (1 + precisely(np.exp)(-x)))


@plain("TANH")
def tanh(node: Node, x: Array) -> Array:
    return precisely(np.tanh)(x)


@quantized("LOGISTIC")
def quantized_logistic(node: Node, x: Value) -> Array:
    if x.form.dtype is DType.INT16:
        return logistic_from_table(_table_input(x, exact_powers=[-12]))
    if node.rounding.prefers_tables:
        return tabulated(node, lambda x: logistic(node, x), x)
    y = saturate(2 * two_over_one_plus(_decay(x, 4)))
    return node.store(shift_right(np.where(x.steps < 0, ONE - y, y), 23))


@quantized("TANH")
def quantized_tanh(node: Node, x: Value) -> Array:
    if x.form.dtype is DType.INT16:
        return tanh_from_table(_table_input(x, exact_powers=[-12, -11]))
    if node.rounding.prefers_tables:
        return tabulated(node, lambda x: tanh(node, x), x)
    y = saturate(4 * (two_over_one_plus(_decay(x, 5)) - 2**29))
    return node.store(shift_right(np.sign(x.steps) * y, 24))


def logistic_from_table(x: Array) -> Array:
    """From steps of 1/12288 to steps of 2^-15."""
    y = _from_table(x, 9, beyond=32767 << 10)
    return np.asarray(np.where(x >= 0, y + 512 >> 10, 2**25 - y + 511 >> 10))


def tanh_from_table(x: Array) -> Array:
    y = _from_table(x, 8, beyond=65535 << 8)
    return np.asarray(np.where(x >= 0, y - 2**23 + 128 >> 8, 2**23 - y + 127 >> 8))


def _decay(x: Value, integer_bits: int) -> Array:
    """exp(-|x|) in Q0; with five integer bits instead of four, exp(-2|x|)."""
    to_q4 = Multiplier.of(x.step * 2**27)
    is_near = np.abs(x.steps) < (15 << 27) >> to_q4.exponent
    return exp_of_negative(-np.abs(to_q4.scale(x.steps * is_near)), integer_bits) * is_near


def _table_input(x: Value, exact_powers: list[int]) -> Array:
    """x in steps of 1/12288. A scale that is all but one of some powers of two counts as it."""
    for power in exact_powers:
        if abs(np.log2(x.step) - power) < 1e-3:
            return np.asarray(x.steps * 3 << power + 12)
    factor, shift = 12288 * x.step, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = 2 * factor, shift + 1
    return np.asarray(x.steps * int(factor) + (1 << shift >> 1) >> shift)


def _from_table(x: Array, bits: int, beyond: int) -> Array:
    """Interpolates at |x| / 2^bits. The result has `bits` more bits than the table."""
    entry, rest = np.divmod(np.abs(x), 1 << bits)
    left, right = _TABLE.take(entry, mode="clip"), _TABLE.take(entry + 1, mode="clip")
    return np.where(entry < 255, (left << bits) + rest * (right - left), beyond)
