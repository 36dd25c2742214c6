"""Functions of one value."""

from functools import partial

import numpy as np
from scipy.special import erfc

from ptq.graph import Array, DType
from ptq.reference.fixed_point import (
    Multiplier,
    divide,
    inverse_root,
    rescale,
    saturate,
    shift_right,
    times,
)
from ptq.reference.kernel import BOUNDS, Node, Value, plain, quantized, require
from ptq.reference.tables import Function, precisely, tabulated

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
