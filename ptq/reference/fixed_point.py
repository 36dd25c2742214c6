"""The fixed-point arithmetic of integer kernels, on int64 arrays that hold 32-bit values.

A number in Qn stands for itself divided by 2^(31 - n): it has n integer bits.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ptq.graph import Array

Integers = Array | int
ONE = 2**31 - 1
"""The nearest that Q0 comes to 1."""


def q0(real: float, bits: int = 32) -> int:
    return round(real * (1 << bits - 1))


def round_away(x: ArrayLike) -> Array:
    """The nearest whole number, in the same float type. Ties go away from zero."""
    fraction, whole = np.modf(x)
    return np.asarray(whole + np.trunc(2 * fraction))


def saturate(x: Integers, bits: int = 32) -> Array:
    return np.asarray(np.clip(x, -(1 << bits - 1), (1 << bits - 1) - 1))


def wrap(x: Integers, bits: int = 32) -> Array:
    """What is left of x in a register of this width."""
    return np.asarray(x).astype(f"int{bits}").astype(np.int64)


def times(a: Integers, b: Integers, bits: int = 32) -> Array:
    """The product of a Qm and a Qn number, in Q(m + n). Ties go up."""
    return np.asarray(np.multiply(a, b, dtype=np.int64) + (1 << bits - 2) >> bits - 1)


def shift_right(x: Array, count: Integers) -> Array:
    """x / 2^count. Ties go away from zero."""
    half = np.left_shift(1, count, dtype=np.int64) >> 1
    return np.asarray(np.sign(x) * (np.abs(x) + half >> count))


def divide(a: Array, b: Integers) -> Array:
    """a / b, rounded towards zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


def bit_length(x: Integers) -> Array:
    return np.asarray(np.frexp(x)[1], np.int64)


class Multiplier(NamedTuple):
    """The real number `mantissa * 2^(exponent - 31)`, or an array of them."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> Multiplier:
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        mantissa = round_away(fraction * 2**31).astype(np.int64)
        carry = mantissa == 2**31
        exponent = exponent.astype(np.int64) + carry
        is_large_enough = exponent >= -31
        return cls((mantissa >> carry) * is_large_enough, exponent * is_large_enough)

    @property
    def short_mantissa(self) -> Array:
        return saturate(self.mantissa + 2**15 >> 16, 16)

    def shifted(self, bits: Integers) -> Multiplier:
        return Multiplier(self.mantissa, self.exponent + bits)

    def scale(self, x: Integers) -> Array:
        """Multiplies 32-bit values. It rounds twice: after the product and after the shift."""
        raised = wrap(x << np.maximum(self.exponent, 0))
        return shift_right(times(raised, self.mantissa), np.maximum(-self.exponent, 0))

    def scale_wide(self, x: Array) -> Array:
        """Multiplies 64-bit sums. It rounds once, but keeps only 16 bits of the mantissa."""
        count = 15 - self.exponent
        return wrap(x * self.short_mantissa + (1 << count - 1) >> count)


def rescale(x: Integers, real: ArrayLike) -> Array:
    return Multiplier.of(real).scale(x)


def exp_of_negative(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """exp(x) in Q0, for x <= 0."""
    mul, fixed = partial(times, bits=bits), partial(q0, bits=bits)
    quarter = 1 << bits - 3 - integer_bits
    near = x % quarter - quarter
    # A Taylor series around -1/8 covers [-1/4, 0); each bit of the rest is a constant factor.
    t = (near << integer_bits) + fixed(1 / 8)
    t2 = mul(t, t)
    higher = mul(shift_right(mul(t2, t2), 2) + mul(t2, t), fixed(1 / 3))
    centre = fixed(np.exp(-1 / 8))
    y = saturate(centre + mul(centre, t + shift_right(higher + t2, 1)), bits)
    for bit in range(integer_bits + 2):
        y = np.where((near - x) & quarter << bit, mul(y, fixed(np.exp(-(2**bit) / 4))), y)
    return np.where(x == 0, fixed(1) - 1, y)


def two_over_one_plus(x: Array, bits: int = 32) -> Array:
    """2 / (1 + x) in Q2, for x in Q0 and in [0, 1], by three of Newton's steps."""
    mul, fixed = partial(times, bits=bits), partial(q0, bits=bits)
    half = x + fixed(1) >> 1
    y = fixed(12 / 17) + mul(half, fixed(-8 / 17))
    for _ in range(3):
        y = y + saturate(4 * mul(y, fixed(1 / 4) - mul(half, y)), bits)
    return y


def reciprocal(x: Array) -> Multiplier:
    """1 / x, for whole x > 0."""
    length = bit_length(x)
    return Multiplier(saturate(2 * two_over_one_plus((x << 32 - length) - 2**31)), 1 - length)


def inverse_root(x: Array) -> Multiplier:
    """1 / sqrt(x), for whole x >= 0, by five of Newton's steps in Q3. 0 counts as 1."""
    pairs = (31 - bit_length(x)) // 2 - 1
    normal = np.where(pairs < 0, x >> 2, x << 2 * np.maximum(pairs, 0))
    half = shift_right(normal >> 1, 1)
    y = np.full_like(x, 2**28)
    for _ in range(5):
        cube = saturate(64 * times(times(y, y), y))
        y = saturate(8 * (times(3 << 27, y) - times(half, cube)))
    exponent = pairs - 11
    mantissa = times(y, q0(0.5**0.5)) << np.maximum(exponent, 0)
    return Multiplier(np.where(x > 1, mantissa, ONE), np.minimum(exponent, 0))


def logarithm(x: Array) -> Array:
    """log(x) in Q5, for x >= 1 in Q12: a whole number of half octaves, and a rational function."""
    root, fourth = q0(0.5**0.5), 2**0.25
    length, lowered = bit_length(x), bit_length(times(x, root))
    r = np.minimum(saturate(2 * times(x << 31 - length, root)), saturate(x << 31 - lowered))
    octaves = np.maximum(4 * length - 79, 4 * lowered - 77) << 23
    mean, gap = r + q0(1 / fourth) + 1 >> 1, 2 * (r - q0(1 / fourth))
    square = times(gap, gap)
    above = times(gap, r) + times(times(gap, square), q0(11 / 240 * fourth))
    below = times(mean, q0(2 / fourth - fourth) + gap + times(square, q0(fourth / 20)))
    inverse = saturate(2 * two_over_one_plus(below + times(gap, q0(fourth / 4))))
    return saturate(2 * (times(octaves, q0(np.log(2))) + times(shift_right(above, 6), inverse)))
