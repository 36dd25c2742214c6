"""Finds GELU where it is spelled out, and approximates it where the target has none."""

from __future__ import annotations

from collections.abc import Iterator
from math import erf, pi, sqrt

import numpy as np

from ptq.plugin import (
    DType,
    Editor,
    Model,
    Operator,
    Options,
    Pass,
    PassContext,
    Rewrite,
    Status,
    Tensor,
)

from ._integers import IntegerLowering, needs_integers, pruning
from ._lowering import Replacement
from ._probing import probed, scalar

_SLOPE = 1.702
_LINEAR, _CUBIC = 2 * sqrt(2 / pi), 0.044715
_REACH = 5
"""Beyond it the gate is 0 or 1. Cutting there keeps the cube's range small."""
_X = np.concatenate([[-100, -20], np.linspace(-6, 6, 61), [20, 100]])
_EXACT = _X * np.array([1 + erf(x / sqrt(2)) for x in _X]) / 2
_BY_TANH = _X * (1 + np.tanh(_LINEAR / 2 * (_X + _CUBIC * _X**3))) / 2


class FuseGelu(Pass):
    """The powers in the formulas for tanh and erf span more than integers hold."""

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_fused(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        numbers = []
        with pruning(model):
            for editor in map(Editor, model.subgraphs):
                for op in list(editor.graph.operators):
                    if way := _fused(op, context):
                        way.apply(editor)
                        numbers.append(f"#{op.number}")
        return Rewrite(f"GELU replaces the formula that ends in {', '.join(numbers)}.")


class ApproximateGelu(IntegerLowering):
    kinds = ("GELU",)
    note = "LOGISTIC approximates {}, to within 0.021 in int8 and 0.0005 otherwise."

    def status(self, op: Operator, context: PassContext) -> Status:
        """The int16 kernel interpolates 512 points over its input's range, which outliers set."""
        is_coarse = needs_integers(op, context) and context.asked(op).activations is DType.INT16
        return Status.REFUSED if is_coarse else context.status(op)

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        way, [x] = Replacement(op), op.operands
        if context.asked(op).activations is DType.INT8:
            logit = way.binary("MUL", x, _SLOPE)
        else:
            cut = way.binary("MUL", x, 1 / _REACH, fused="RELU_N1_TO_1")
            cubic = way.binary("MUL", way.binary("MUL", cut, cut), _LINEAR * _CUBIC * _REACH**3)
            logit = way.binary("MUL", cut, way.binary("ADD", cubic, _LINEAR * _REACH))
        way.binary("MUL", x, way.add("LOGISTIC", logit))
        yield way


def _fused(op: Operator, context: PassContext) -> Replacement | None:
    """For the last MUL of a multiple of GELU."""
    if op.kind != "MUL" or not (result := op.outputs[0]).is_float or _goes_on(result):
        return None
    for x in _factors(op):
        found = probed(result, x, _X) if len(x.readers) > 1 and x.shape == result.shape else None
        if found is None or found.shape != _X.shape or not (gain := found[-1] / _X[-1]):
            continue
        errors = [np.abs(found / gain - each).max() for each in (_EXACT, _BY_TANH)]
        if min(errors) < 2e-4 and needs_integers(op, context):
            way = Replacement(op)
            options = Options("GeluOptions", approximate=bool(errors[1] < errors[0]))
            gelu = way.add("GELU", x, options=options)
            if abs(gain - 1) > 1e-6:
                way.binary("MUL", gelu, gain)
            return way
    return None


def _goes_on(tensor: Tensor) -> bool:
    """Whether it is only multiplied by a number."""
    is_scaled = (op.kind == "MUL" and any(map(scalar, op.operands)) for op in tensor.readers)
    return len(tensor.readers) == 1 and all(is_scaled)


def _factors(product: Operator, depth: int = 3) -> Iterator[Tensor]:
    for tensor in product.operands:
        yield tensor
        if depth > 1 and tensor.producer and tensor.producer.kind == "MUL":
            yield from _factors(tensor.producer, depth - 1)
