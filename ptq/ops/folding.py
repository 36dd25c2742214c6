"""Sees through operators that only convert, round or rearrange a constant.

The operator stays in the graph, and its output gets the values too. If some reader keeps the tensor
as it is, the transformer writes the operator again, so a file never grows for having been folded.
"""

from functools import partial

import numpy as np

from ptq.graph import Array, Buffer, DType, Model, Operator, Tensor
from ptq.graph.buffers import Computed
from ptq.graph.sparsity import densified, index_bytes
from ptq.ops.grids import Grid, Levels, OnGrid, grid_of
from ptq.ops.table import CONVERSIONS

_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
_FOLDED = (*CONVERSIONS, *_MOVES, "FAKE_QUANT")
_FLOATS = (DType.FLOAT16, DType.FLOAT32)
_OPERATOR_BYTES = 128
"""About what the tables of one more operator and tensor take in a file."""


def fold_constants(model: Model) -> None:
    shared: dict[object, Buffer] = {}
    for op in model.operators:
        if op.kind in _FOLDED and _can_fold(op):
            source, output = op.operands[0], op.outputs[0]
            key = (
                source.buffer,
                source.shape,
                source.form,
                id(source.sparsity),
                output.form,
                _axes(op),
                Levels.of_fake_quant(op),
            )
            output.buffer = shared.setdefault(key, _values(op))


def is_folded(op: Operator) -> bool:
    return op.kind in _FOLDED and any(tensor.is_constant for tensor in op.outputs)


def stored_bytes(tensor: Tensor) -> int:
    """What a constant takes in the given file."""
    origin = _origin(tensor)
    assert origin.buffer is not None
    return origin.buffer.nbytes + index_bytes(origin)


def is_cheaper_computed(tensor: Tensor) -> bool:
    """Whether a folded tensor takes less room as its operator than as its values."""
    if tensor.producer is None or tensor.buffer is None:
        return False
    is_shared = len(_origin(tensor).readers) > 1
    return (0 if is_shared else stored_bytes(tensor)) + _OPERATOR_BYTES < tensor.buffer.nbytes


def sparse_source(tensor: Tensor) -> Tensor | None:
    """The sparse constant that a folded tensor is a conversion of."""
    while tensor.producer and tensor.is_constant and tensor.producer.kind in CONVERSIONS:
        tensor = tensor.producer.operands[0]
    return tensor if tensor.sparsity else None


def _origin(tensor: Tensor) -> Tensor:
    while tensor.producer:
        tensor = tensor.producer.operands[0]
    return tensor


def _can_fold(op: Operator) -> bool:
    if not op.operands or len(op.outputs) != 1 or not all(t.is_constant for t in op.operands):
        return False
    source, output = op.operands[0], op.outputs[0]
    are_real = all(t.form.is_quantized or t.dtype in _FLOATS for t in (source, output))
    fits = source.size == output.size and (source.sparsity is not None) == (op.kind == "DENSIFY")
    is_known = {"TRANSPOSE": _axes, "FAKE_QUANT": Levels.of_fake_quant}.get(op.kind)
    return are_real and fits and (is_known is None or is_known(op) is not None)


def _axes(op: Operator) -> tuple[int, ...] | None:
    """The permutation of a TRANSPOSE, if it is one."""
    order, rank = op.input(1), len(op.operands[0].shape)
    if op.kind != "TRANSPOSE" or order is None or order.dtype is not DType.INT32 or order.sparsity:
        return None
    axes = tuple(axis + rank * (axis < 0) for axis in order.stored().ravel().tolist())
    return axes if sorted(axes) == list(range(rank)) else None


def _values(op: Operator) -> Buffer:
    output, result = op.outputs[0], partial(_result, op)
    if output.is_float and (grid := _grid(op)):
        return OnGrid(output.size, result, grid)
    return Computed.whole(output.dtype.nbytes(output.size), lambda: output.dtype.pack(result()))


def _grid(op: Operator) -> Grid | None:
    source = op.operands[0]
    if levels := Levels.of_fake_quant(op):
        return Grid.of_levels(levels, source.stored) if source.size else None
    grid = grid_of(source) or Grid.of_integers(source)
    return grid.transposed(source.shape, axes) if grid and (axes := _axes(op)) else grid


def _result(op: Operator) -> Array:
    source, output = op.operands[0], op.outputs[0]
    with np.errstate(all="ignore"):
        real = source.form.decode(densified(source) if source.sparsity else source.stored())
        real = real.transpose(axes) if (axes := _axes(op)) else real
        if levels := Levels.of_fake_quant(op):
            real = levels.multiples(real) * levels.step
        return output.form.encode(real.reshape(output.shape))
