"""Operators that combine values one by one, or change how they are stored."""

from collections.abc import Callable

import numpy as np

from ptq.graph import Array, DType
from ptq.graph.forms import PLAIN
from ptq.ops.levels import Levels
from ptq.reference.fixed_point import (
    Multiplier,
    bit_length,
    divide,
    reciprocal,
    rescale,
    round_away,
    times,
)
from ptq.reference.kernel import Node, Value, mixed, plain, quantized, require, stored

Binary = Callable[[Array, Array], Array]

COMPARISONS: dict[str, Binary] = {
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
}
FUNCTIONS: dict[str, Binary] = {
    **COMPARISONS,
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": lambda a, b: a / b if a.dtype.kind == "f" else divide(a, b),
    "SQUARED_DIFFERENCE": lambda a, b: np.square(a - b),
    "FLOOR_DIV": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "FLOOR_MOD": np.mod,
    "POW": np.power,
    "ATAN2": np.arctan2,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
}


@plain(*FUNCTIONS)
def binary(node: Node, a: Array, b: Array) -> Array:
    return node.activate(FUNCTIONS[node.op.kind](a, b))


@plain("ADD_N")
def add_n(node: Node, *terms: Array) -> Array:
    return np.asarray(np.sum(terms, 0))


@stored("MAXIMUM", "MINIMUM")
def extreme(node: Node, a: Array, b: Array) -> Array:
    return np.asarray(np.maximum(a, b) if node.op.kind == "MAXIMUM" else np.minimum(a, b))


def _aligned(a: Value, b: Value, bits: int) -> tuple[Array, Array, float]:
    """Both operands on one scale that is `bits` finer, and that scale."""
    common = 2 * max(a.step, b.step)
    left, right = (rescale(x.steps << bits, x.step / common) for x in (a, b))
    return left, right, common / 2**bits


@quantized("ADD", "SUB")
def add(node: Node, a: Value, b: Value) -> Array:
    left, right, step = _aligned(a, b, 15 if a.form.dtype is DType.INT16 else 20)
    return node.store(rescale(FUNCTIONS[node.op.kind](left, right), step / node.out.step))


@quantized("SQUARED_DIFFERENCE")
def squared_difference(node: Node, a: Value, b: Value) -> Array:
    left, right, step = _aligned(a, b, 0 if a.form.dtype is DType.INT16 else 7)
    return node.store(rescale(np.square(left - right), step**2 / node.out.step))


@quantized("MUL")
def mul(node: Node, a: Value, b: Value) -> Array:
    return node.store(rescale(a.steps * b.steps, a.step * b.step / node.out.step))


@quantized("DIV")
def div(node: Node, a: Value, b: Value) -> Array:
    require(b.steps.all(), "a divisor is 0")
    numerator, inverse = a.steps * np.sign(b.steps), reciprocal(np.abs(b.steps))
    headroom = 31 - bit_length(np.where(numerator < 0, ~numerator, numerator))
    ratio = Multiplier.of(a.step / (b.step * node.out.step))
    quotient = times(numerator << headroom, inverse.mantissa)
    # From no shift on, the quotient is beyond any output type already.
    exponent = np.minimum(ratio.exponent + inverse.exponent - headroom, 0)
    return node.store(Multiplier(ratio.mantissa, exponent).scale(quotient))


@quantized(*COMPARISONS)
def compare(node: Node, a: Value, b: Value) -> Array:
    if a.form.dtype is DType.INT16 and node.op.kind not in ("EQUAL", "NOT_EQUAL"):
        return COMPARISONS[node.op.kind](a.stored, b.stored)
    return COMPARISONS[node.op.kind](*(rescale(x.steps << 8, x.step) for x in (a, b)))


@quantized("QUANTIZE")
def quantize(node: Node, x: Value) -> Array:
    out = node.out
    if x.form.is_quantized:
        return node.store(rescale(x.steps, x.step / out.step))
    steps = round_away(out.blocked(x.stored) / out.scale[:, None])
    return (steps + out.zero_point[:, None]).clip(*out.dtype.limits).reshape(x.stored.shape)


@mixed("DEQUANTIZE")
def dequantize(node: Node, x: Value) -> Array:
    return x.real


@plain("FAKE_QUANT")
def fake_quant(node: Node, x: Array) -> Array:
    levels = Levels.of_fake_quant(node.op)
    require(levels, "its range is empty, or has no valid number of bits")
    assert levels is not None
    return levels.multiples(x) * levels.step


@stored("CAST")
def cast(node: Node, x: Array) -> Array:
    """It converts the stored values, and ignores any scale."""
    return PLAIN[node.out.dtype].encode(PLAIN[node.op.operands[0].dtype].decode(x))


@stored("DENSIFY")
def identity(node: Node, x: Array) -> Array:
    """The interpreter makes constants dense."""
    return x
