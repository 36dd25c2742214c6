"""The limits that kernels have on every target: each is one condition and one sentence.

Those of a single runtime or chip stand in its file in configs/.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ptq.graph import DType, Operator, Tensor
from ptq.ops.geometry import summed_values
from ptq.ops.precision import Mode, Precision
from ptq.ops.recurrent import GATES, PROJECTION, SEQUENCE_LSTM, activation_of
from ptq.ops.table import OPERATORS, bias_of

ACCUMULATOR_LIMITS = {DType.INT32: 0.9 * 2**31, DType.INT64: 0.9 * 2**39}
"""By the type of the bias. Some NPUs keep only 40 bits of an int64 one."""
LEAST_MULTIPLIER = 2.0**-30
"""Kernels turn much smaller ones into 0, which would lose the bias of a dead channel."""
MOST_QUANTIZED_STEPS = 2.0**30
"""QUANTIZE turns a float that is twice as many steps above 0 into the least integer."""
LEAST_STEP = 2.0**-50
"""Products of two such scales are still normal float32 numbers."""


class Status(IntEnum):
    """From best to worst."""

    FAST = 0
    SLOW = 1
    RISKY = 2
    """It runs, but is wrong or aborts for some values. Planning avoids it where it can."""
    REFUSED = 3


class Limit(NamedTuple):
    ops: tuple[str, ...]
    mode: Mode
    is_broken: Callable[[Operator, Precision], object]
    why: str
    """It may name the fields of `op` and `precision`, in braces."""
    status: Status = Status.REFUSED


_WITH_MATRIX = tuple(kind for kind, spec in OPERATORS.items() if spec.hybrid)


def _matrix(op: Operator) -> Tensor:
    return op.input(1) or op.operands[1]


def _shape(op: Operator, position: int) -> tuple[int, ...]:
    return tensor.shape if (tensor := op.input(position)) else ()


def _in_blocks(is_broken: Callable[[tuple[int, ...], int], object], why: str) -> Limit:
    """A limit on the shape of the weights and on the size of their blocks."""

    def applies(op: Operator, precision: Precision) -> object:
        size = precision.granularity
        return isinstance(size, int) and is_broken(_matrix(op).shape, size)

    return Limit(_WITH_MATRIX, "dynamic", applies, why)


LIMITS = (
    Limit(
        ("BATCH_MATMUL",),
        "dynamic",
        lambda op, _: sum(size != 1 for size in op.operands[0].open_shape[:-2]) > 1,
        "its dynamic kernel fails with more than one batch axis",
    ),
    Limit(
        ("BIDIRECTIONAL_SEQUENCE_RNN",),
        "dynamic",
        lambda op, _: op.option("time_major"),
        "its dynamic kernel fails in time-major order",
    ),
    Limit(
        ("CONV_2D",),
        "dynamic",
        lambda op, precision: (
            precision.granularity == "tensor" and op.operands[0].shape[3:] > _matrix(op).shape[3:]
        ),
        "its dynamic kernel fails with groups and a single scale",
    ),
    _in_blocks(lambda shape, _: len(shape) != 2, "only matrices can be cut into blocks"),
    _in_blocks(
        lambda shape, size: shape[1] % size or size % 2,
        "its rows of {op.inputs[1].shape[1]} weights cannot be cut into even blocks of "
        "{precision.granularity}",
    ),
    _in_blocks(
        lambda shape, _: shape[0] < 4 or shape[1] < 32,
        "blockwise kernels need at least 4 rows of 32 weights",
    ),
    Limit(
        ("CONV_2D", "DEPTHWISE_CONV_2D"),
        "static",
        lambda op, _: op.outputs[0].form.is_quantized and bias_of(op) is None,
        "it needs a bias",
    ),
    Limit(
        ("SOFTMAX",),
        "static",
        # int8 kernels can abort from here on, and int16 ones overstate the tail by 2% or more.
        lambda op, _: op.outputs[0].shape[-1:] >= (512,),
        "{precision.activations} kernels are inexact, or abort, on rows of 512 values or more",
        Status.RISKY,
    ),
    Limit(
        ("MEAN", "SUM", "AVERAGE_POOL_2D"),
        "static",
        lambda op, precision: (
            summed_values(op) >= 2 ** (16 if precision.activations is DType.INT16 else 23)
        ),
        "it adds up so many {precision.activations} values that a 32-bit sum can overflow",
        Status.RISKY,
    ),
    Limit(
        (SEQUENCE_LSTM,),
        "static",
        lambda op, _: activation_of(op) != "TANH",
        "its integer kernels have no activation but TANH",
    ),
    Limit(
        (SEQUENCE_LSTM,),
        "static",
        lambda op, _: len(_shape(op, GATES[1].recurrent)) != 2,
        "its integer kernels read no diagonal recurrent weights",
    ),
    Limit(
        (SEQUENCE_LSTM,),
        "static",
        lambda op, _: op.input(GATES[1].peephole) and len({*_shape(op, PROJECTION)}) > 1,
        "its integer kernel misreads peepholes beside a projection that changes the width",
    ),
    Limit(
        ("SVDF",),
        "static",
        lambda op, _: activation_of(op) in ("TANH", "SIGN_BIT"),
        "its integer kernels have no activation but a clamp",
    ),
)


@cache
def limits_of(kind: str, mode: Mode) -> tuple[Limit, ...]:
    return tuple(each for each in LIMITS if each.mode == mode and kind in each.ops)
