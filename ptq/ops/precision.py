"""The types in which an operator stores and computes, and the numeric limits of its kernels."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops.table import CONVERSIONS, WEIGHT_ROLES, Role, spec_of

Mode = Literal["float", "weight_only", "dynamic", "static"]
Granularity = Literal["tensor", "channel"] | int
"""A number is a block size."""

ACCUMULATOR_LIMITS = {DType.INT32: 0.9 * 2**31, DType.INT64: 0.9 * 2**39}
"""The largest safe sum, by the type of the bias. Some NPUs keep only 40 bits of an int64."""
LEAST_MULTIPLIER = 2.0**-30
"""Kernels round much smaller multipliers to 0, which loses the bias of a dead channel."""
MOST_QUANTIZED_STEPS = 2.0**30
"""At twice this many steps above 0, QUANTIZE overflows and gives the least integer."""
LEAST_STEP = 2.0**-50
"""The smallest scale. The product of two is still a normal float32 number."""


class Precision(NamedTuple):
    """An operator's mode, with the types of its weights and activations."""

    mode: Mode
    weights: DType | None = None
    granularity: Granularity | None = None
    """None for float16, and where there are no weights."""
    activations: DType | None = None

    def __str__(self) -> str:
        words = self.mode.replace("_", "-")
        if self.activations:
            words += f" {self.activations}"
        if self.weights:
            words += f", {self.weights} weights"
        if isinstance(self.granularity, int):
            return f"{words} in blocks of {self.granularity}"
        return f"{words} per {self.granularity}" if self.granularity else words


FLOAT_PRECISION = Precision("float")


def precision_of(op: Operator) -> Precision:
    """The precision that an operator has, read from the types of its tensors."""
    data: list[Tensor] = []
    weights: list[Tensor] = []
    operands: list[Tensor] = []
    for _, role, tensor in spec_of(op).with_roles(op):
        if not is_stored(tensor) or (role is Role.DATA and not op.outputs):
            data += [] if role is Role.BIAS else [tensor]
        elif role in WEIGHT_ROLES:
            (operands if role is Role.OPERAND else weights).append(tensor)
    activations = form.dtype if (form := _first_quantized(data + op.outputs)) else None
    if narrow := _first_quantized(weights):
        mode: Mode = "static" if activations else "dynamic"
        return Precision(mode, narrow.dtype, granularity_of(narrow), activations)
    if activations:
        return Precision("static", activations=activations)
    for tensor in weights or operands:
        if tensor.producer and tensor.producer.kind == "DEQUANTIZE":
            source = tensor.producer.operands[0]
            return Precision("weight_only", source.dtype, granularity_of(source.form))
    return FLOAT_PRECISION


def _first_quantized(tensors: list[Tensor]) -> Form | None:
    for tensor in tensors:
        if tensor.form.is_quantized:
            return tensor.form
    return None


def granularity_of(form: Form) -> Granularity | None:
    if not form.is_quantized:
        return None
    return form.block_size or ("tensor" if form.scale.size == 1 else "channel")


def is_stored(tensor: Tensor) -> bool:
    """Whether the tensor is a constant, or only a conversion of one."""
    while tensor.buffer is None:
        op = tensor.producer
        if op is None or op.kind not in ("DEQUANTIZE", "DENSIFY") or not op.operands:
            return False
        tensor = op.operands[0]
    return True


def unconverted(tensor: Tensor) -> Tensor:
    """The source of a tensor, before any QUANTIZE, DEQUANTIZE or DENSIFY."""
    seen = {tensor}
    while (op := tensor.producer) and op.kind in CONVERSIONS and op.operands:
        if (tensor := op.operands[0]) in seen:
            break
        seen.add(tensor)
    return tensor
