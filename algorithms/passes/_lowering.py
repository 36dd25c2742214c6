"""Replaces single operators by others that compute the same, where the target runs those better."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ptq.plugin import (
    Editor,
    Model,
    Operator,
    Options,
    Pass,
    PassContext,
    Rewrite,
    Status,
    Tensor,
)

_LISTED = 8


def listed(ops: Iterable[Operator]) -> str:
    names = list(dict.fromkeys(f"#{op.number} {op.kind}" for op in ops))
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


@dataclass
class Replacement:
    """Operators in the making. The last one gives the result of the one that they replace."""

    old: Operator
    ops: list[Operator] = field(default_factory=list)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        name = f"{self.old.name}_{len(self.ops)}_constant"
        return Tensor.constant(name, np.array(values, dtype, order="C"))

    def add(
        self,
        kind: str,
        *inputs: Tensor | None,
        options: Options | None = None,
        shape: Sequence[int] | None = None,
        like: Tensor | None = None,
    ) -> Tensor:
        """The result has the type of `like` and, without a `shape`, its shape.

        By default it is like the result of the old operator.
        """
        like = like or self.old.outputs[0]
        name = f"{self.old.name}_{len(self.ops)}_{kind.lower()}"
        result = like.like(name, like.form) if shape is None else Tensor(name, (*shape,), like.form)
        self.ops.append(Operator(kind, list(inputs), [result], options, number=self.old.number))
        return result

    def binary(
        self,
        kind: str,
        left: Tensor,
        right: Tensor | float,
        *,
        like: Tensor | None = None,
        fused: str = "NONE",
    ) -> Tensor:
        """ADD, SUB or MUL. The result is like the left operand, unless `like` says otherwise."""
        right = right if isinstance(right, Tensor) else self.constant(right)
        options = Options(f"{kind.title()}Options", fused_activation_function=fused)
        return self.add(kind, left, right, options=options, like=like or left)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """One size may be -1, which stays free if the tensor has a free size."""
        sizes = np.broadcast_to(0, tensor.shape).reshape(shape).shape
        result = self.add(
            "RESHAPE", tensor, self.constant(shape, np.int32), shape=sizes, like=tensor
        )
        if -1 in tensor.open_shape:
            result.shape_signature = (*shape,)
        return result

    def apply(self, editor: Editor) -> None:
        self.ops[-1].outputs = self.old.outputs[:]
        editor.replace(self.old, *self.ops)


class Lowering(Pass):
    """Of the ways to write an operator, takes the first of those that the target runs best."""

    keeps_activations = True
    kinds: ClassVar[Collection[str]]
    """The types of operators that it can replace."""
    note: ClassVar[str]
    """For the report. `{}` stands for the operators that were replaced."""

    @abstractmethod
    def ways(self, op: Operator, context: PassContext) -> Iterable[Replacement]:
        """Other ways to compute it, the preferred first."""

    def status(self, op: Operator, context: PassContext) -> Status:
        """What a way has to beat."""
        return context.status(op)

    def way_status(self, op: Operator, context: PassContext) -> Status:
        """How well an operator of a way runs."""
        return context.status(op)

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        """Whether to look for a better way, given how the target runs the operator as asked."""
        return status is not Status.FAST

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(self._best(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        replaced = []
        for editor in map(Editor, model.subgraphs):
            for op in list(editor.graph.operators):
                if way := self._best(op, context):
                    way.apply(editor)
                    replaced.append(op)
        return Rewrite(self.note.format(listed(replaced)))

    def _best(self, op: Operator, context: PassContext) -> Replacement | None:
        if op.kind not in self.kinds:
            return None
        best, status = None, self.status(op, context)
        for way in self.ways(op, context) if self.is_wanted(op, status, context) else ():
            if (worst := max(self.way_status(each, context) for each in way.ops)) < status:
                best, status = way, worst
        return best
