"""Gives each operator what its rule asks, or else the nearest thing that runs, with the reason."""

from __future__ import annotations

from dataclasses import dataclass, field

from ptq.graph import DType, Model, Operator
from ptq.graph.calls import traceable
from ptq.ops import (
    FLOAT_PRECISION,
    Precision,
    Weights,
    data_inputs,
    data_outputs,
    masks,
    precision_of,
)
from ptq.ops.folding import is_folded, stored_bytes
from ptq.planning.constants import Constants
from ptq.planning.precisions import asked_of, candidates, float_weights, unquantizable
from ptq.recipe import Settings
from ptq.targets import Target

_FLOAT16_MAX = 65504.0
_FLOAT16_MIN = 2.0**-14
"""Below this, float16 loses digits."""


@dataclass(eq=False, slots=True)
class Choice:
    op: Operator
    settings: Settings
    weights: list[Weights]
    asked: Precision
    got: Precision = FLOAT_PRECISION
    reasons: list[str] = field(default_factory=list)
    """Why it does not get what was asked."""
    is_for_speed: bool = False
    """What was asked would run, but slowly."""
    is_kept: bool = False
    """It already has its precision in the given file, and stays as it is."""
    stays_sparse: bool = False
    runs: bool = True
    """False if the target has no way at all to run it."""

    @property
    def is_static(self) -> bool:
        return self.got.mode == "static"

    @property
    def is_layer(self) -> bool:
        """It multiplies by constant weights."""
        return any(weights.input is not None for weights in self.weights)


class Chooser:
    def __init__(self, model: Model, target: Target, constants: Constants) -> None:
        self.target, self._constants = target, constants
        seen = {entry.subgraph for entry in model.entries} | traceable(model)
        self._hidden = {op for g in model.subgraphs if g not in seen for op in g.operators}
        ends = (t for graph in model.subgraphs for t in graph.inputs + graph.outputs)
        self._exposed_states = {tensor for tensor in ends if tensor.is_variable}

    def choose(self, settings: dict[Operator, Settings]) -> dict[Operator, Choice]:
        """A choice for each operator that has to do with floats."""
        choices = {}
        for op, rule in settings.items():
            if is_folded(op):
                continue
            if any(tensor.is_float for tensor in op.operands + op.outputs):
                weights = float_weights(op)
                choices[op] = Choice(op, rule, weights, asked_of(op, rule, weights))
                self.settle(choices[op])
            elif why := self.target.check(op).refusal:
                choices[op] = Choice(op, rule, [], FLOAT_PRECISION, reasons=[why], runs=False)
        return choices

    def settle(self, choice: Choice, not_static_because: str | None = None) -> None:
        """Takes the first candidate that nothing stands against."""
        choice.reasons, choice.runs = [], True
        last_mode = None
        for candidate in self.target.with_stand_ins(candidates(choice.asked, choice.weights)):
            if not_static_because and candidate.mode == "static":
                why: str | None = not_static_because
            else:
                why = self.against(choice, candidate)
            if why is None:
                choice.got = candidate
                break
            # One reason for each mode that is given up says enough.
            if candidate.mode != last_mode and why not in choice.reasons:
                choice.reasons.append(why)
            last_mode = candidate.mode
        else:
            choice.got, choice.runs = FLOAT_PRECISION, False
        if choice.got != choice.asked and not choice.reasons:
            choice.reasons.append("it copies rows of 8 bits, which its readers widen")
        if choice.got.mode == "weight_only":
            self.keep_if_smaller(choice)

    def against(self, choice: Choice, precision: Precision) -> str | None:
        """Why ptq cannot give an operator a precision, or the target would not run it."""
        op = choice.op
        if precision.mode != "float":
            if precision.mode == "static" and op in self._hidden and _has_activations(op):
                return "the values inside its subgraph cannot be watched, and so not calibrated"
            if precision.mode == "static" and not self._exposed_states.isdisjoint(op.operands):
                return "its state is also an input or output of the model"
            if why := unquantizable(op, choice.weights, precision):
                return why
        if why := self.target.check(op, precision).refusal:
            return why
        can_avoid = precision.mode != "float" and not choice.settings.is_pinned
        if can_avoid and (why := self.target.caveat(op, precision)):
            return f"{why}; to insist, select it in a rule with `mode: {precision.mode}`"
        for weights in choice.weights if precision.weights else ():
            peak = self._constants.peak(weights.tensor, weights.axis)
            if why := _out_of_range(weights, precision, peak):
                return why
        if choice.asked.mode == "static" and precision.mode != "static":
            return self.target.cannot_dequantize(choice.asked.activations)
        return None

    def keep_if_smaller(self, choice: Choice) -> None:
        narrow, tensors = choice.got.weights, [weights.tensor for weights in choice.weights]
        is_smaller = narrow and all(
            tensor.producer and stored_bytes(tensor) <= narrow.nbytes(tensor.size)
            for tensor in tensors
        )
        if is_smaller and self.target.check(choice.op).runs:
            choice.got, choice.is_kept = precision_of(choice.op), True
            if choice.got != choice.asked:
                choice.reasons = ["its weights already take less room as they are"]


def _has_activations(op: Operator) -> bool:
    return bool(data_outputs(op)) or any(not t.is_constant for t in data_inputs(op).values())


def _out_of_range(weights: Weights, precision: Precision, peak: float) -> str | None:
    if precision.weights is DType.FLOAT16:
        if not (peak == 0 or _FLOAT16_MIN <= peak <= _FLOAT16_MAX):
            return f"its weights {weights.tensor} reach {peak:.3g}, outside the range of float16"
    elif weights.input is None and peak >= masks.HUGE:
        return f"{weights.tensor} holds a mask of size {peak:.3g}"
    elif isinstance(precision.granularity, int) and not 32 * _FLOAT16_MIN <= peak <= _FLOAT16_MAX:
        return f"its weights reach {peak:.3g}, which the float16 scales of blocks cannot follow"
    return None
