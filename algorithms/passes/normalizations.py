"""Lets int16 hold the variances of tokens that differ widely in level.

A sum of squares spans twice the bits of its input. So each token is first scaled by a rough
reciprocal root, whose large epsilon keeps it within what int16 resolves. The exact root is then
taken of tokens of like size, and the product of both is the one that was asked for, whatever error
the rough one has.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, log2, prod

import numpy as np

from ptq.plugin import (
    DType,
    Measure,
    Model,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Range,
    Request,
    Status,
    Tensor,
    Variance,
    variance_of,
)

_SPREAD, _TABLE_SPREAD = 256, 32
"""The ratio of the greatest to the least variance up to which one root is enough."""
_SQUARE_STEPS = 4
"""How many quantization steps of the squares the least mean square must span."""
_INT8_SLACK = 4
"""The factor by which those limits are relaxed among int8 operators."""
_ROUGH_SPREAD = 64
_WIDEST_SPREAD = 2**22
"""Beyond this, int16 holds neither the tokens nor their factors."""
_ROUNDS = 4
_STEPS = 2**15


class RescaleNormalizations(Pass):
    keeps_activations = True
    is_optional = True
    prunes = True
    replaces = ("RSQRT",)
    note = "rescale_normalizations: brought the tokens to a similar size before {}."

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_variances(model.operators, context))

    def requests(self, model: Model, context: PassContext) -> Iterator[Request[Measure]]:
        for variance in _variances(model.operators, context):
            yield from _requests(variance)

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        variance = next(_variances([op], context), None)
        if variance is None or not (floors := list(_floors(variance, context))):
            return None
        new = _in_rounds(variance, floors)
        return None if max(map(context.status, new.ops)) is Status.REFUSED else new


def _variances(ops: list[Operator], context: PassContext) -> Iterator[Variance]:
    roots = (op for op in ops if op.kind == "RSQRT" and context.needs_integers(op))
    return filter(None, map(variance_of, roots))


def _requests(variance: Variance) -> list[Request[Range]]:
    tensors = variance.root.operands[0], variance.squares
    return [Request(Range, tensor, is_optional=True) for tensor in tensors]


def _floors(variance: Variance, context: PassContext) -> Iterator[float]:
    """Yields the large epsilon of each rough root. Yields none if one root is enough."""
    seen, squares = map(context.measurements.get, _requests(variance))
    if not (seen and squares and 0 < seen.high / _WIDEST_SPREAD < seen.low):
        return
    low, high, peak = seen.low / variance.gain, seen.high / variance.gain, squares.high
    spread = _TABLE_SPREAD if "RSQRT" in context.target.int16_tables else _SPREAD
    slack = _INT8_SLACK if context.asked(variance.root).activations is DType.INT8 else 1
    count = prod(variance.values.shape[axis] for axis in variance.axes)
    for _ in range(_ROUNDS):
        if high < 2 * low or slack * low > max(high / spread, _SQUARE_STEPS * peak / _STEPS):
            return
        # It also covers the squares that round to 0. As a power of two, it suits other samples too.
        floor = 2.0 ** ceil(log2(max(high / _ROUGH_SPREAD, peak / _STEPS)))
        yield floor
        peak = min(count, peak / (low + floor))
        low, high = low / (low + floor), high / (high + floor)


def _in_rounds(variance: Variance, floors: list[float]) -> OpBuilder:
    """Builds a rough root for each floor, and then the exact one."""
    new, values, result = OpBuilder(variance.root), variance.values, variance.root.outputs[0]
    shape, open_shape = (
        tuple(1 if axis in variance.axes else size for axis, size in enumerate(sizes))
        for sizes in (values.shape, values.open_shape)
    )
    tokens = Tensor("", shape, shape_signature=open_shape if -1 in open_shape else None)
    options = Options("ReducerOptions", keep_dims=True)

    def mean(tensor: Tensor) -> Tensor:
        return new.add(
            "MEAN", tensor, new.constant(variance.axes, np.int32), options=options, like=tokens
        )

    if variance.needs_centring:
        values = new.binary("SUB", values, mean(values))
    total = None
    for floor in (*floors, 0):
        power = mean(new.binary("MUL", values, values))
        if total and variance.epsilon:
            epsilon = new.binary("MUL", new.binary("MUL", total, variance.epsilon), total)
            power = new.binary("ADD", power, epsilon)
        if floor:
            power = new.binary("ADD", power, floor + (0 if total else variance.epsilon))
        root = new.add("RSQRT", power, like=tokens)
        total = new.binary("MUL", total, root) if total else root
        values = new.binary("MUL", values, root) if floor else values
    assert total is not None
    if abs(variance.gain - 1) > 1e-6:
        total = new.binary("MUL", total, variance.gain**-0.5)
    if total.shape != result.shape:
        new.reshape(total, result.open_shape)
    return new
