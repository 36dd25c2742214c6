"""Changes constants anywhere in a model, so that what was shared stays shared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from ptq.plugin import Array, Buffer, Editor, Model, Operator, Tensor


class Edits:
    def __init__(self, model: Model) -> None:
        editors = map(Editor, model.subgraphs)
        self.editors = {op: editor for editor in editors for op in editor.graph.operators}
        self._readers: dict[Buffer | None, list[Operator]] = defaultdict(list)
        for op in model.operators:
            for tensor in filter(lambda tensor: tensor.is_constant, op.operands):
                self._readers[tensor.buffer].append(op)
        self._made: dict[Hashable, Tensor] = {}

    def readers(self, constant: Tensor) -> list[Operator]:
        """In all subgraphs, as they were before any change."""
        return self._readers[constant.buffer]

    def constant(self, name: str, key: Hashable, make: Callable[[], Array]) -> Tensor:
        """Those of equal keys have one buffer."""
        if key not in self._made:
            self._made[key] = Tensor.constant(name, np.ascontiguousarray(make(), np.float32))
        return self._made[key].like(name, self._made[key].form, self._made[key].buffer)

    def change(
        self, op: Operator, position: int, key: Hashable, how: Callable[[Array], Array]
    ) -> None:
        """Only for this operator. `key` stands for `how`, so that others can get the same copy."""
        old = op.inputs[position]
        assert old is not None
        new = self.constant(old.name, (old.buffer, old.shape, key), lambda: how(old.stored()))
        self.editors[op].set_input(op, position, new)

    def set(self, op: Operator, position: int, values: Array) -> None:
        """For small constants, which are told apart by their values."""
        name = old.name if (old := op.input(position)) else f"{op.name}_bias"
        op.inputs += [None] * (position + 1 - len(op.inputs))
        new = self.constant(name, (values.shape, values.tobytes()), lambda: values)
        self.editors[op].set_input(op, position, new)

    def insert_before(self, readers: list[Operator], *ops: Operator) -> None:
        """Puts a chain of operators between its input and some readers of that."""
        editor, source, result = self.editors[readers[0]], ops[0].operands[0], ops[-1].outputs[0]
        editor.insert_before(min(readers, key=editor.graph.operators.index), *ops)
        self.editors |= dict.fromkeys(ops, editor)
        for op in readers:
            while source in op.inputs:
                editor.set_input(op, op.inputs.index(source), result)

    def insert_after(self, writer: Operator, op: Operator) -> None:
        """The new operator gives the writer's output, and the writer gives its input."""
        self.editors[op] = editor = self.editors[writer]
        editor.set_output(writer, 0, op.operands[0])
        editor.insert_after(writer, op)
