"""Which of its inputs' values matter to an operator."""

from math import inf

from ptq.graph import Operator, Tensor
from ptq.ops.table import data_inputs, spec_of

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
