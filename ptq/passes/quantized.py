"""Brings what a file has quantized already into the one shape that planning knows.

A rounded activation stands between a QUANTIZE and a DEQUANTIZE, and weights that a recipe may
change stand behind a DEQUANTIZE.
"""

from __future__ import annotations

from dataclasses import replace

from ptq.graph import FLOAT, Buffer, DType, Editor, Model, Operator, Tensor
from ptq.ops import precision_of, spec_of, weights_of
from ptq.ops.grids import Grid, OnGrid
from ptq.ops.pairs import conversion, odd_rounding, round_in_pairs
from ptq.ops.seams import RELUS, is_seam
from ptq.passes.base import Pass, PassContext, Rewrite


class RoundInPairs(Pass):
    """Replaces FAKE_QUANT, and pairs of fewer than 8 bits, by pairs that integer kernels share."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(map(odd_rounding, model.operators))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        round_in_pairs(model)
        return Rewrite("")


class DropClampedRelus(Pass):
    """A RELU does nothing before a QUANTIZE that saturates where it does, or sooner."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_is_idle(op, g.outputs) for g in model.subgraphs for op in g.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if _is_idle(op, editor.graph.outputs)]:
                for reader in op.outputs[0].readers[:]:
                    editor.set_input(reader, 0, op.operands[0])
                editor.erase(op)
        return Rewrite("")


def _is_idle(op: Operator, ends: list[Tensor]) -> bool:
    if op.kind not in RELUS or not (result := op.outputs[0]).is_float or result in ends:
        return False
    if not result.readers or op.operands[0].is_constant or not all(map(is_seam, result.readers)):
        return False
    low, high = spec_of(op).domain
    forms = (reader.outputs[0].form for reader in result.readers)
    return all(low < f.span[0] + f.step / 2 and f.span[1] - f.step / 2 < high for f in forms)


class OpenHybridLayers(Pass):
    """Makes weight-only layers of those that have to change. Their integers are kept in mind."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_has_to_change(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        buffers: dict[object, Buffer] = {}
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if _has_to_change(op, context)]:
                for weights in weights_of(op):
                    if grid := _hybrid_grid(old := weights.tensor):
                        values = OnGrid(old.size, old.real, grid)
                        buffer = buffers.setdefault((old.buffer, old.shape, old.form), values)
                        new = old.like(old.name, FLOAT, buffer)
                        editor.insert_before(op, conversion("DEQUANTIZE", old, new))
                        editor.set_input(op, weights.position, new)
        return Rewrite("")


def _has_to_change(op: Operator, context: PassContext) -> bool:
    if not any(t.form.is_quantized for t in op.operands) or precision_of(op).mode != "dynamic":
        return False
    stored = [weights.tensor for weights in weights_of(op) if not weights.tensor.is_float]
    if not stored or not all(map(_hybrid_grid, stored)):
        return False
    return context.asked(op).mode == "static" or not context.target.check(op).runs


def _hybrid_grid(tensor: Tensor) -> Grid | None:
    """Hybrid kernels ignore zero points and read uint8 as int8, so such weights are left alone."""
    if tensor.dtype not in (DType.INT2, DType.INT4, DType.INT8) or tensor.form.zero_point.any():
        return None
    grid = Grid.of_integers(tensor)
    return grid and replace(grid, dtype=tensor.dtype)
