"""The passes on conversions of constants, which every model gets."""

from ptq.graph import Editor, Model, Operator
from ptq.ops.folding import fold_constants, is_folded
from ptq.passes.base import Pass, PassContext, Rewrite


class FoldConstants(Pass):
    """Comes first, since rules select layers by their weights."""

    keeps_activations = True

    def run(self, model: Model, context: PassContext | None = None) -> None:
        fold_constants(model)


class ExpandConstants(Pass):
    """Stores a constant as its values, where the target lacks the conversion before it."""

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_is_refused(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if _is_refused(op, context)]:
                editor.erase(op)
        return Rewrite("")


def _is_refused(op: Operator, context: PassContext) -> bool:
    return is_folded(op) and (op.kind == "FAKE_QUANT" or not context.target.check(op).runs)
