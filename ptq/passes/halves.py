"""Rewrites a model that computes in float16 or bfloat16 into one that computes in float32.

Its constants stay as they are, behind conversions that fold. Its inputs and outputs remember their
types, which the quantized model gets again.
"""

from __future__ import annotations

from itertools import pairwise

from ptq.analysis.aliases import Aliases, UnionFind
from ptq.analysis.bounds import only_moves
from ptq.analysis.pairs import conversion
from ptq.graph import FLOAT, DType, Editor, Model, Operator, Subgraph, Tensor
from ptq.graph.calls import CONTROL
from ptq.graph.forms import HALVES

_CASTS = ("CAST", "DEQUANTIZE")
_NEED_THEIR_TYPE = ("BITCAST", "DENSIFY")


def widen_halves(model: Model) -> None:
    """Changes nothing unless an operator reads 16-bit constants as they are, as a layer may."""
    if not any(map(_reads_half_constants, model.operators)):
        return
    # No operator converts a constant that a subgraph gives as it is.
    given = {tensor for graph in model.subgraphs for tensor in graph.outputs if tensor.is_constant}
    regions = (region for region in _regions(model) if given.isdisjoint(region))
    widened = {tensor for region in regions if _is_worth_it(region) for tensor in region}
    for graph in model.subgraphs:
        for tensor in filter(widened.__contains__, graph.tensors):
            if tensor.is_constant:
                _convert(tensor, graph)
            else:
                tensor.given_dtype, tensor.form = tensor.dtype, FLOAT
        _drop_casts(graph)
        graph.link()


def widening_notes(model: Model) -> list[str]:
    """A sentence for the report, if the model was widened."""
    types = " and ".join(dict.fromkeys(t.given_dtype for t in model.tensors if t.given_dtype))
    return [f"What computed in {types} computes in float32, unless it is quantized."] * bool(types)


def _reads_half_constants(op: Operator) -> bool:
    """Whether it combines such a constant with values that are computed at run time."""
    halves = (t for t in op.operands if t.is_constant and t.dtype in HALVES and t.size > 1)
    return any(halves) and not all(t.is_constant for t in op.operands)


def _regions(model: Model) -> list[list[Tensor]]:
    """The 16-bit tensors, grouped so that no operator, call or variable joins two groups."""
    pairs = [(copy, t) for copy, sources in Aliases(model).handed_over.items() for t in sources]
    for op in (op for op in model.operators if op.kind not in CONTROL):
        pairs += pairwise(filter(_is_half, op.operands + op.outputs))
    regions = UnionFind(pair for pair in pairs if all(map(_is_half, pair)))
    return regions.groups(filter(_is_half, model.tensors))


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in HALVES


def _is_worth_it(region: list[Tensor]) -> bool:
    """Whether it computes, or reads constants. A cache that is only written in part does not."""
    ops = {op for tensor in region for op in (tensor.producer, *tensor.readers) if op}
    if any(op.custom_code or op.kind in _NEED_THEIR_TYPE for op in ops):
        return False
    others = (op for op in ops if op.kind not in (*_CASTS, *CONTROL))
    return any(not only_moves(op) or _reads_half_constants(op) for op in others)


def _convert(constant: Tensor, graph: Subgraph) -> None:
    """Has its readers read it as float32."""
    editor, widened = Editor(graph), constant.like(f"{constant.name}_float32", FLOAT)
    kind = "DEQUANTIZE" if constant.dtype is DType.FLOAT16 else "CAST"
    place = min(constant.readers, key=graph.operators.index)
    _hand_readers(editor, constant, widened)
    editor.insert_before(place, conversion(kind, constant, widened))


def _drop_casts(graph: Subgraph) -> None:
    """Removes the conversions that now go from float32 to float32."""
    editor, ports = Editor(graph), {*graph.inputs, *graph.outputs}
    for op in graph.operators[:]:
        if op.kind not in _CASTS or [t.form for t in op.operands + op.outputs] != [FLOAT] * 2:
            continue
        [source], [result] = op.operands, op.outputs
        if result not in ports:
            editor.erase(op)
            _hand_readers(editor, result, source)
        elif source not in ports and (producer := source.producer):
            editor.erase(op)
            editor.set_output(producer, producer.outputs.index(source), result)
            _hand_readers(editor, source, result)
        else:
            op.kind, op.options, op.version = "CAST", None, 1


def _hand_readers(editor: Editor, old: Tensor, new: Tensor) -> None:
    for reader in old.readers[:]:
        while old in reader.inputs:
            editor.set_input(reader, reader.inputs.index(old), new)
