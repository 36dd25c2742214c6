"""Reads the rows of a table with a vector of indices, by GATHER or by EMBEDDING_LOOKUP."""

from collections.abc import Iterator

from ptq.plugin import DType, Operator, Options, PassContext

from ._lowering import Lowering, Replacement


class FlattenGather(Lowering):
    is_optional = True
    kinds = ("GATHER", "EMBEDDING_LOOKUP")
    note = "flatten_gather: rewrote {} as a lookup that the target takes."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        (table, indices), [result] = op.operands[:: 1 if op.kind == "GATHER" else -1], op.outputs
        is_plain = len(table.shape) == 2 and op.option("axis", 0) % 2 == 0
        if not (is_plain and table.is_constant and table.is_float) or op.option("batch_dims"):
            return
        if indices.dtype is not DType.INT32 or result.open_shape.count(-1) > 1:
            return
        for kind, order in (("GATHER", 1), ("EMBEDDING_LOOKUP", -1)):
            new, width = Replacement(op), table.shape[1]
            flat = indices if len(indices.shape) == 1 else new.reshape(indices, (-1,))
            options = Options("GatherOptions") if kind == "GATHER" else None
            rows = new.add(kind, *(table, flat)[::order], options=options, shape=(flat.size, width))
            rows.shape_signature = (*flat.open_shape, width)
            if len(result.shape) != 2:
                new.reshape(rows, result.open_shape)
            yield new
