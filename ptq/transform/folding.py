"""Sees through QUANTIZE, DEQUANTIZE and DENSIFY on constants.

The operator stays in the graph, and its output gets the values too. If some reader keeps the tensor
as it is, the transformer writes the operator again, so a file never grows for having been folded.
"""

from functools import partial

import numpy as np

from ptq.graph import Array, Buffer, DType, Form, Model, Operator, Tensor
from ptq.graph.buffers import Computed
from ptq.graph.sparsity import densified, index_bytes
from ptq.ops import CONVERSIONS

_FLOATS = (DType.FLOAT16, DType.FLOAT32)
OPERATOR_BYTES = 128
"""About what the tables of one more operator and tensor take in a file."""


def fold_constants(model: Model) -> None:
    shared: dict[object, Buffer] = {}
    for op in model.operators:
        if op.kind in CONVERSIONS and _can_fold(op):
            source, output = op.operands[0], op.outputs[0]
            key = source.buffer, source.shape, source.form, id(source.sparsity), output.form
            make = partial(_converted, source, output.form)
            output.buffer = shared.setdefault(
                key, Computed.whole(output.dtype.nbytes(output.size), make)
            )


def is_folded(op: Operator) -> bool:
    return op.kind in CONVERSIONS and op.outputs[0].is_constant


def stored_bytes(tensor: Tensor) -> int:
    """What a constant takes in the given file."""
    if tensor.producer:
        return stored_bytes(tensor.producer.operands[0])
    assert tensor.buffer is not None
    return tensor.buffer.nbytes + index_bytes(tensor)


def sparse_source(tensor: Tensor) -> Tensor | None:
    """The sparse constant that a folded tensor is made from."""
    while tensor.producer and tensor.is_constant:
        tensor = tensor.producer.operands[0]
    return tensor if tensor.sparsity else None


def _can_fold(op: Operator) -> bool:
    if len(op.operands) != 1 or len(op.outputs) != 1:
        return False
    source, output = op.operands[0], op.outputs[0]
    are_real = all(t.form.is_quantized or t.dtype in _FLOATS for t in (source, output))
    fits = source.size == output.size and (source.sparsity is not None) == (op.kind == "DENSIFY")
    return source.is_constant and are_real and fits


def _converted(source: Tensor, form: Form) -> Array:
    stored = densified(source) if source.sparsity else source.stored()
    with np.errstate(all="ignore"):
        return form.dtype.pack(form.encode(source.form.decode(stored)))
