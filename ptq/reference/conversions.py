"""Operators that change how values are stored."""

from ptq.graph import Array
from ptq.ops.grids import Levels
from ptq.reference.fixed_point import rescale, round_away
from ptq.reference.kernel import Node, Value, mixed, plain, quantized, require, stored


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


@stored("CAST", "DENSIFY")
def identity(node: Node, x: Array) -> Array:
    """The evaluator makes constants dense, and gives each result the type of its tensor."""
    return x
