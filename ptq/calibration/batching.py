"""Rewrites operators so that one run does the work of many calls, as JAX's `vmap` does.

The calls lie along a new first axis. An operator without a rule is repeated for each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ptq.graph import Model, Operator, Options, Tensor
from ptq.graph.calls import body_of, called_by
from ptq.ops.geometry import integers, reduced_axes

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "REDUCE_ANY")
ELEMENTWISE = (
    *("ADD", "SUB", "MUL", "DIV", "POW", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "SELECT_V2"),
    *("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    *("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "CAST", "QUANTIZE", "DEQUANTIZE"),
    *("ABS", "NEG", "SQUARE", "SQRT", "RSQRT", "EXP", "LOG", "SIN", "COS"),
    *("LOGISTIC", "TANH", "GELU", "RELU", "RELU6", "RELU_0_TO_1", "HARD_SWISH"),
)
_BROADCASTING = (*ELEMENTWISE, "SOFTMAX", "BATCH_MATMUL")
_MOST_AXES = 5
"""What these kernels take."""

_Operands = Sequence[Tensor | None]


class Batch:
    """New operators that do, for `count` calls, what some operators of `model` do for one."""

    def __init__(self, model: Model, count: int) -> None:
        self._model, self._count = model, count
        self.operators: list[Operator] = []
        self.stacked: dict[Tensor, Tensor] = {}
        """For an old tensor, a new one with its values in each call in turn, in any shape."""
        self.common: dict[Tensor, Tensor] = {}
        """For an old tensor, a new one with the value that it has in all calls."""
        self.copies: dict[Operator, list[Operator]] = {}
        """The new operators that read the constants of an old one, at the same positions."""

    def add(self, op: Operator) -> None:
        """Appends an operator's work. If it lacks an operand, its outputs will be lacking too."""
        if op.kind == "STABLEHLO_COMPOSITE":
            for inner in body_of(op, *called_by(op, self._model)):
                self.add(inner)
        elif not all(map(self.has, op.operands)) or op.callees:
            return
        elif not any(tensor in self.stacked for tensor in op.operands):
            outputs = self._copy(op, [t and self._common(t) for t in op.inputs])
            self.common |= zip(op.outputs, outputs, strict=True)
        elif op.kind in RESHAPES:
            self.stacked[op.outputs[0]] = self.stacked[op.operands[0]]
        elif result := self._by_rule(op):
            self.stacked[op.outputs[0]] = result
        else:
            self._pack(op.outputs, [self._run([op], call, {}) for call in range(self._count)])

    def carry(self, state: Tensor, first: Tensor, ops: Sequence[Operator], new: Tensor) -> None:
        """Stacks a state that starts as `first`. In each call, `ops` compute its `new` value."""
        read = {t for op in ops for t in op.operands} - {t for op in ops for t in op.outputs}
        if all(map(self.has, read - {state})) and not any(op.callees for op in ops):
            calls = [{state: first}]
            for call in range(self._count - 1):
                calls.append({state: self._run(ops, call, calls[-1])[new]})
            self._pack([state], calls)

    def has(self, tensor: Tensor) -> bool:
        return tensor in self.stacked or tensor in self.common or tensor.is_constant

    def _by_rule(self, op: Operator) -> Tensor | None:
        """The stacked output, or None if no rule fits."""
        first, *others = op.operands
        if len(op.outputs) != 1 or max(len(t.shape) for t in (first, *op.outputs)) >= _MOST_AXES:
            return None
        shape, options = op.outputs[0].shape, op.options
        only_first = not any(tensor in self.stacked for tensor in others)
        is_static = all(tensor.is_constant for tensor in others)
        inputs: list[Tensor | None]
        if op.kind in _BROADCASTING:
            inputs = [self._aligned(tensor, len(shape)) for tensor in op.operands]
        elif op.kind == "FULLY_CONNECTED" and only_first:
            rows = self._view(self.stacked[first], (self._count, *shape[:-1], others[0].shape[-1]))
            inputs = [rows, *(t and self._common(t) for t in op.inputs[1:])]
            options = (options or Options("FullyConnectedOptions")).replace(keep_num_dims=True)
        elif op.kind == "CONCATENATION" and options and all(t in self.stacked for t in op.operands):
            inputs = [self._aligned(tensor, len(shape)) for tensor in op.operands]
            options = options.replace(axis=1 + op.option("axis") % len(shape))
        elif op.kind in (*REDUCTIONS, "TRANSPOSE", "SLICE") and is_static:
            inputs = [self._aligned(first, len(first.shape)), *map(_ints, self._arguments(op))]
        else:
            return None
        [result] = self._copy(op, inputs, (self._count,))
        self.operators[-1].options = options
        return result

    def _arguments(self, op: Operator) -> list[list[int]]:
        """The axes or bounds that an operator takes, with one more axis in front."""
        if op.kind == "SLICE":
            return [[0, *integers(op, 1)], [self._count, *op.outputs[0].shape]]
        if op.kind == "TRANSPOSE":
            return [[0, *(1 + axis % len(op.outputs[0].shape) for axis in integers(op, 1))]]
        return [[1 + axis for axis in reduced_axes(op)]]

    def _run(
        self, ops: Sequence[Operator], call: int, given: dict[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        """Appends the operators for one call. Returns the new tensor for each old one."""
        known = dict(given)
        for op in ops:
            known |= {t: self._of_call(t, call) for t in op.operands if t not in known}
            outputs = self._copy(op, [t and known[t] for t in op.inputs])
            known |= zip(op.outputs, outputs, strict=True)
        return known

    def _of_call(self, tensor: Tensor, call: int) -> Tensor:
        if tensor not in self.stacked:
            return self._common(tensor)
        rows = self._view(self.stacked[tensor], (self._count, tensor.size))
        bounds = _ints([call, 0]), _ints([1, tensor.size])
        return self._view(self._new("SLICE", [rows, *bounds], (1, tensor.size)), tensor.shape)

    def _pack(self, tensors: Sequence[Tensor], calls: Sequence[dict[Tensor, Tensor]]) -> None:
        options = Options("PackOptions", values_count=self._count)
        for tensor in tensors:
            values, shape = [call[tensor] for call in calls], (self._count, *tensor.shape)
            self.stacked[tensor] = self._new("PACK", values, shape, options)

    def _common(self, tensor: Tensor) -> Tensor:
        if tensor not in self.common:
            self.common[tensor] = tensor.like(tensor.name, tensor.form, tensor.buffer)
        return self.common[tensor]

    def _aligned(self, tensor: Tensor, rank: int) -> Tensor:
        """An operand that broadcasts to the calls, followed by `rank` axes."""
        if tensor not in self.stacked:
            return self._common(tensor)
        ones = (1,) * (rank - len(tensor.shape))
        return self._view(self.stacked[tensor], (self._count, *ones, *tensor.shape))

    def _view(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return self._new("RESHAPE", [tensor, _ints(shape)], shape)

    def _new(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        shape: tuple[int, ...],
        options: Options | None = None,
    ) -> Tensor:
        result = Tensor(inputs[0].name, shape, inputs[0].form)
        self.operators.append(Operator(kind, list(inputs), [result], options))
        return result

    def _copy(self, op: Operator, inputs: _Operands, calls: tuple[int, ...] = ()) -> list[Tensor]:
        outputs = [Tensor(t.name, (*calls, *t.shape), t.form) for t in op.outputs]
        self.operators.append(replace(op, inputs=list(inputs), outputs=outputs))
        self.copies.setdefault(op, []).append(self.operators[-1])
        return outputs


def _ints(values: Sequence[int]) -> Tensor:
    return Tensor.constant("", np.array(values, np.int32))
