"""Recognizes a formula by evaluating its operators on test values, however it is spelled."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ptq.graph import Array, Operator, Tensor
from ptq.ops.geometry import reduced_axes

_DEPTH = 48
_FUNCTIONS: dict[str, Callable[..., Array]] = {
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
_FUSED = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU_N1_TO_1": (-1, 1)}


class _Unknown(Exception):
    """The result depends on something that cannot be evaluated."""


def probed(result: Tensor, source: Tensor, values: Array) -> Array | None:
    """Evaluates `result` for these values of `source`; None if it needs another non-scalar.

    Values of another shape than the source pass only through elementwise operators.
    """
    known, is_whole = {source: values}, values.shape == source.shape

    def of(tensor: Tensor, depth: int) -> Array:
        if tensor not in known:
            if (number := scalar(tensor)) is not None:
                return np.array(number)
            if tensor.producer is None or tensor.is_constant or depth > _DEPTH:
                raise _Unknown
            known[tensor] = computed(tensor.producer, depth + 1)
        return known[tensor]

    def computed(op: Operator, depth: int) -> Array:
        output, fused = op.outputs[0], op.fused
        if op.kind in _FUNCTIONS and fused in _FUSED:
            found = _FUNCTIONS[op.kind](*(of(tensor, depth) for tensor in op.operands))
            return found if fused == "NONE" else np.asarray(np.clip(found, *_FUSED[fused]))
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
