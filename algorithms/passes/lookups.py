"""Passes that rewrite lookups in embedding tables."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.plugin import (
    Array,
    DType,
    Editor,
    Form,
    Model,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Rewrite,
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

    def matches(self, model: Model, context: PassContext) -> bool:
        return bool(_tied_gathers(model, context))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        wanted = _tied_gathers(model, context)
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if op in wanted]:
                _lookup(op).apply(editor)
        numbers = ", ".join(f"#{op.number}" for op in wanted)
        return Rewrite(f"EMBEDDING_LOOKUP replaces {numbers}, so that its table is stored once.")


def _tied_gathers(model: Model, context: PassContext) -> list[Operator]:
    """Returns the gathers whose table is also the weights of a layer, and is to be blockwise."""
    if not (gathers := list(filter(_takes_rows, model.operators))):
        return []
    layers = {w.tensor.buffer for op in model.operators for w in weights_of(op) if w.input}
    return [
        op
        for op in gathers
        if op.operands[0].buffer in layers
        and isinstance((asked := context.asked(op)).granularity, int)
        and all(
            context.target.check(new, asked if new.kind == "EMBEDDING_LOOKUP" else None).runs
            for new in _lookup(op).ops
        )
    ]


def _takes_rows(op: Operator) -> bool:
    if op.kind not in ("GATHER", "GATHER_ND") or len(op.operands) != 2:
        return False
    table, indices = op.operands
    if not (table.is_constant and table.is_float and len(table.shape) == 2):
        return False
    if op.kind == "GATHER_ND":
        return indices.open_shape[-1:] == (1,) and op.outputs[0].open_shape.count(-1) < 2
    is_plain = op.option("axis", 0) % 2 == 0 and not op.option("batch_dims")
    return is_plain and op.outputs[0].open_shape.count(-1) < 2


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
        is_plain = len(table.shape) == 2 and op.option("axis", 0) % 2 == 0
        if not (is_plain and table.is_constant and table.is_float) or op.option("batch_dims"):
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
    takes_rows = op.kind == "GATHER" and op.option("axis", 0) == op.option("batch_dims", 0) == 0
    if not (takes_rows or op.kind == "EMBEDDING_LOOKUP"):
        return None
    table = op.operands[op.kind == "EMBEDDING_LOOKUP"]
    if not (table.is_constant and table.is_float and table.size and len(table.shape) == 2):
        return None
    # In int8, the product would be as coarse as the table was.
    is_wide = context.needs_integers(op) and context.asked(op).activations is DType.INT16
    if not is_wide or table in context.keep:
        return None
    peaks = table.by_rows(lambda values, _: np.abs(values).max(0, keepdims=True)).max(0)
    if not _LEAST_GAIN * np.median(peaks) < peaks.max() < np.inf:
        return None
    return np.asarray(np.maximum(peaks / peaks.max(), 1 / _GREATEST_GAIN), np.float32)
