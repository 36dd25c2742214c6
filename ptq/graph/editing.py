"""Changes a subgraph, and keeps the producers and readers of its tensors right."""

from contextlib import suppress

from ptq.graph.model import Operator, Subgraph, Tensor


class Editor:
    """`graph.tensors` alone lags behind, until the graph's `link` is called."""

    def __init__(self, graph: Subgraph) -> None:
        self.graph, self._cursor = graph, 0

    def insert_before(self, place: Operator, *ops: Operator) -> None:
        """New operators take the `number` of the one that they serve, and so follow its rules."""
        self._insert(self._index(place), place, ops)

    def insert_after(self, place: Operator, *ops: Operator) -> None:
        self._insert(self._index(place) + 1, place, ops)

    def replace(self, old: Operator, *ops: Operator) -> None:
        """The new operators have to write what the old one wrote."""
        self.insert_before(old, *ops)
        self.erase(old)

    def erase(self, op: Operator) -> None:
        del self.graph.operators[self._index(op)]
        for tensor in dict.fromkeys(op.operands):
            tensor.readers.remove(op)
        for tensor in op.outputs:
            if tensor.producer is op:
                tensor.producer = None

    def set_input(self, op: Operator, position: int, tensor: Tensor) -> None:
        old, op.inputs[position] = op.inputs[position], tensor
        if old is not None and old not in op.inputs:
            old.readers.remove(op)
        if op not in tensor.readers:
            tensor.readers.append(op)

    def set_output(self, op: Operator, position: int, tensor: Tensor) -> None:
        op.outputs[position].producer = None
        op.outputs[position], tensor.producer = tensor, op

    def _insert(self, index: int, served: Operator, ops: tuple[Operator, ...]) -> None:
        self.graph.operators[index:index] = ops
        for op in ops:
            op.number = served.number
            for tensor in dict.fromkeys(op.operands):
                tensor.readers.append(op)
            for tensor in op.outputs:
                tensor.producer = op

    def _index(self, op: Operator) -> int:
        """Passes walk forwards, so looking on from the last edit keeps them linear."""
        for start in (self._cursor, 0):
            with suppress(ValueError):
                self._cursor = self.graph.operators.index(op, start)
                return self._cursor
        raise ValueError(f"{op} is not in this subgraph")
