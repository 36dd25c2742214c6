"""Which sizes follow from the shapes of a model's inputs, and which from their values."""

from __future__ import annotations

from ptq.graph import Model, Operator, Subgraph, Tensor
from ptq.graph.calls import CONTROL, called_by

_SIZING = {
    (
        0,
    ): "CONV_3D_TRANSPOSE FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM TRANSPOSE_CONV UNIQUE WHERE",
    (1,): "ARG_MAX ARG_MIN BROADCAST_TO EXPAND_DIMS MEAN MIRROR_PAD MULTINOMIAL ONE_HOT PAD PADV2 "
    "REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RESIZE_BILINEAR "
    "RESIZE_NEAREST_NEIGHBOR RFFT2D SEGMENT_SUM SPARSE_TO_DENSE SUM TILE TOPK_V2 TRANSPOSE",
    (2,): "EMBEDDING_LOOKUP_SPARSE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND "
    "UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM",
    (1, 2): "BATCH_TO_SPACE_ND DILATE SLICE SPACE_TO_BATCH_ND SPLIT_V",
    (0, 1, 2): "RANGE",
    (1, 2, 3): "STRIDED_SLICE",
}
_SIZING_INPUTS = {kind: at for at, kinds in _SIZING.items() for kind in kinds.split()}
"""By operator type, the positions of the inputs whose values decide the sizes of its outputs."""
MEASURES = ("SHAPE", "RANK")
"""Operators that read only the shape of their input."""


def sizing_inputs(op: Operator) -> list[Tensor]:
    """The inputs whose values decide the sizes of the operator's outputs."""
    return list(filter(None, map(op.input, _SIZING_INPUTS.get(op.kind, ()))))


def sized_tensors(graph: Subgraph, model: Model) -> set[Tensor]:
    """The tensors whose shapes follow from those of the inputs, whatever their values are."""
    known = {tensor for tensor in graph.tensors if tensor.is_constant}
    sized = {*known, *graph.inputs, *(tensor for tensor in graph.tensors if tensor.is_variable)}
    for op in graph.operators:
        is_sized = sized.issuperset(op.operands) and known.issuperset(sizing_inputs(op))
        if op.kind == "STABLEHLO_COMPOSITE":
            is_sized &= all(
                sized_tensors(g, model).issuperset(g.outputs) for g in called_by(op, model)
            )
        elif op.kind in ("IF", "READ_VARIABLE", "STABLEHLO_CASE"):
            is_sized = False
        is_filter = op.kind in ("UNIQUE", "WHERE")  # Old files state a size even for these.
        sized.update(t for t in op.outputs if is_sized or not (is_filter or -1 in t.open_shape))
        is_pure = op.kind not in CONTROL and known.issuperset(op.operands)
        if is_pure or (is_sized and op.kind in MEASURES):
            known.update(op.outputs)
    return sized
