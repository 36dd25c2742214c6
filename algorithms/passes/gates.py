"""Rewrites a gate, so that a factor for each channel can pass through it.

A gate does not commute with a factor s. But x gate(x) = s u gate(s u) for u = x / s. The layer
before writes u, the layers after take the outer s, and only the gate's own input needs a MUL.
"""

from __future__ import annotations

from collections.abc import Callable
from math import pi, sqrt
from typing import NamedTuple

import numpy as np

from ptq.plugin import Array, GatedActivation, ModelEditor, OpBuilder, Tensor

from .channels import ChannelGroup, layer_weights

_X = np.concatenate([[-100, -20], np.linspace(-8, 8, 81), [20, 100]])
_TOLERANCE = 1e-3
"""Above the difference between GELU and its approximation with tanh."""
QUICK_GELU_SLOPE = 1.702
GELU_LINEAR, GELU_CUBIC = 2 * sqrt(2 / pi), 0.044715
_REACH = 4
"""Beyond this |x|, GELU's gate is 0 or 1."""


def _hard_sigmoid(new: OpBuilder, u: Tensor, factors: Array) -> Tensor:
    ramp = new.binary("MUL", u, new.constant(factors / 3), fused="RELU_N1_TO_1")
    return new.binary("ADD", ramp, 1)


def _sigmoid(new: OpBuilder, u: Tensor, factors: Array) -> Tensor:
    return new.add("LOGISTIC", new.binary("MUL", u, new.constant(factors)))


def _steep_sigmoid(new: OpBuilder, u: Tensor, factors: Array) -> Tensor:
    return _sigmoid(new, u, QUICK_GELU_SLOPE * factors)


def _gaussian(new: OpBuilder, u: Tensor, factors: Array) -> Tensor:
    cut = new.binary("MUL", u, new.constant(factors / _REACH), fused="RELU_N1_TO_1")
    return new.add("LOGISTIC", gelu_logit(new, cut, _REACH))


def gelu_logit(new: OpBuilder, cut: Tensor, reach: float) -> Tensor:
    """Appends the logit of GELU by the tanh formula. `cut` is x / reach, within -1 and 1."""
    cubic = new.binary("MUL", new.binary("MUL", cut, cut), GELU_LINEAR * GELU_CUBIC * reach**3)
    return new.binary("MUL", cut, new.binary("ADD", cubic, GELU_LINEAR * reach))


class Formula(NamedTuple):
    """One kind of gate, without its product with x."""

    of: Callable[[Array], Array]
    build: Callable[[OpBuilder, Tensor, Array], Tensor]
    """Appends the operators that compute it for u times the factors."""
    added_width: float
    """Those operators add as much noise as rounding the output would in a range this wide."""


_FORMULAS = (
    Formula(lambda x: np.clip(x / 3, -1, 1) + 1, _hard_sigmoid, 2),
    Formula(lambda x: 1 / (1 + np.exp(-x)), _sigmoid, 2),
    Formula(lambda x: 1 / (1 + np.exp(-QUICK_GELU_SLOPE * x)), _steep_sigmoid, 2),
    Formula(lambda x: 1 / (1 + np.exp(-GELU_LINEAR * (x + GELU_CUBIC * x**3))), _gaussian, 4),
)
"""Hard-swish, swish, quick GELU and GELU."""


class KnownGate(NamedTuple):
    """A gate whose output is gain * x * formula(x)."""

    gate: GatedActivation
    formula: Formula
    gain: float

    @classmethod
    def of(cls, gate: GatedActivation) -> KnownGate | None:
        found = gate.outputs_for(_X)
        if found is None or found.shape[1] > 1:
            return None
        for formula in _FORMULAS:
            with np.errstate(over="ignore"):
                expected = _X * formula.of(_X)
            gain = float(found[-1, 0] / expected[-1])
            if gain > 0 and np.abs(found[:, 0] / gain - expected).max() < _TOLERANCE:
                return cls(gate, formula, gain if abs(gain - 1) > 1e-6 else 1)
        return None

    def rewrite(self, factors: Array, editor: ModelEditor) -> None:
        """Replaces the gate by one whose input and output are divided by the factors."""
        x, (*first, last) = self.gate.input, self.gate.ops
        new, gain = OpBuilder(last), self.gain
        if gain != 1 and x.producer and layer_weights(x.producer):
            ChannelGroup(editor, [x], [x.producer]).divide(np.full(len(factors), 1 / gain))
            factors, gain = factors / gain, 1
        product = new.binary("MUL", x, self.formula.build(new, x, factors))
        if gain != 1:
            new.binary("MUL", product, gain)
        for op in first:
            editor.editors[op].erase(op)
        new.apply(editor.editors[last])
        numbers = {op.kind: op.number for op in self.gate.ops}
        for op in new.ops:  # A rule for the old LOGISTIC holds for the new one.
            op.number = numbers.get(op.kind, op.number)
