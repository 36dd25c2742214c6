"""The passes that every model gets, for its subgraphs, constants and prequantized parts.

After them, a prequantized activation lies inside a Q/DQ pair, and prequantized weights that a
recipe may change lie behind a DEQUANTIZE.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ptq.analysis.folding import derivation, drop_folded, fold_constants, is_folded
from ptq.analysis.pairs import conversion, odd_rounding, round_in_pairs
from ptq.analysis.prequantized import RELUS, Prequantized, PrequantizedBuffer, is_conversion
from ptq.graph import FLOAT, Array, Buffer, DType, Editor, Model, Operator, Tensor
from ptq.graph.buffers import Piece
from ptq.graph.calls import Slot, called_by, inline_composites, slots_of
from ptq.ops import FLOAT_PRECISION, precision_of, spec_of, weights_of
from ptq.passes.base import Pass, PassContext, Rewrite
from ptq.text import counted


class InlineComposites(Pass):
    """Inlines composites that the target lacks, or whose weights a static recipe must reach."""

    is_optional = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(
            op.kind == "STABLEHLO_COMPOSITE" and _must_inline(context, op) for op in model.operators
        )

    def run(self, model: Model, context: PassContext) -> Rewrite:
        count = len(inline_composites(model, partial(_must_inline, context)))
        fold_constants(model)
        drop_folded(model)
        inlined = counted(count, "composite")
        return Rewrite(f"inline_composites: {inlined} replaced by the operators inside.")


class SinkConstants(Pass):
    """Moves constant operands of IF and WHILE into their subgraphs, to be quantized as weights."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_sinkable_slots(model, context))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        while slot := next(_sinkable_slots(model, context), None):
            op, position = slot.op, slot.position
            assert position is not None
            constant, graphs = op.inputs.pop(position), called_by(op, model)
            assert constant is not None
            for tensor in slot.copies:
                tensor.buffer, tensor.shape = constant.buffer, constant.shape
                tensor.shape_signature = tensor.producer = None
            for tensors in (op.outputs, *(graph.inputs for graph in graphs)):
                tensors[:] = [tensor for tensor in tensors if tensor not in slot.copies]
            if slot.results:
                del graphs[-1].outputs[position]
        for graph in model.subgraphs:
            graph.link()
        fold_constants(model)
        drop_folded(model)
        return Rewrite("")


def _must_inline(context: PassContext, composite: Operator) -> bool:
    if not context.target.check(composite, FLOAT_PRECISION).runs:
        return True
    return bool(weights_of(composite)) and context.asked(composite).mode == "static"


def _sinkable_slots(model: Model, context: PassContext) -> Iterator[Slot]:
    if len(model.subgraphs) == 1:
        return
    callers = Counter(graph for op in model.operators for graph in called_by(op, model))
    callers.update(entry.subgraph for entry in model.entries)
    for op in model.operators:
        if op.kind in ("IF", "WHILE") and all(callers[g] == 1 for g in called_by(op, model)):
            for slot in slots_of(op, model):
                is_invariant = all(tensor in slot.copies for tensor in slot.results)
                is_constant = _is_dense_constant(op.input(slot.position))
                if is_invariant and is_constant and context.asked(op).mode == "static":
                    yield slot


def _is_dense_constant(tensor: Tensor | None) -> bool:
    return bool(tensor and tensor.is_constant and tensor.is_float and not tensor.sparsity)


class ExpandConstants(Pass):
    """Stores the values of a constant, if the target lacks an operator that computes it."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_refused_constants(model, context))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        refused = set(_refused_constants(model, context))
        for graph in model.subgraphs:
            graph.operators = [op for op in graph.operators if refused.isdisjoint(op.outputs)]
        for tensor in refused:
            tensor.formula = None
        return Rewrite("")


def _refused_constants(model: Model, context: PassContext) -> Iterator[Tensor]:
    def is_refused(op: Operator) -> bool:
        return op.kind == "FAKE_QUANT" or not context.target.check(op).runs

    yield from (op.outputs[0] for op in model.operators if is_folded(op) and is_refused(op))
    for tensor in model.tensors:
        if tensor.formula and tensor.readers and any(map(is_refused, derivation(tensor)[0])):
            yield tensor


class RoundInPairs(Pass):
    """Replaces FAKE_QUANT, and Q/DQ pairs of under 8 bits, by pairs that integer kernels take."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(map(odd_rounding, model.operators))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        round_in_pairs(model)
        return Rewrite("")


class DropClampedRelus(Pass):
    """Removes a RELU before a QUANTIZE whose saturation already clamps at least as much."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_is_redundant_relu(op, g.outputs) for g in model.subgraphs for op in g.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        for editor in map(Editor, model.subgraphs):
            graph = editor.graph
            for op in [op for op in graph.operators if _is_redundant_relu(op, graph.outputs)]:
                for reader in op.outputs[0].readers[:]:
                    editor.set_input(reader, 0, op.operands[0])
                editor.erase(op)
        return Rewrite("")


def _is_redundant_relu(op: Operator, outputs: list[Tensor]) -> bool:
    if op.kind not in RELUS or not (result := op.outputs[0]).is_float or result in outputs:
        return False
    is_only_converted = result.readers and all(map(is_conversion, result.readers))
    if op.operands[0].is_constant or not is_only_converted:
        return False
    low, high = spec_of(op).domain
    forms = (reader.outputs[0].form for reader in result.readers)
    return all(low < f.span[0] + f.step / 2 and f.span[1] - f.step / 2 < high for f in forms)


class OpenHybridLayers(Pass):
    """Makes a hybrid layer weight-only, if it must change. Its integers are remembered."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_must_open(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        buffers: dict[object, Buffer] = {}
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if _must_open(op, context)]:
                for weights in weights_of(op):
                    old = weights.tensor
                    if prequantized := _hybrid_weights(old):
                        values = PrequantizedBuffer(_Dequantized(old), prequantized)
                        buffer = buffers.setdefault((old.buffer, old.shape, old.form), values)
                        new = old.like(old.name, FLOAT, buffer)
                        editor.insert_before(op, conversion("DEQUANTIZE", old, new))
                        editor.set_input(op, weights.position, new)
        return Rewrite("")


def _must_open(op: Operator, context: PassContext) -> bool:
    if not any(t.form.is_quantized for t in op.operands) or precision_of(op).mode != "dynamic":
        return False
    stored = [weights.tensor for weights in weights_of(op) if not weights.tensor.is_float]
    if not stored or not all(map(_hybrid_weights, stored)):
        return False
    is_static = context.asked(op).mode == "static"
    return is_static or context.narrows(op) or not context.target.check(op).runs


class _Dequantized(Buffer):
    """The real values of integer weights. They are made for each read, with no second copy."""

    __slots__ = ("_integers",)

    def __init__(self, integers: Tensor) -> None:
        self._integers, self.nbytes = integers, FLOAT.dtype.nbytes(integers.size)

    def read(self) -> Array:
        return FLOAT.dtype.pack(self._integers.real())

    def pieces(self) -> Iterable[Piece[Array]]:
        return [Piece(0, self.read)]


def _hybrid_weights(tensor: Tensor) -> Prequantized | None:
    """Returns the prequantization of hybrid weights, or None to leave them alone.

    Hybrid kernels ignore zero points and read uint8 as int8, so such weights are left alone.
    """
    if tensor.dtype not in (DType.INT2, DType.INT4, DType.INT8) or tensor.form.zero_point.any():
        return None
    prequantized = Prequantized.of_integers(tensor)
    return prequantized and replace(prequantized, dtype=tensor.dtype)
