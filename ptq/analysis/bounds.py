"""What the graph alone says of values: their bounds, and where operators clamp them."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf, isnan
from operator import add, mul, sub

import numpy as np

from ptq.graph import DType, Operator, Tensor
from ptq.ops.table import CONVERSIONS, Role, Scale, data_inputs, spec_of

Domain = tuple[float, float]

EVERYTHING = (-inf, inf)
ROUNDERS = ("FLOOR", "CEIL", "ROUND")
_FUSED = {"RELU": (0, inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_SINGULAR_INPUTS = {"DIV": 1, "FLOOR_DIV": 1, "LOG": 0, "RSQRT": 0, "POW": 0}
_ARITHMETIC = {"ADD": add, "SUB": sub, "MUL": mul}
_FUNCTIONS = {"LOGISTIC": (0, 1), "SOFTMAX": (0, 1), "TANH": (-1, 1)}


def fused_bounds(op: Operator) -> Domain:
    """The bounds of the operator's fused activation."""
    return _FUSED.get(op.fused, EVERYTHING)


def clamp_of(op: Operator) -> Domain:
    """The bounds at which an operator cuts its input off, exactly."""
    spec = spec_of(op)
    if not spec.keeps:
        return spec.domain if spec.is_clamp else EVERYTHING
    # Clamping before a maximum or a minimum gives what clamping after it does.
    low, high = fused_bounds(op)
    for bound in (t.real() for t in data_inputs(op).values() if t.is_constant and t.size):
        low, high = (float(bound.min()), high) if spec.keeps > 0 else (low, float(bound.max()))
    return low, high


def cut(limits: Domain, domain: Domain) -> Domain:
    """The limits, clamped to the domain."""
    (low, high), (least, greatest) = limits, domain
    return min(max(low, least), greatest), max(min(high, greatest), least)


def singular_input(op: Operator) -> Tensor | None:
    """The computed input near whose 0 the result grows without bound."""
    tensor = op.input(_SINGULAR_INPUTS.get(op.kind))
    if op.kind == "POW":
        exponent = op.input(1)
        if not (exponent and exponent.is_constant and (exponent.real() < 0).any()):
            return None
    return tensor if tensor and tensor.is_float and not tensor.is_constant else None


def root_input(op: Operator) -> Tensor | None:
    """The computed input near whose 0 the result's slope grows without bound."""
    tensor, exponent = op.input(0), op.input(1)
    is_root = op.kind in ("SQRT", "STABLEHLO_CBRT")
    if op.kind == "POW" and exponent and exponent.is_constant:
        is_root = bool(((exponent.real() > 0) & (exponent.real() < 1)).any())
    return tensor if is_root and tensor and tensor.is_float and not tensor.is_constant else None


def activations_of(op: Operator) -> list[Tensor]:
    """The operator's float inputs that are not constant."""
    return [tensor for tensor in op.operands if tensor.is_float and not tensor.is_constant]


def bounds(operators: Iterable[Operator]) -> dict[Tensor, Domain]:
    """For the results of operators, an interval that holds 0 and every possible value."""
    found: dict[Tensor, Domain] = {}

    def of(tensor: Tensor) -> Domain:
        if tensor.is_constant and tensor.sparsity is None and tensor.dtype.numpy.kind in "fiub":
            return float(tensor.real().min(initial=inf)), float(tensor.real().max(initial=-inf))
        return found.get(tensor) or _of_type(tensor)

    for op in operators:
        for position, tensor in enumerate(op.outputs):
            low, high = _result(op, position, (of(each) for each in value_inputs(op)))
            least, greatest = _of_type(tensor)
            fits = least <= low and high <= greatest
            found[tensor] = (min(low, 0), max(high, 0)) if fits else (least, greatest)
    return found


def value_inputs(op: Operator) -> list[Tensor]:
    """The operator's inputs, without indices, axes and sizes."""
    spec = spec_of(op)
    if not spec.operands:
        return op.operands
    return [tensor for _, role, tensor in spec.with_roles(op) if role is not Role.OTHER]


def _result(op: Operator, position: int, given: Iterable[Domain]) -> Domain:
    if op.kind in ("ARG_MAX", "ARG_MIN") or (op.kind, position) == ("TOPK_V2", 1):
        return 0, _last_index(op)
    if op.kind in _ARITHMETIC and len(op.operands) == 2:
        a, b = given
        corners = [_ARITHMETIC[op.kind](x, y) for x in a for y in b]
        return EVERYTHING if any(map(isnan, corners)) else (min(corners), max(corners))
    if op.kind in (*ROUNDERS, "CAST") or op.kind.startswith("RELU") or only_moves(op):
        corners = [end for each in given for end in each] or [*EVERYTHING]
        low, high = cut((min(corners), max(corners)), clamp_of(op))
        return (float(np.floor(low)), float(np.ceil(high))) if op.kind in ROUNDERS else (low, high)
    return _FUNCTIONS.get(op.kind, EVERYTHING)


def _last_index(op: Operator) -> float:
    axis = op.input(1)
    if op.kind != "TOPK_V2" and not (axis and axis.is_constant and axis.size == 1):
        return inf
    at = -1 if axis is None or op.kind == "TOPK_V2" else int(axis.stored().item())
    shape = op.operands[0].open_shape
    return shape[at] - 1 if -len(shape) <= at < len(shape) and shape[at] > 0 else inf


def only_moves(op: Operator) -> bool:
    """Whether each value of its result is one of its inputs' values."""
    spec = spec_of(op)
    is_move = spec.scale is Scale.SAME and not spec.mixes and op.kind != "SHAPE"
    return is_move or op.kind in CONVERSIONS


def is_plain_integer(tensor: Tensor) -> bool:
    """Whether it holds integers or booleans that have no scale."""
    return tensor.dtype.numpy.kind in "iub" and not tensor.form.is_quantized


def _of_type(tensor: Tensor) -> Domain:
    if not is_plain_integer(tensor):
        return EVERYTHING
    return (0, 1) if tensor.dtype is DType.BOOL else tensor.dtype.limits
