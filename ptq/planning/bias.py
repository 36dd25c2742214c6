"""Takes the mean error of int8 activations out of the bias of the layers that read them.

Rounding is biased where a channel stays near one value, such as the dip of a swish, or below one
step. The error depends on the scales, so it is measured once they are solved: beside the float
model, a copy of the operators between its layers computes on rounded values.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from ptq.analysis.roles import may_hold_tokens
from ptq.calibration import Calibrator, Moments, Request, Stage
from ptq.graph import FLOAT, Array, DType, Form, Model, Operator, Options, Tensor
from ptq.ops import Role, Weights, spec_of
from ptq.ops.versions import select_kernel
from ptq.ops.weights import Patches
from ptq.planning.algorithm import Plan
from ptq.planning.choose import Choice

_MOST_STEPS = 4
"""A greater mean error is no matter of rounding, and might not fit the accumulator."""
_STATEFUL = ("READ_VARIABLE", "ASSIGN_VARIABLE")


def corrected_layers(choices: Iterable[Choice]) -> list[Weights]:
    """The weights of the static int8 layers that get bias correction.

    Not those that read tokens: their mean is mostly that of the padding, or of the least important.
    """
    wanted = (c for c in choices if c.settings.weights.bias_correction and not c.is_prequantized)
    return [
        weights
        for choice in wanted
        if choice.got.activations is DType.INT8 and spec_of(choice.op).bias is not None
        for weights in choice.weights
        if weights.input and not weights.input.is_constant
        if weights.patches and not weights.patches.upsamples and not may_hold_tokens(weights.input)
    ]


def correct_biases(plan: Plan, errors: dict[Weights, Array]) -> None:
    """Changes the plan's biases, given the mean errors of the layers' inputs."""
    for weights, error in errors.items():
        params = plan.operators[weights.op]
        step = _form_of(plan, weights.op, spec_of(weights.op).linear_input or 0).step
        error = np.clip(np.nan_to_num(error), -_MOST_STEPS * step, _MOST_STEPS * step)
        matrix = weights.matrix(weights.tensor.stored())
        taps = matrix.reshape(*matrix.shape[:2], -1, error.shape[-1]).sum(2)
        shift = taps @ error.astype(np.float32)[:, :, None]
        for at, each in enumerate(params):
            if each.operand.role is Role.BIAS and (bias := each.operand.tensor) and not each.stored:
                corrected = Tensor.constant(bias.name, bias.stored() - shift.reshape(bias.shape))
                params[at] = each._replace(operand=each.operand._replace(tensor=corrected))


def input_errors(
    layers: Collection[Weights], plan: Plan, model: Model, stage: Stage, calibrator: Calibrator
) -> dict[Weights, Array]:
    """The mean error of each layer's input, as [groups, inputs], where it could be measured."""
    copy = model.copy()
    twins = dict(zip(model.tensors, copy.tensors, strict=True))
    called, requests, forms = {entry.subgraph for entry in model.entries}, {}, []
    for graph, extended in zip(model.subgraphs, copy.subgraphs, strict=True):
        own = {weights.op: weights for weights in layers} if graph in called else {}
        rounded = _RoundedCopy(plan, twins, _sources(own.values()))
        operators = []
        for op, twin in zip(graph.operators, extended.operators, strict=True):
            if (weights := own.get(op)) and weights.patches:
                error = rounded.error_of(weights)
                channels = Patches(weights.patches.depth, weights.patches.groups)
                requests[weights] = Request(Moments, error, channels, is_optional=True)
            operators += [*rounded.take(), twin]
            rounded.follow(op)
        extended.operators = operators + rounded.take()
        extended.link()
        forms += rounded.forms
    digest = hashlib.sha256(repr(forms).encode()).hexdigest()[:16]
    name = f"{stage.name}/rounded:{digest}+{len(copy.tensors) - len(twins)}/"
    measured = calibrator.measure(copy, Stage(name), requests.values())
    found = {weights: measured.get(request) for weights, request in requests.items()}
    return {weights: each.mean for weights, each in found.items() if each and each.count}


