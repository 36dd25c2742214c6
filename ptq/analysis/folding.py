"""Sees through operators that only convert or round a constant, and rewrites FAKE_QUANT.

The operator stays in the graph, and its output gets the values too. If some reader keeps the tensor
as it is, the transformer writes the operator again, so a file never grows for having been folded.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ptq.analysis.prequantized import Levels, Prequantized, PrequantizedBuffer, prequantized_of
from ptq.formats.reader import densified, index_bytes
from ptq.graph import FLOAT, Array, Buffer, DType, Editor, Model, Operator, Tensor
from ptq.graph.buffers import Computed
from ptq.ops.table import CONVERSIONS
from ptq.ops.versions import select_kernel

_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
_FOLDED = (*CONVERSIONS, *_MOVES, "FAKE_QUANT")
_FLOATS = (DType.FLOAT16, DType.FLOAT32)
_OPERATOR_BYTES = 128
"""About what the tables of one more operator and tensor take in a file."""
_SUB_BYTE = (DType.INT2, DType.INT4, DType.UINT4)


def fold_constants(model: Model) -> None:
    """Gives its values to the output of each operator that converts or rounds a constant."""
    shared: dict[object, Buffer] = {}
    for op in model.operators:
        if op.kind in _FOLDED and _can_fold(op):
            source, output = op.operands[0], op.outputs[0]
            stored = source.buffer, source.shape, source.form, id(source.sparsity)
            key = stored, output.form, _axes(op), Levels.of_fake_quant(op)
            output.buffer = shared.setdefault(key, _values(op))


def is_folded(op: Operator) -> bool:
    return op.kind in _FOLDED and any(tensor.is_constant for tensor in op.outputs)


def stored_bytes(tensor: Tensor) -> int:
    """The bytes that a constant takes in the given file."""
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
    output = op.outputs[0]
    values = Computed.whole(
        output.dtype.nbytes(output.size), lambda: output.dtype.pack(_result(op))
    )
    rounding = _rounding(op) if output.is_float else None
    return PrequantizedBuffer(values, rounding) if rounding else values


def _rounding(op: Operator) -> Prequantized | None:
    source = op.operands[0]
    if levels := Levels.of_fake_quant(op):
        return Prequantized.of_levels(levels, source.stored) if source.size else None
    rounding = prequantized_of(source) or Prequantized.of_integers(source)
    return rounding.transposed(source.shape, axes) if rounding and (axes := _axes(op)) else rounding


def _result(op: Operator) -> Array:
    source, output = op.operands[0], op.outputs[0]
    with np.errstate(all="ignore"):
        real = source.form.decode(densified(source) if source.sparsity else source.stored())
        real = real.transpose(axes) if (axes := _axes(op)) else real
        if levels := Levels.of_fake_quant(op):
            real = levels.multiples(real) * levels.step
        return output.form.encode(real.reshape(output.shape))


def round_in_pairs(model: Model) -> None:
    """Replaces each FAKE_QUANT, and each Q/DQ pair of under 8 bits, with a Q/DQ pair that runs."""
    for editor in map(Editor, model.subgraphs):
        for op in editor.graph.operators[:]:
            if found := odd_rounding(op):
                editor.replace(op, *_pair(*found, op.outputs[0]))
                old = op.operands[0]
                if old.producer and not old.readers and old not in editor.graph.outputs:
                    editor.erase(old.producer)


def without_fake_quant(model: Model) -> Model:
    """The model, or a copy with Q/DQ pairs for its FAKE_QUANTs: no runtime takes `narrow_range`."""
    if not any(map(Levels.of_fake_quant, model.operators)):
        return model
    fold_constants(model := replace(model.copy(), path=None))
    round_in_pairs(model)
    for graph in model.subgraphs:
        graph.operators = [op for op in graph.operators if not is_folded(op)]
        graph.link()
    return model


def odd_rounding(op: Operator) -> tuple[Tensor, Levels] | None:
    """The input and the levels of a FAKE_QUANT, or of a sub-byte Q/DQ pair that ends in `op`."""
    if op.kind not in ("FAKE_QUANT", "DEQUANTIZE") or not op.operands or op.operands[0].is_constant:
        return None
    source, first = op.operands[0], op.operands[0].producer
    if levels := Levels.of_fake_quant(op):
        return source, levels
    is_pair = first and first.kind == "QUANTIZE" and first.operands[0].is_float
    if first and is_pair and source.dtype in _SUB_BYTE and source.form.scale.size == 1:
        return first.operands[0], Levels.of_form(source.form)
    return None


def _pair(source: Tensor, levels: Levels, result: Tensor) -> Iterator[Operator]:
    """A Q/DQ pair. Where its integers reach more than a level too far, a clamp comes first."""
    form = levels.form()
    bounds = levels.least * levels.step, levels.greatest * levels.step
    for kind, bound, end in zip(("MAXIMUM", "MINIMUM"), bounds, form.span, strict=True):
        if abs(end - bound) > 1.5 * form.step:
            name = f"{result.name}_{kind.lower()}"
            constant = Tensor.constant(f"{name}_bound", np.array([bound], np.float32))
            constant.shape = constant.shape if source.shape else ()
            yield Operator(kind, [source, constant], [source := result.like(name, FLOAT)])
    integers = result.like(f"{result.name}_{form.dtype}", form)
    yield conversion("QUANTIZE", source, integers)
    yield conversion("DEQUANTIZE", integers, result)


def conversion(kind: str, source: Tensor, result: Tensor) -> Operator:
    select_kernel(op := Operator(kind, [source], [result]))
    return op
