"""Divides the bytes of a model's constants among its operators."""

from ptq.graph import Buffer, Model, Operator, Tensor
from ptq.ops import CONVERSIONS
from ptq.ops.precision import unconverted


def operator_bytes(model: Model) -> dict[Operator, int]:
    """Each constant counts once, with its scales, for the first operator that computes with it."""
    sizes = dict.fromkeys(model.operators, 0)
    counted: set[Buffer] = set()
    for op in sorted(sizes, key=lambda op: op.kind in CONVERSIONS):
        for tensor in map(unconverted, op.operands):
            if tensor.buffer and tensor.buffer not in counted:
                counted.add(tensor.buffer)
                sizes[op] += tensor.buffer.nbytes + _scale_bytes(tensor)
    return sizes


def _scale_bytes(tensor: Tensor) -> int:
    scales = tensor.block_scales
    return scales.dtype.nbytes(scales.size) if scales else tensor.form.scale.nbytes