def _sources(layers: Iterable[Weights]) -> set[Tensor]:
    """The activations that reach the layers with no other layer in between."""
    found, waiting = set[Tensor](), [weights.input for weights in layers]
    while waiting:
        if (tensor := waiting.pop()) and tensor.is_float and tensor not in found:
            found.add(tensor)
            if tensor.producer and _is_copied(tensor.producer):
                waiting += tensor.producer.operands
    return found


def _is_copied(op: Operator) -> bool:
    if op.kind in _STATEFUL or any(tensor.is_variable for tensor in op.operands):
        return False
    is_computed = not any(tensor.is_constant for tensor in op.outputs)
    return is_computed and spec_of(op).is_static and not spec_of(op).takes_weights


def _form_of(plan: Plan, op: Operator, position: int, *, is_output: bool = False) -> Form:
    operands = (each.operand for each in plan.operators.get(op, ()))
    found = (o.form for o in operands if (o.position, o.is_output) == (position, is_output))
    return next(found, FLOAT)


@dataclass
class _RoundedCopy:
    """Builds the operators that compute the `wanted` tensors from the rounded outputs of layers."""

    plan: Plan
    twins: dict[Tensor, Tensor]
    """The tensors of the extended model, by those of the planned one."""
    wanted: Collection[Tensor]
    forms: list[tuple[float, int]] = field(default_factory=list)
    """The step and the zero point of each rounding so far."""
    _values: dict[Tensor, Tensor] = field(default_factory=dict)
    _last_forms: dict[Tensor, Form] = field(default_factory=dict)
    _ops: list[Operator] = field(default_factory=list)

    def follow(self, op: Operator) -> None:
        """Makes the rounded values of an operator's outputs."""
        if not any(tensor in self.wanted for tensor in op.outputs):
            return
        outputs = [self.twins[tensor] for tensor in op.outputs]
        if _is_copied(op):
            inputs = [tensor and self._read(op, at) for at, tensor in enumerate(op.inputs)]
            outputs = [tensor.like(f"{tensor.name}_copy", tensor.form) for tensor in outputs]
            self._ops.append(op.rewired(inputs, outputs))
        for at, (tensor, value) in enumerate(zip(op.outputs, outputs, strict=True)):
            if tensor in self.wanted:
                form = _form_of(self.plan, op, at, is_output=True)
                self._values[tensor] = self._rounded(value, form)

    def error_of(self, weights: Weights) -> Tensor:
        assert weights.input
        exact, op = self.twins[weights.input], weights.op
        rounded = self._read(op, op.inputs.index(weights.input))
        return self._add("SUB", [rounded, exact], FLOAT, Options("SubOptions"))

    def take(self) -> list[Operator]:
        """The operators that were made since the last call."""
        ops, self._ops = self._ops, []
        return ops

    def _read(self, op: Operator, position: int) -> Tensor:
        tensor = op.inputs[position]
        assert tensor is not None
        value = self._values.get(tensor) or self.twins[tensor]
        return self._rounded(value, _form_of(self.plan, op, position))

    def _rounded(self, value: Tensor, form: Form) -> Tensor:
        if form.dtype is not DType.INT8 or self._last_forms.get(value) == form:
            return value
        self.forms.append((form.step, form.zero))
        if value.is_constant:
            return Tensor.constant(value.name, form.decode(form.encode(value.stored())))
        result = self._add("DEQUANTIZE", [self._add("QUANTIZE", [value], form)], FLOAT)
        self._last_forms[result] = form
        return result

    def _add(
        self, kind: str, inputs: list[Tensor], form: Form, options: Options | None = None
    ) -> Tensor:
        result = inputs[0].like(f"{inputs[0].name}_{kind.lower()}", form)
        select_kernel(op := Operator(kind, [*inputs], [result], options))
        self._ops.append(op)
        return result
