"""What the passes have in common that keep a model in integers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ptq.plugin import (
    Editor,
    Model,
    Operator,
    PassContext,
    Precision,
    Rewrite,
    Status,
)

from ._lowering import Lowering


class IntegerLowering(Lowering):
    """It acts where an operator would not run at all, or be the float in an integer model."""

    is_optional = True

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        if status is not Status.REFUSED or not any(t.is_float for t in op.operands + op.outputs):
            return False
        return needs_integers(op, context) or not context.target.check(op, Precision("float")).runs

    def run(self, model: Model, context: PassContext) -> Rewrite:
        with pruning(model):
            return super().run(model, context)


def needs_integers(op: Operator, context: PassContext) -> bool:
    return context.wants_integers and context.asked(op).mode == "static"


@contextmanager
def pruning(model: Model) -> Iterator[None]:
    """Afterwards, erases the operators whose results have lost their last reader."""
    read = {tensor for op in model.operators for tensor in op.operands}
    yield
    for editor in map(Editor, model.subgraphs):
        for op in editor.graph.operators[::-1]:
            is_used = any(t.readers or t in editor.graph.outputs for t in op.outputs)
            if (
                not is_used
                and not (op.options and op.options.callees)
                and read.intersection(op.outputs)
            ):
                editor.erase(op)
