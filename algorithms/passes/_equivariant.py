"""Which operators let a rotation of the last axis through, or do not notice it.

The rotation keeps a row's length and, since it maps the row of ones to itself, its mean.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ptq.plugin import Array, Operator, Tensor, Weights, weights_of

from ._layers import layer_weights

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def matrix_of(op: Operator) -> Weights | None:
    """The weights of a plain matrix product."""
    return layer_weights(op) if op.option("stride_w") is None else None


def table_of(op: Operator) -> Weights | None:
    """The table whose rows an operator looks up."""
    for table in weights_of(op):
        if table.is_lookup and table.tensor.is_float and len(table.tensor.shape) == 2:
            is_rows = table.axis == 0 and op.kind in ("EMBEDDING_LOOKUP", "GATHER")
            is_rows |= op.kind == "GATHER_ND" and op.operands[1].shape[-1:] == (1,)
            return table if is_rows and not op.option("batch_dims") else None
    return None


def is_plain(op: Operator) -> bool:
    return bool(op.option("fused_activation_function", "NONE") == "NONE")


def value_of(tensor: Tensor, given: Mapping[Tensor, Array] = {}) -> Array | None:
    """Of a constant, or of a sum of constants such as 1 + gain."""
    if tensor in given or (tensor.is_constant and tensor.is_float and not tensor.sparsity):
        return given[tensor] if tensor in given else tensor.stored()
    op = tensor.producer
    if op is None or op.kind not in ("ADD", *_RESHAPES) or tensor.shape[-1:] != (tensor.size,):
        return None
    terms = op.operands if op.kind == "ADD" else op.operands[:1]
    # A stream of one token is a long chain of sums of this shape, and none has a constant term.
    if len(terms) > 1 and not any(term.is_constant for term in terms):
        return None
    total = np.zeros((), np.float32)
    for term in terms:
        if (value := value_of(term, given)) is None or not is_plain(op):
            return None
        total = total + value.ravel()
    return total.reshape(tensor.shape)


def carried(op: Operator, width: int) -> list[Tensor]:
    """The operands that have to be rotated for the output to be; none if that would not do."""
    if not is_plain(op) or [t.shape[-1:] for t in op.outputs] != [(width,)]:
        return []
    wide = [t for t in op.operands if t.is_float and t.shape[-1:] == (width,)]
    if op.kind in ("ADD", "SUB"):
        return wide
    if op.kind == "MUL":
        return wide if len(wide) == 1 else []
    return wide if wide == op.operands[:1] and (op.kind == "DIV" or moves_rows(op)) else []


def moves_rows(op: Operator) -> bool:
    """Whether it only selects or arranges whole rows."""
    if op.kind not in (*_RESHAPES, "SLICE", "STRIDED_SLICE", "GATHER", "TRANSPOSE"):
        return False
    source, last, rank = op.operands[0], op.operands[-1], len(op.operands[0].shape)
    if not rank or source.shape[-1:] != op.outputs[0].shape[-1:]:
        return False
    if op.kind == "GATHER":
        return bool(op.option("axis", 0) % rank < rank - 1)
    if op.kind == "TRANSPOSE":
        return last.is_constant and last.stored()[-1] % rank == rank - 1
    if op.kind == "STRIDED_SLICE":
        is_odd = op.option("ellipsis_mask") or op.option("new_axis_mask")
        is_shrunk = op.option("shrink_axis_mask", 0) >> rank - 1
        return last.is_constant and bool((last.stored() > 0).all()) and not (is_odd or is_shrunk)
    return True


def is_invariant(op: Operator) -> bool:
    """Whether it gives each row's mean, or squares of which only the mean is taken."""
    if op.kind == "SHAPE" or _sums_rows(op):
        return True
    first, last = op.operands[0], op.operands[-1]
    is_square = {
        "SQUARE": True,
        "MUL": first is last and is_plain(op),
        "POW": last.is_constant and last.size == 1 and bool(last.stored().item() == 2),
        "SQUARED_DIFFERENCE": any(t.shape[-1:] in ((), (1,)) for t in (first, last)),
    }.get(op.kind, False)
    readers = op.outputs[0].readers if is_square else []
    return bool(readers) and all(map(_sums_rows, readers))


def _sums_rows(op: Operator) -> bool:
    if op.kind not in ("MEAN", "SUM") or not op.operands[1].is_constant:
        return False
    rank = len(op.operands[0].shape)
    return rank - 1 in op.operands[1].stored().ravel() % rank
