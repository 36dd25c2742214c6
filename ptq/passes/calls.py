"""The passes on calls of subgraphs, which every model gets."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from ptq.graph import Model, Operator, Tensor
from ptq.graph.calls import Slot, called_by, inline_composites, slots_of
from ptq.ops import FLOAT_PRECISION, weights_of
from ptq.ops.folding import fold_constants
from ptq.passes.base import Pass, PassContext, Rewrite
from ptq.text import counted


class InlineComposites(Pass):
    """Where the target lacks them, or integer kernels need their operands as constant weights."""

    is_optional = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(
            op.kind == "STABLEHLO_COMPOSITE" and _must_go(context, op) for op in model.operators
        )

    def run(self, model: Model, context: PassContext) -> Rewrite:
        inlined = counted(len(inline_composites(model, partial(_must_go, context))), "composite")
        fold_constants(model)
        return Rewrite(f"inline_composites: {inlined} gave way to the operators inside.")


class SinkConstants(Pass):
    """Moves constants that IF and WHILE only hand on into their subgraphs, as weights must be."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_sinking(model, context))

    def run(self, model: Model, context: PassContext) -> Rewrite:
        while slot := next(_sinking(model, context), None):
            op, position = slot.op, slot.position
            assert position is not None
            constant, graphs = op.inputs.pop(position), called_by(op, model)
            assert constant is not None
            for tensor in slot.copies:
                tensor.buffer, tensor.shape = constant.buffer, constant.shape
                tensor.shape_signature = tensor.producer = None
            for ends in (op.outputs, *(graph.inputs for graph in graphs)):
                ends[:] = [tensor for tensor in ends if tensor not in slot.copies]
            if slot.results:
                del graphs[-1].outputs[position]
        fold_constants(model)
        return Rewrite("")


def _must_go(context: PassContext, composite: Operator) -> bool:
    if not context.target.check(composite, FLOAT_PRECISION).runs:
        return True
    return bool(weights_of(composite)) and context.asked(composite).mode == "static"


def _sinking(model: Model, context: PassContext) -> Iterator[Slot]:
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
