"""Watches the cell state of an LSTM at every step, of which a runtime shows only the last."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ptq.graph import Array, Model, Tensor
from ptq.ops.folding import fold_constants
from ptq.ops.recurrent import CELL, SEQUENCE_LSTM


def sequence_of(tensor: Tensor) -> Tensor | None:
    """For the cell state of an LSTM, the input that has to be watched along with it."""
    ops = tensor.readers if tensor.is_variable else ()
    found = (op for op in ops if op.kind == SEQUENCE_LSTM and op.input(CELL) is tensor)
    return next((op.input(0) for op in found), None)


class Cells:
    """Runs the LSTM again, one step at a time, and carries its state from call to call."""

    def __init__(self, model: Model, cell: Tensor) -> None:
        from ptq.reference.evaluator import Evaluator

        fold_constants(copy := model.copy())
        self._sequence = sequence_of(cell)
        self._op = copy.operators[model.operators.index(cell.readers[0])]
        self._evaluator = Evaluator(copy)

    def reset(self) -> None:
        self._evaluator.reset()

    def of(self, values: Mapping[Tensor, Array]) -> Array:
        """From the values of one call, the states that it passes through."""
        assert self._sequence is not None
        op, x, found = self._op, values[self._sequence], []
        time = 0 if op.option("time_major") else 1
        for step in range(x.shape[time]):
            self._evaluator.apply(op, {op.operands[0]: x.take([step], time)})
            found.append(self._evaluator.memory[op.inputs[CELL]])
        return np.array(found, np.float32)
