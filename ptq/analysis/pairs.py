"""Rewrites FAKE_QUANT, and rounding to under 8 bits, as Q/DQ pairs that every runtime takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ptq.analysis.folding import drop_folded, fold_constants, is_folded
from ptq.graph import FLOAT, DType, Editor, Model, Operator, Tensor
from ptq.ops.levels import Levels
from ptq.ops.versions import select_kernel

_SUB_BYTE = (DType.INT2, DType.INT4, DType.UINT4)


def round_in_pairs(model: Model) -> None:
    """Replaces each FAKE_QUANT, and each Q/DQ pair of under 8 bits, with a Q/DQ pair that runs."""
    for editor in map(Editor, model.subgraphs):
        for op in editor.graph.operators[:]:
            if found := odd_rounding(op):
                editor.replace(op, *_pair(*found, op.outputs[0]))
                old = op.operands[0]
                if old.producer and not old.readers and old not in editor.graph.outputs:
                    editor.erase(old.producer)


def without_fake_quant(model: Model) -> Model:
    """The model, or a copy with Q/DQ pairs for its FAKE_QUANTs: no runtime takes `narrow_range`."""
    if not any(map(Levels.of_fake_quant, model.operators)):
        return model
    fold_constants(model := replace(model.copy(), path=None))
    drop_folded(model)
    round_in_pairs(model)
    for graph in model.subgraphs:
        graph.operators = [op for op in graph.operators if not is_folded(op)]
        graph.link()
    return model


def odd_rounding(op: Operator) -> tuple[Tensor, Levels] | None:
    """The input and the levels of a FAKE_QUANT, or of a sub-byte Q/DQ pair that ends in `op`."""
    if op.kind not in ("FAKE_QUANT", "DEQUANTIZE") or not op.operands or op.operands[0].is_constant:
        return None
    source, first = op.operands[0], op.operands[0].producer
    if levels := Levels.of_fake_quant(op):
        return source, levels
    is_pair = first and first.kind == "QUANTIZE" and first.operands[0].is_float
    if first and is_pair and source.dtype in _SUB_BYTE and source.form.scale.size == 1:
        return first.operands[0], Levels.of_form(source.form)
    return None


def _pair(source: Tensor, levels: Levels, result: Tensor) -> Iterator[Operator]:
    """A Q/DQ pair. Where its integers reach more than a level too far, a clamp comes first."""
    form = levels.form()
    bounds = levels.least * levels.step, levels.greatest * levels.step
    for kind, bound, end in zip(("MAXIMUM", "MINIMUM"), bounds, form.span, strict=True):
        if abs(end - bound) > 1.5 * form.step:
            name = f"{result.name}_{kind.lower()}"
            constant = Tensor.constant(f"{name}_bound", np.array([bound], np.float32))
            constant.shape = constant.shape if source.shape else ()
            yield Operator(kind, [source, constant], [source := result.like(name, FLOAT)])
    integers = result.like(f"{result.name}_{form.dtype}", form)
    yield conversion("QUANTIZE", source, integers)
    yield conversion("DEQUANTIZE", integers, result)


def conversion(kind: str, source: Tensor, result: Tensor) -> Operator:
    select_kernel(op := Operator(kind, [source], [result]))
    return op
