"""Gives each column of an embedding table a scale of its own, through a MUL after the lookup.

A static lookup has one scale for the whole table, of which a few large values leave little.
"""

from __future__ import annotations

import numpy as np

from ptq.plugin import Array, DType, Editor, Model, Operator, Pass, PassContext, Rewrite

from ._integers import needs_integers
from ._lowering import Replacement

_LEAST_GAIN = 2
"""For the median column."""
_GREATEST_GAIN = 64


class BalanceTables(Pass):
    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_factors(op, context) is not None for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        numbers = []
        for editor in map(Editor, model.subgraphs):
            for op in list(editor.graph.operators):
                if (factors := _factors(op, context)) is None:
                    continue
                way, table = Replacement(op), op.operands[op.kind == "EMBEDDING_LOOKUP"]
                even = way.constant(table.stored() / factors)
                inputs = (even if each is table else each for each in op.inputs)
                way.binary(
                    "MUL", way.add(op.kind, *inputs, options=op.options), way.constant(factors)
                )
                way.apply(editor)
                numbers.append(f"#{op.number}")
        return Rewrite(f"A MUL after {', '.join(numbers)} gives each column of the table a scale.")


def _factors(op: Operator, context: PassContext) -> Array | None:
    takes_rows = op.kind == "GATHER" and op.option("axis", 0) == op.option("batch_dims", 0) == 0
    if not (takes_rows or op.kind == "EMBEDDING_LOOKUP"):
        return None
    table = op.operands[op.kind == "EMBEDDING_LOOKUP"]
    if not (table.is_constant and table.is_float and table.size and len(table.shape) == 2):
        return None
    # In int8, the product would be as coarse as the table was.
    is_wide = needs_integers(op, context) and context.asked(op).activations is DType.INT16
    if not is_wide or table in context.keep:
        return None
    peaks = table.by_rows(lambda values, _: np.abs(values).max(0, keepdims=True)).max(0)
    if not _LEAST_GAIN * np.median(peaks) < peaks.max() < np.inf:
        return None
    return np.asarray(np.maximum(peaks / peaks.max(), 1 / _GREATEST_GAIN), np.float32)
