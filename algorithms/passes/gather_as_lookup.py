"""Reads the rows of a table with EMBEDDING_LOOKUP, so that it can share a layer's weights.

GATHER needs the whole table behind a DEQUANTIZE, which reads no blocks. So a table that is also the
output layer's weights, as in most language models, would be stored a second time.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from ptq.plugin import (
    DType,
    Editor,
    Form,
    Model,
    Operator,
    Options,
    Pass,
    PassContext,
    Rewrite,
    Tensor,
    weights_of,
)


class GatherAsLookup(Pass):
    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return bool(_wanted(model, context))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        wanted = _wanted(model, context)
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if op in wanted]:
                editor.replace(op, *_lookup(op))
        numbers = ", ".join(f"#{op.number}" for op in wanted)
        return Rewrite(f"EMBEDDING_LOOKUP replaces {numbers}, so that its table is stored once.")


def _wanted(model: Model, context: PassContext) -> list[Operator]:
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
            for new in _lookup(op)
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


def _lookup(op: Operator) -> Iterator[Operator]:
    (table, indices), [result] = op.operands, op.outputs
    if indices.dtype is not DType.INT32:
        narrow = indices.like(f"{indices.name}_int32", Form(DType.INT32))
        options = Options(
            "CastOptions", in_data_type=indices.dtype.code, out_data_type=DType.INT32.code
        )
        yield Operator("CAST", [indices], [narrow], options)
        indices = narrow
    count, free = prod(indices.shape), -1 if -1 in indices.open_shape else prod(indices.shape)
    if len(indices.shape) != 1:
        flat = Tensor(f"{indices.name}_flat", (count,), indices.form, shape_signature=(free,))
        yield _reshape(indices, indices := flat)
    if len(result.shape) == 2:
        yield Operator("EMBEDDING_LOOKUP", [indices, table], [result])
        return
    width = table.shape[1]
    rows = Tensor(f"{result.name}_rows", (count, width), shape_signature=(free, width))
    yield Operator("EMBEDDING_LOOKUP", [indices, table], [rows])
    yield _reshape(rows, result)


def _reshape(source: Tensor, result: Tensor) -> Operator:
    shape = Tensor.constant(f"{result.name}_shape", np.array(result.open_shape, np.int32))
    return Operator("RESHAPE", [source, shape], [result])
