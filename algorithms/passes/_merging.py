"""Removes slow operators whose work a neighbour can do as well as its own."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from ptq.plugin import Editor, Model, Operator, Pass, PassContext, Rewrite, Tensor

from ._lowering import listed


class Merge(NamedTuple):
    host: Operator
    merged: Operator
    """What the host becomes."""


class Merging(Pass):
    note: ClassVar[str]
    """For the report. `{}` stands for the operators that are gone."""

    @abstractmethod
    def merge(self, op: Operator, context: PassContext) -> Merge | None:
        """How a neighbour takes over from `op`, if one should."""

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(self.merge(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        gone = []
        for editor in map(Editor, model.subgraphs):
            for op in list(editor.graph.operators):
                if merge := self.merge(op, context):
                    editor.erase(op)
                    editor.replace(merge.host, merge.merged)
                    gone.append(op)
        return Rewrite(self.note.format(listed(gone)))


def may_vanish(between: Tensor, context: PassContext) -> bool:
    """Nothing needs it but its one reader."""
    is_output = any(between in graph.outputs for graph in context.model.subgraphs)
    return len(between.readers) == 1 and not is_output and between not in context.keep
