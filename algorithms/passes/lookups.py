"""Passes that rewrite lookups in embedding tables."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.plugin import (
    Array,
    DType,
    Form,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Tensor,
    weights_of,
)

_LEAST_GAIN = 2
"""How much resolution the median column must gain."""
_GREATEST_GAIN = 64


class GatherAsLookup(Pass):
    """Replaces GATHER by EMBEDDING_LOOKUP, so that the table can share a layer's weights.

    GATHER needs the whole table behind a DEQUANTIZE, which cannot read blockwise scales. A table
    that is also the output layer's weights, as in most language models, would be stored twice.
    """

    keeps_activations = True
    replaces = ("GATHER", "GATHER_ND")
    note = "EMBEDDING_LOOKUP replaces {}, so that its table is stored once."

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        if not (_takes_rows(op) and isinstance((asked := context.asked(op)).granularity, int)):
            return None
        layers = (w for each in context.model.operators for w in weights_of(each) if w.input)
        if op.operands[0].buffer not in (weights.tensor.buffer for weights in layers):
            return None
        new = _lookup(op)
        wanted = ((each, asked if each.kind == "EMBEDDING_LOOKUP" else None) for each in new.ops)
        return new if all(context.target.check(*each).runs for each in wanted) else None


def _takes_rows(op: Operator) -> bool:
    if len(op.operands) != 2 or op.outputs[0].open_shape.count(-1) > 1:
        return False
    table, indices = op.operands
    if not _is_table(table):
        return False
    if op.kind == "GATHER_ND":
        return indices.open_shape[-1:] == (1,)
    return op.option("axis", 0) % 2 == 0 and not op.option("batch_dims")


def _is_table(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.is_float and len(tensor.shape) == 2


def _lookup(op: Operator) -> OpBuilder:
    new, (table, indices), [result] = OpBuilder(op), op.operands, op.outputs
    if indices.dtype is not DType.INT32:
        narrow = indices.like(f"{indices.name}_int32", Form(DType.INT32))
        options = Options(
            "CastOptions", in_data_type=indices.dtype.code, out_data_type=DType.INT32.code
        )
        indices = new.add("CAST", indices, options=options, result=narrow)
    count, width = indices.size, table.shape[1]
    open_count = -1 if -1 in indices.open_shape else count
    if len(indices.shape) != 1:
        flat = Tensor(f"{indices.name}_flat", (count,), indices.form, shape_signature=(open_count,))
        indices = new.reshape_into(indices, flat)
    if len(result.shape) == 2:
        new.add("EMBEDDING_LOOKUP", indices, table, result=result)
    else:
        rows = Tensor(f"{result.name}_rows", (count, width), shape_signature=(open_count, width))
        new.reshape_into(new.add("EMBEDDING_LOOKUP", indices, table, result=rows), result)
    return new


class FlattenGather(Pass):
    """Rewrites a lookup to take a vector of indices, as GATHER or as EMBEDDING_LOOKUP."""

    keeps_activations = True
    is_optional = True
    replaces = ("GATHER", "EMBEDDING_LOOKUP")
    note = "flatten_gather: rewrote {} as a lookup that the target takes."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        (table, indices), [result] = op.operands[:: 1 if op.kind == "GATHER" else -1], op.outputs
        if not _is_table(table) or op.option("axis", 0) % 2 or op.option("batch_dims"):
            return
        if indices.dtype is not DType.INT32 or result.open_shape.count(-1) > 1:
            return
        for kind, order in (("GATHER", 1), ("EMBEDDING_LOOKUP", -1)):
            new, width = OpBuilder(op), table.shape[1]
            flat = indices if len(indices.shape) == 1 else new.reshape(indices, (-1,))
            options = Options("GatherOptions") if kind == "GATHER" else None
            rows = new.add(kind, *(table, flat)[::order], options=options, shape=(flat.size, width))
            rows.shape_signature = (*flat.open_shape, width)
            if len(result.shape) != 2:
                new.reshape(rows, result.open_shape)
            yield new


class BalanceTables(Pass):
    """Gives each column of an embedding table its own scale, through a MUL after the lookup.

    A static lookup has one scale for the whole table, so a few large values cost all others their
    resolution. This is a step of `lower_arithmetic`.
    """

    replaces = ("GATHER", "EMBEDDING_LOOKUP")
    note = "A MUL after {} gives each column of the table a scale."

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        if (factors := _column_factors(op, context)) is None:
            return None
        new, table = OpBuilder(op), op.operands[op.kind == "EMBEDDING_LOOKUP"]
        even = new.constant(table.stored() / factors)
        inputs = (even if each is table else each for each in op.inputs)
        rows = new.add(op.kind, *inputs, options=op.options)
        new.binary("MUL", rows, new.constant(factors))
        return new


def _column_factors(op: Operator, context: PassContext) -> Array | None:
    """Returns the factor to divide each column by, or None if the table should stay as it is."""
    if op.option("axis") or op.option("batch_dims"):
        return None
    table = op.operands[op.kind == "EMBEDDING_LOOKUP"]
    if not (_is_table(table) and table.size):
        return None
    # In int8, the product would be as coarse as the table was.
    is_wide = context.needs_integers(op) and context.asked(op).activations is DType.INT16
    if not is_wide or table in context.keep:
        return None
    peaks = table.by_rows(lambda values, _: np.abs(values).max(0, keepdims=True)).max(0)
    if not _LEAST_GAIN * np.median(peaks) < peaks.max() < np.inf:
        return None
    return np.asarray(np.maximum(peaks / peaks.max(), 1 / _GREATEST_GAIN), np.float32)
