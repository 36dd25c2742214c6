"""LOGISTIC and TANH."""

import numpy as np

from ptq.graph import Array, DType
from ptq.reference.fixed_point import (
    ONE,
    Multiplier,
    exp_of_negative,
    saturate,
    shift_right,
    two_over_one_plus,
)
from ptq.reference.kernel import Node, Value, plain, quantized
from ptq.reference.tables import precisely, tabulated

# The int16 kernels share a table of the logistic function in steps of 1/24, in which these
# entries are one more than the nearest value.
_RAISED = [
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40),
    *(41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
]
_TABLE = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int64)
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
