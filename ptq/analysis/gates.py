"""Finds gated activations, such as swish and GELU, however the exporter spelled them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptq.analysis.probing import ELEMENTWISE, probed, scalar
from ptq.graph import Array, Operator, Tensor

_WHOLE_GATES = ("HARD_SWISH", "GELU")
_MOST_OPERATORS = 16
_NEGATIVES = -np.geomspace(1e4, 1e-2, 400)
OPEN = 1e4
"""An input for which any gate is open."""
_SHUT = 0.01
"""A gate is shut where its output stays below this share of its dip."""
_LEAK = 1e-4
"""The share of its input that a shut gate may let through, as one with a clamp inside does."""


@dataclass(frozen=True, eq=False)
class GatedActivation:
    """Elementwise operators that give 0 for inputs far below 0, and follow those far above it."""

    input: Tensor
    ops: list[Operator]
    """All readers of the input are among them, and only the last one's output leaves them."""

    @property
    def output(self) -> Tensor:
        return self.ops[-1].outputs[0]

    def outputs_for(self, values: Array) -> Array | None:
        """Its outputs for these inputs, as [values, channels], or [values, 1] if all are alike."""
        return probed(self.output, self.input, values[:, None], by_channel=True)

    @cached_property
    def shut_below(self) -> Array:
        """For each channel, the input below which the output is as good as 0; or minus infinity."""
        found = self.outputs_for(np.append(_NEGATIVES, OPEN))
        if found is None or not np.isfinite(found).all():
            return np.array([-np.inf])
        when_open = np.abs(found[-1])
        leaks = _LEAK * when_open / OPEN * -_NEGATIVES[:, None]
        sizes = np.maximum(np.abs(found[:-1]) - leaks, 0)
        dips = sizes.max(0)
        shut = np.logical_and.accumulate(sizes <= _SHUT * dips).sum(0)
        return np.where((shut > 0) & (_SHUT * when_open > dips), _NEGATIVES[shut - 1], -np.inf)


def gate_of(tensor: Tensor, exposed: Collection[Tensor]) -> GatedActivation | None:
    """Returns the gate that reads the tensor. No `exposed` tensor is its input, or inside it."""
    waiting, inside, ops = tensor.readers, [tensor], list[Operator]()
    if len(waiting) < 2 and not any(op.kind in _WHOLE_GATES for op in waiting):
        return None
    while len(ops) < _MOST_OPERATORS and inside[-1] not in exposed:
        ready = (op for op in waiting if all(t.is_constant or t in inside for t in op.operands))
        if (op := next(ready, None)) is None or op.kind not in ELEMENTWISE:
            break
        ops.append(op)
        waiting = [reader for t in inside for reader in t.readers if reader not in ops]
        inside.append(output := op.outputs[0])
        if not waiting and (output in exposed or not is_only_scaled(output)):
            gate = GatedActivation(tensor, ops)
            is_gate = output.shape == tensor.shape and np.isfinite(gate.shut_below).all()
            return gate if is_gate else None
        waiting += output.readers
    return None


def is_only_scaled(tensor: Tensor) -> bool:
    """Whether the tensor's only reader multiplies it by a number."""
    is_scaled = (op.kind == "MUL" and any(map(scalar, op.operands)) for op in tensor.readers)
    return len(tensor.readers) == 1 and all(is_scaled)
