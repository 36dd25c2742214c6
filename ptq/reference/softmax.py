"""Operators that normalize the last axis."""

import numpy as np

from ptq.graph import Array, DType
from ptq.reference.activations import interpolate, precisely, sampled
from ptq.reference.fixed_point import (
    ONE,
    Multiplier,
    bit_length,
    exp_of_negative,
    inverse_root,
    logarithm,
    reciprocal,
    rescale,
    saturate,
    shift_right,
    times,
)
from ptq.reference.kernel import Node, Value, plain, quantized


def _below_greatest(x: Array) -> Array:
    return np.asarray(x - x.max(-1, keepdims=True))


@plain("SOFTMAX")
def softmax(node: Node, x: Array) -> Array:
    powers = np.exp(_below_greatest(x) * node.option("beta", 0))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


@plain("LOG_SOFTMAX")
def log_softmax(node: Node, x: Array) -> Array:
    x = _below_greatest(x)
    return np.asarray(x - np.log(np.exp(x).sum(-1, keepdims=True)))


@plain("L2_NORMALIZATION")
def l2_normalization(node: Node, x: Array) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-6))


@quantized("SOFTMAX")
def quantized_softmax(node: Node, x: Value) -> Array:
    if x.form.dtype is DType.INT16:
        return _softmax_by_tables(node, x)
    _, powers, total = _exponentials(x, node.option("beta", 0))
    inverse, bits = reciprocal(total), node.out.dtype.bits
    y = shift_right(times(inverse.mantissa, powers), 12 - bits - inverse.exponent)
    return np.asarray(np.minimum(y, 2**bits - 1) + node.out.dtype.limits[0])


@quantized("LOG_SOFTMAX")
def quantized_log_softmax(node: Node, x: Value) -> Array:
    logits, _, total = _exponentials(x, 1)
    return node.store(shift_right(logits - logarithm(total), 22))


@quantized("L2_NORMALIZATION")
def quantized_l2_normalization(node: Node, x: Value) -> Array:
    inverse = inverse_root(np.square(x.steps).sum(-1, keepdims=True))
    return node.store(inverse.shifted(7).scale(x.steps))


def _exponentials(x: Value, beta: float) -> tuple[Array, Array, Array]:
    """The logits less the greatest in Q5, their exponentials in Q0, and the sum of those in Q12."""
    to_q5, gaps = Multiplier.of(min(beta * x.step * 2**26, ONE)), _below_greatest(x.steps)
    counts = -gaps <= (31 << 26) >> to_q5.exponent
    logits = np.where(counts, to_q5.scale(gaps), -ONE)
    powers = exp_of_negative(logits, 5) * counts
    return logits, powers, shift_right(powers, 12).sum(-1, keepdims=True)


def _softmax_by_tables(node: Node, x: Value) -> Array:
    real = node.rounding.softmax_table_type
    exp_table = sampled(precisely(np.exp), 10 / 65535, 32767, 2 / 65535, real)
    inverse_table = sampled(lambda x: 1 / (1 + x), 1 / 65535, -32768, 2 / 65535, real)
    ratio = x.step * node.option("beta", 0) / (10 / 65535)
    powers = interpolate(exp_table, saturate(rescale(_below_greatest(x.steps), ratio) + 32767, 16))
    total = powers.sum(-1, keepdims=True)
    length = bit_length(total)
    fraction = shift_right(total << 31 - length, 14) - 65536
    inverse = interpolate(inverse_table, saturate(fraction - 32768, 16))
    return node.store(shift_right(powers * inverse, length - 1))
