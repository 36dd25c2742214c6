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
    """Runs the LSTM again, step by step: as a stream, and with the state cleared for each call."""

    def __init__(self, model: Model, outputs: Mapping[str, Tensor], name: str) -> None:
        """`outputs` are those of the signature that gives the cell state under this name."""
        from ptq.reference.evaluator import Evaluator

        fold_constants(model)
        self._cell = outputs[name]
        self._op, sequence = self._cell.readers[0], sequence_of(self._cell)
        self._name = next(key for key, tensor in outputs.items() if tensor is sequence)
        self._stream, self._single = Evaluator(model), Evaluator(model)

    def of(self, values: Mapping[str, Array]) -> Array:
        """From the values of one call, the states that it passes through."""
        op, x, found = self._op, values[self._name], []
        time = 0 if op.option("time_major") else 1
        self._single.reset()
        for evaluator in (self._stream, self._single):
            for step in range(x.shape[time]):
                evaluator.apply(op, {op.operands[0]: x.take([step], time)})
                found.append(evaluator.memory[self._cell])
        return np.array(found, np.float32)
