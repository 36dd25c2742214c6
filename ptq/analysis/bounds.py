"""What the graph alone says of values: their bounds, which matter, and if they are whole."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf, isnan
from operator import add, mul, sub

import numpy as np

from ptq.graph import DType, Operator, Tensor
from ptq.ops.table import CONVERSIONS, Role, Scale, data_inputs, spec_of

Domain = tuple[float, float]

EVERYTHING = (-inf, inf)
_FUSED = {"RELU": (0, inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_SINGULAR_INPUTS = {"DIV": 1, "FLOOR_DIV": 1, "LOG": 0, "RSQRT": 0, "POW": 0}


def fused_bounds(op: Operator) -> Domain:
    return _FUSED.get(op.option("fused_activation_function"), EVERYTHING)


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


def is_square(op: Operator) -> bool:
    is_product = op.kind == "MUL" and len({*op.operands}) == 1
    return is_product or op.kind in ("SQUARED_DIFFERENCE", "SQUARE", "POW")


def activations_of(op: Operator) -> list[Tensor]:
    """The computed floats that it reads, whether or not it has an integer kernel."""
    return [tensor for tensor in op.operands if tensor.is_float and not tensor.is_constant]


DETECTION = "TFLite_Detection_PostProcess"
"""It gives boxes, classes, scores and their count, all as floats."""

_ROUNDERS = ("FLOOR", "CEIL", "ROUND")
_ARITHMETIC = {"ADD": add, "SUB": sub, "MUL": mul}
_KEEP_WHOLE = (*_ARITHMETIC, "CAST", "FLOOR_MOD", "SUM", "CUMSUM", "ADD_N", "NEG", "ABS", "RELU")
_FUNCTIONS = {"LOGISTIC": (0, 1), "SOFTMAX": (0, 1), "TANH": (-1, 1)}


def whole_numbers(operators: Iterable[Operator]) -> set[Tensor]:
    """The computed floats that can only hold whole numbers."""
    found: set[Tensor] = set()

    def is_whole(tensor: Tensor) -> bool:
        if tensor.is_constant:
            return tensor.sparsity is None and bool((np.rint(v := tensor.real()) == v).all())
        return tensor in found or _is_integer(tensor)

    for op in operators:
        if op.custom_code == DETECTION:
            found.update(op.outputs[1::2])
        elif op.kind in (*_ROUNDERS, "FLOOR_DIV"):
            found.update(op.outputs)
        elif found or op.kind == "CAST":
            values = sorted(value_inputs(op), key=lambda tensor: tensor.is_constant)
            keeps = op.kind in _KEEP_WHOLE or _only_moves(op)
            if keeps and values and not values[0].is_constant and all(map(is_whole, values)):
                found.update(op.outputs)
    return {tensor for tensor in found if tensor.is_float and not tensor.is_constant}


def bounds(operators: Iterable[Operator]) -> dict[Tensor, Domain]:
    """For the results of operators, an interval that holds 0 and all that they can be."""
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
    """Those that are no indices, axes or sizes."""
    spec = spec_of(op)
    if not spec.operands:
        return op.operands
    return [tensor for _, role, tensor in spec.with_roles(op) if role is not Role.OTHER]


def _result(op: Operator, position: int, given: Iterable[Domain]) -> Domain:
    if op.kind in ("ARG_MAX", "ARG_MIN") or (op.kind, position) == ("TOPK_V2", 1):
        return 0, _last_index(op)
    if op.kind in _ARITHMETIC and len(op.operands) == 2:
        a, b = given
        ends = [_ARITHMETIC[op.kind](x, y) for x in a for y in b]
        return EVERYTHING if any(map(isnan, ends)) else (min(ends), max(ends))
    if op.kind in (*_ROUNDERS, "CAST") or op.kind.startswith("RELU") or _only_moves(op):
        ends = [end for each in given for end in each] or [*EVERYTHING]
        low, high = cut((min(ends), max(ends)), clamp_of(op))
        return (float(np.floor(low)), float(np.ceil(high))) if op.kind in _ROUNDERS else (low, high)
    return _FUNCTIONS.get(op.kind, EVERYTHING)


def _last_index(op: Operator) -> float:
    axis = op.input(1)
    if op.kind != "TOPK_V2" and not (axis and axis.is_constant and axis.size == 1):
        return inf
    at = -1 if axis is None or op.kind == "TOPK_V2" else int(axis.stored().item())
    shape = op.operands[0].open_shape
    return shape[at] - 1 if -len(shape) <= at < len(shape) and shape[at] > 0 else inf


def _only_moves(op: Operator) -> bool:
    spec = spec_of(op)
    is_move = spec.scale is Scale.SAME and not spec.mixes and op.kind != "SHAPE"
    return is_move or op.kind in CONVERSIONS


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.numpy.kind in "iub" and not tensor.form.is_quantized


def _of_type(tensor: Tensor) -> Domain:
    if not _is_integer(tensor):
        return EVERYTHING
    return (0, 1) if tensor.dtype is DType.BOOL else tensor.dtype.limits
