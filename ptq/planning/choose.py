"""Gives each operator what its rule asks, or else the nearest thing that runs, with the reason."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import cast

from ptq.analysis import masks
from ptq.analysis.folding import (
    has_half_constants,
    is_folded,
    maker_of,
    sparse_source,
    stored_bytes,
)
from ptq.calibration import Measurements, Range, Request
from ptq.calibration.calibrator import Kind
from ptq.graph import DType, Model, Operator
from ptq.graph.calls import traceable
from ptq.ops import FLOAT_PRECISION, Precision, Weights, data_inputs, data_outputs, precision_of
from ptq.planning.job import asked_of, candidates, float_weights, unquantizable
from ptq.planning.ranges import Constants
from ptq.recipe.matching import Settings
from ptq.recipe.schema import ActivationSettings, WeightSettings
from ptq.targets import Target

_FLOAT16_MAX = 65504.0
_FLOAT16_MIN = 2.0**-14
"""Below this, float16 loses digits."""
_SCALE_BYTES = 4


@dataclass(eq=False, slots=True)
class Choice:
    """The precision that the rules ask for an operator, and the one that it gets."""

    op: Operator
    settings: Settings
    weights: list[Weights]
    asked: Precision
    got: Precision = FLOAT_PRECISION
    reasons: list[str] = field(default_factory=list)
    """Why it does not get what was asked."""
    is_for_speed: bool = False
    """What was asked would run, but slowly."""
    is_widened: bool = False
    """It has int8 weights because narrower ones are slow."""
    is_prequantized: bool = False
    """It already has its precision in the given file, and stays as it is."""
    stays_sparse: bool = False
    runs: bool = True
    """False if the target has no way at all to run it."""

    @property
    def is_static(self) -> bool:
        return self.got.mode == "static"

    @property
    def is_layer(self) -> bool:
        """Whether it multiplies by constant weights."""
        return any(weights.input is not None for weights in self.weights)

    @property
    def is_lookup(self) -> bool:
        return any(weights.is_lookup for weights in self.weights)


class Chooser:
    """Finds the precisions that both ptq and the target can give to operators."""

    def __init__(self, model: Model, target: Target, constants: Constants) -> None:
        self.target, self._constants = target, constants
        seen = {entry.subgraph for entry in model.entries} | traceable(model)
        self._hidden = {op for g in model.subgraphs if g not in seen for op in g.operators}
        exposed = (t for graph in model.subgraphs for t in graph.inputs + graph.outputs)
        self._exposed_states = {tensor for tensor in exposed if tensor.is_variable}
        self._has_sparse_weights = any(op.kind == "DENSIFY" for op in model.operators)

    def choose(self, settings: dict[Operator, Settings]) -> dict[Operator, Choice]:
        """A choice for each operator that has to do with floats."""
        choices = {}
        for op, rule in settings.items():
            if is_folded(op):
                continue
            if op.has_floats:
                weights = float_weights(op)
                choices[op] = Choice(op, rule, weights, asked_of(op, rule, weights))
                self.settle(choices[op])
            elif why := self.target.check(op).refusal:
                choices[op] = Choice(op, rule, [], FLOAT_PRECISION, reasons=[why], runs=False)
        return choices

    def settle(self, choice: Choice, not_static_because: str | None = None) -> None:
        """Gives the choice the nearest possible precision, and the reasons for a fallback."""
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
        if self._has_sparse_weights and _mixes_float_types(op, precision):
            return "beside sparse weights, many runtimes misread float16 ones with a float32 bias"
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

    def first_possible(self, choice: Choice, precisions: Iterable[Precision]) -> Precision | None:
        return next((each for each in precisions if self.against(choice, each) is None), None)

    def keep_if_smaller(self, choice: Choice) -> None:
        """Leaves the operator as it is, if the file stores its weights in no more room."""
        narrow, tensors = choice.got.weights, [weights.tensor for weights in choice.weights]
        is_smaller = narrow and all(
            maker_of(tensor) and stored_bytes(tensor) <= narrow.nbytes(tensor.size)
            for tensor in tensors
        )
        if is_smaller and self.target.check(choice.op).runs:
            choice.got, choice.is_prequantized = precision_of(choice.op), True
            if choice.got != choice.asked:
                choice.reasons = ["its weights already take less room as they are"]


def _has_activations(op: Operator) -> bool:
    return bool(data_outputs(op)) or any(not t.is_constant for t in data_inputs(op).values())


def _mixes_float_types(op: Operator, precision: Precision) -> bool:
    is_half = precision.weights is DType.FLOAT16 and op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D")
    return is_half and not has_half_constants(op)


def _out_of_range(weights: Weights, precision: Precision, peak: float) -> str | None:
    if precision.weights is DType.FLOAT16:
        if not (peak == 0 or _FLOAT16_MIN <= peak <= _FLOAT16_MAX):
            return f"its weights {weights.tensor} reach {peak:.3g}, outside the range of float16"
    elif weights.input is None and peak >= masks.HUGE:
        return f"{weights.tensor} holds a mask of size {peak:.3g}"
    elif isinstance(precision.granularity, int) and not 32 * _FLOAT16_MIN <= peak <= _FLOAT16_MAX:
        return f"its weights reach {peak:.3g}, which the float16 scales of blocks cannot follow"
    return None


def store_tables_once(choices: Collection[Choice], chooser: Chooser) -> None:
    """Gives a lookup the form of a layer with the same weights, so that they are stored once."""
    layers = {w.tensor.buffer: c for c in choices if c.is_layer for w in c.weights}
    for choice in choices:
        if not (choice.got.weights and choice.weights[0].is_lookup):
            continue
        layer = layers.get(choice.weights[0].tensor.buffer)
        if layer is None or layer.got.granularity is None or _stored(layer) == _stored(choice):
            continue
        if not choice.is_static and choice.settings.weights != layer.settings.weights:
            continue  # The rules ask for two forms.
        ways = (layer.got._replace(mode=m, activations=None) for m in ("dynamic", "weight_only"))
        if shared := chooser.first_possible(choice, ways):
            choice.got = shared
            choice.settings = replace(choice.settings, weights=layer.settings.weights)
            choice.reasons = [f"it shares its table with operator #{layer.op.number}"]
        else:
            why = f"it cannot read the form of operator #{layer.op.number}, so it has a second copy"
            choice.reasons.append(why)


def keep_sparse(choices: Collection[Choice], chooser: Chooser) -> None:
    """Keeps weights sparse where dense integers would take more room than the sparse floats.

    Only static int8 convolutions read sparse integers rightly, so other layers stay as they are.
    """
    sparse = [c for c in choices if any(sparse_source(w.tensor) for w in c.weights)]
    if not sparse or sum(map(_growth, choices)) <= 0:
        return
    if chooser.target.missing_kernel("DENSIFY", Precision("static", activations=DType.INT8)):
        return
    for choice in sparse:
        asked = choice.settings.weights
        keeps_zeros = asked.rounding == "nearest" and not asked.sequential
        is_plain = choice.got.weights is DType.INT8 and keeps_zeros
        if choice.is_static and is_plain and choice.op.kind == "CONV_2D":
            choice.stays_sparse = True
        else:
            chooser.keep_if_smaller(choice)


def _stored(choice: Choice) -> tuple[object, ...]:
    return choice.got.weights, choice.got.granularity


def _growth(choice: Choice) -> int:
    """About how many bytes its weights, scales and bias gain."""
    if (dtype := choice.got.weights) is None or choice.is_prequantized:
        return 0
    per_channel = _SCALE_BYTES * (choice.got.granularity == "channel")
    if choice.got.activations:
        per_channel = 2 * per_channel + choice.got.activations.bits // 2
    return sum(
        dtype.nbytes(each.tensor.size) + per_channel * each.channels - stored_bytes(each.tensor)
        for each in choice.weights
    )


class AssumedMeasurements(Measurements):
    """For a dry run: every activation runs from -1 to 1."""

    def get(self, request: Request[Kind]) -> Kind | None:
        return cast(Kind, Range(-1, 1)) if request.kind is Range else None


def with_plain_methods(choice: Choice) -> Choice:
    """The choice with the default algorithm and methods, which need no data."""
    weights = WeightSettings(dtype=choice.settings.weights.dtype)
    plain = replace(
        choice.settings, weights=weights, activations=ActivationSettings(), algorithm=None
    )
    return replace(choice, settings=plain)
