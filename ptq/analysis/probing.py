"""Recognizes a formula by evaluating its operators on test values, however it is spelled."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ptq.graph import Array, Operator, Tensor
from ptq.ops.geometry import reduced_axes

_DEPTH = 48
_erf = np.vectorize(math.erf, otypes=[float])
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "POW": np.power,
    "NEG": np.negative,
    "ABS": np.abs,
    "SIGN": np.sign,
    "SQUARE": np.square,
    "EXP": np.exp,
    "TANH": np.tanh,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "SELECT_V2": np.where,
}
REDUCTIONS: dict[str, Callable[..., Array]] = {"MEAN": np.mean, "SUM": np.sum}


class _Unknown(Exception):
    """The result depends on something that cannot be evaluated."""


def probed(
    result: Tensor, source: Tensor, values: Array, *, by_channel: bool = False
) -> Array | None:
    """Evaluates `result` for these values of `source`; None if it needs another non-scalar.

    Values of another shape than the source pass only through elementwise operators. They go
    `by_channel` if they are a column, and constants may then have a value for each channel.
    """
    known, is_whole = {source: values}, values.shape == source.shape and not by_channel

    def of(tensor: Tensor, depth: int) -> Array:
        if tensor not in known:
            if (number := scalar(tensor)) is not None:
                return np.array(number)
            if (
                by_channel
                and tensor.is_constant
                and source.shape[-1:] == tensor.shape[-1:] == (tensor.size,)
            ):
                return tensor.real().ravel()
            if tensor.producer is None or tensor.is_constant or depth > _DEPTH:
                raise _Unknown
            known[tensor] = computed(tensor.producer, depth + 1)
        return known[tensor]

    def computed(op: Operator, depth: int) -> Array:
        output, fused = op.outputs[0], op.fused
        if op.kind in ELEMENTWISE and fused in ("NONE", *ELEMENTWISE):
            found = ELEMENTWISE[op.kind](*(of(tensor, depth) for tensor in op.operands))
            return found if fused == "NONE" else ELEMENTWISE[fused](found)
        if op.kind == "CAST" and output.dtype == "bool":
            return of(op.operands[0], depth).astype(bool)
        if is_whole and op.kind == "RESHAPE":
            return of(op.operands[0], depth).reshape(output.shape)
        if is_whole and op.kind in REDUCTIONS and (axes := tuple(reduced_axes(op))):
            return REDUCTIONS[op.kind](of(op.operands[0], depth), axes).reshape(output.shape)
        raise _Unknown

    try:
        with np.errstate(all="ignore"):
            return of(result, 0)
    except (_Unknown, ValueError):  # The file's shapes need not fit where sizes are free.
        return None


def scalar(tensor: Tensor) -> float | None:
    """Returns the value of a constant with one element, or None."""
    return float(tensor.real().item()) if tensor.is_constant and tensor.size == 1 else None
