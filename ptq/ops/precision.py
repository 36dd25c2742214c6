"""The types in which an operator stores and computes."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops.table import CONVERSIONS, Role, spec_of

Mode = Literal["float", "weight_only", "dynamic", "static"]
Granularity = Literal["tensor", "channel"] | int
"""A number is a block size."""


class Precision(NamedTuple):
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
    """What an operator of any model has, judging by its tensors."""
    spec = spec_of(op)
    roles = [(spec.role(i), tensor) for i, tensor in enumerate(op.inputs) if tensor is not None]
    weights = [t for role, t in roles if role in (Role.WEIGHTS, Role.TABLE) and is_stored(t)]
    data = [t for role, t in roles if role is not Role.BIAS and not is_stored(t)] + op.outputs
    activations = next((t.dtype for t in data if t.form.is_quantized), None)
    narrow = next((t for t in weights if t.form.is_quantized), None)
    if narrow is not None:
        mode: Mode = "static" if activations else "dynamic"
        return Precision(mode, narrow.dtype, granularity_of(narrow.form), activations)
    if activations:
        return Precision("static", activations=activations)
    for tensor in weights or [t for role, t in roles if role is Role.CARGO and is_stored(t)]:
        if tensor.producer and tensor.producer.kind == "DEQUANTIZE":
            source = tensor.producer.operands[0]
            return Precision("weight_only", source.dtype, granularity_of(source.form))
    return FLOAT_PRECISION


def granularity_of(form: Form) -> Granularity | None:
    if not form.is_quantized:
        return None
    return form.block_size or ("tensor" if form.scale.size == 1 else "channel")


def is_stored(tensor: Tensor) -> bool:
    """Whether the tensor is a constant, or only a conversion of one."""
    while not tensor.is_constant:
        op = tensor.producer
        if op is None or op.kind not in ("DEQUANTIZE", "DENSIFY") or not op.operands:
            return False
        tensor = op.operands[0]
    return True


def unconverted(tensor: Tensor) -> Tensor:
    """The tensor of which this one is only another form."""
    seen = {tensor}
    while (op := tensor.producer) and op.kind in CONVERSIONS and op.operands:
        if (tensor := op.operands[0]) in seen:
            break
        seen.add(tensor)
    return tensor
