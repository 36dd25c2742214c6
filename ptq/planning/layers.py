"""Completes a static layer for its algorithm: the data, the bias, and the cell of an LSTM or SVDF.

An int16 tensor inside such an operator takes the scale that holds the worst case of its int8
inputs. That is still finer than their own rounding, needs no statistics, and never saturates.
Only the cell of an LSTM has no such bound, unless `cell_clip` gives one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf, sqrt, tanh

import numpy as np

from ptq.analysis.bounds import cut, fused_bounds
from ptq.calibration import Range, Request
from ptq.errors import RecipeError
from ptq.graph import Array, DType, Form, Operator, Tensor
from ptq.ops import Role, Weights, recurrent, spec_of
from ptq.ops.precision import ACCUMULATOR_LIMITS, LEAST_MULTIPLIER
from ptq.ops.recurrent import CELL_POWERS, GATE_STEP, GATES, NORMALIZED_STEP, PROJECTION, LstmGate
from ptq.planning.algorithm import (
    Context,
    Layer,
    Operand,
    TensorTransformationParams,
    Transformation,
)
from ptq.planning.ranges import form_for

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32

_TIGHT_CLIP = 16
"""Up to here `cell_clip` sets the cell's scale, which then holds for a stream of any length."""
_CELL_HEADROOM = 4
"""Streams in use are longer than the samples, and 14 bits are plenty."""


def completed(
    layer: Layer, given: Iterable[TensorTransformationParams]
) -> list[TensorTransformationParams]:
    """What the algorithm has `given`, with the data and the bias that it left out."""
    if layer.precision.mode != "static":
        return list(given)
    found = {(each.operand.is_output, each.operand.position): each for each in given}
    for operand in layer.operands:
        if operand.form.is_quantized:
            params = TensorTransformationParams(operand, Transformation.QUANTIZE, operand.form)
            found.setdefault((operand.is_output, operand.position), params)
    bias, matrix = layer.operand(Role.BIAS), layer.operand(Role.WEIGHTS)
    weights = matrix and found.get((False, matrix.position))
    if bias and matrix and matrix.weights and weights and weights.form.is_quantized:
        own = found.get((False, bias.position))
        if own is None or own.transformation is Transformation.NO_QUANTIZE:
            if weights.stored is None:
                weights = weights._replace(form=with_room(weights.form, layer, matrix.weights))
            found[False, matrix.position] = weights
            operand = own.operand if own else bias
            found[False, bias.position] = _quantized(operand, layer, matrix.weights, weights.form)
    return list(found.values())


def with_room(form: Form, layer: Layer, weights: Weights) -> Form:
    """The weights' form, with scales raised where bias and sums would not fit the accumulator."""
    if spec_of(layer.op).recurrent:
        return form  # Its room is made when the layer is completed.
    data, output = _form_of(layer), _form_of(layer, is_output=True)
    limit = ACCUMULATOR_LIMITS[layer.bias_type]
    input_span = 255 if data.dtype is DType.INT8 else 32768
    terms = weights.patches.width if weights.patches else max(weights.tensor.shape[-2:])
    worst_sum = input_span * terms * form.dtype.limits[1]
    load = np.zeros(weights.channels)
    if (bias := layer.operand(Role.BIAS)) and bias.tensor:
        load += np.abs(bias.tensor.stored().ravel()) / data.step
    if worst_sum < limit / 2:
        limit -= worst_sum
    elif weights.patches:
        load += input_span * np.abs(weights.matrix(weights.tensor.stored())).sum(-1).ravel()
    least = np.maximum(load / limit, LEAST_MULTIPLIER * output.step / data.step)
    least = least.max(keepdims=True) if form.axis is None else least
    if (least <= form.scale).all():
        return form
    return replace(form, scale=np.maximum(form.scale, least).astype(np.float32))


def _quantized(
    operand: Operand, layer: Layer, weights: Weights, form: Form
) -> TensorTransformationParams:
    # Convolutions need one, and without one some 16-bit kernels accumulate in 32 bits.
    bias = operand.tensor or Tensor.constant(
        f"{layer.op.name}_bias", np.zeros(weights.channels, np.float32)
    )
    if len(bias.shape) != 1:
        bias = Tensor.constant(bias.name, bias.stored().ravel())
    scale = (_form_of(layer).step * form.scale.astype(np.float64)).astype(np.float32)
    if (np.abs(bias.stored()) > scale * np.float64(layer.bias_type.limits[1])).any():
        raise RecipeError(
            f"the bias of {layer.op} does not fit beside the scales that its algorithm chose; "
            "the plug-in has to pass them through `with_room` before it rounds"
        )
    integers = Form(layer.bias_type, scale, axis=None if form.axis is None else 0)
    return TensorTransformationParams(
        operand._replace(tensor=bias), Transformation.QUANTIZE, integers
    )


def _form_of(layer: Layer, *, is_output: bool = False) -> Form:
    operand = layer.operand(Role.DATA, is_output=is_output)
    assert operand is not None
    return operand.form


def cell_requests(op: Operator) -> Iterator[Request[Range]]:
    cell = op.input(recurrent.CELL)
    if cell and _cell_clip(op) > _TIGHT_CLIP:
        yield Request(Range, cell, is_optional=True)


def _cell_clip(op: Operator) -> float:
    return max(float(op.option("cell_clip", 0)), 0) or inf


class RecurrentLayer:
    """The params of all operands, and the intermediates. `given` holds the data and weights."""

    def __init__(
        self, op: Operator, given: Iterable[TensorTransformationParams], context: Context
    ) -> None:
        self._op, self._context = op, context
        self._found = {(each.operand.is_output, each.operand.position): each for each in given}
        self._x, output = self._found[False, 0].form, self._found[True, 0]
        self.intermediates: list[Tensor] = []
        written = (self._svdf if op.kind == "SVDF" else self._lstm)(output.form)
        # If this is not the form that its readers settled on, they get a conversion.
        self._found[True, 0] = output._replace(form=written)
        self.params = list(self._found.values())

    def _lstm(self, output: Form) -> Form:
        op, (cell, peak) = self._op, self._cell()
        is_clipped = bool(op.input(PROJECTION)) and op.option("proj_clip", 0) > 0
        if output.step < recurrent.PRODUCT_STEP or (is_clipped and output.zero):
            output = form_for(output.span, output.dtype, recurrent.PRODUCT_STEP, is_clipped)
        self._state(recurrent.HIDDEN, output)
        self._state(recurrent.CELL, cell)
        forms = [self._gate(gate, output, cell) for gate in GATES] + [output]
        if op.input(PROJECTION):
            forms[4] = form_for((0, tanh(peak)), INT8, symmetric=True)
            self._dense(PROJECTION, recurrent.PROJECTION_BIAS, forms[4], output)
        self.intermediates = [
            Tensor(f"{op.name}_intermediate_{i}", (0,), form) for i, form in enumerate(forms)
        ]
        return output

    def _cell(self) -> tuple[Form, float]:
        """The cell's form, and the greatest magnitude to be expected of it."""
        op, peak, seen = self._op, inf, None
        for request in cell_requests(op):
            if seen := self._context.measurements.get(request):
                peak = seen.peak
            else:
                self._context.notes.append(
                    f"{op} has the coarsest scale for its cell state, whose range was not measured."
                )
        bound = min(_CELL_HEADROOM * peak, _cell_clip(op))
        power = next((p for p in CELL_POWERS if bound <= 2.0 ** (p + 15)), CELL_POWERS[-1])
        if seen and peak > (most := 2.0 ** (power + 15)):
            self._context.notes.append(
                f"the cell state of {op} reaches {peak:.3g}, and saturates at {most:g} in integers."
            )
        return Form.per_tensor(INT16, 2.0**power), min(peak, bound)

    def _gate(self, gate: LstmGate, hidden: Form, cell: Form) -> Form:
        """Quantizes a gate's constants, and returns the form of its sum."""
        op, total = self._op, Form.per_tensor(INT16, GATE_STEP)
        if not op.input(gate.weights):
            return total
        self._matrix(gate.recurrent)
        reach = 0.0
        if gate.peephole and op.input(gate.peephole):
            reach = cell.span[1] * self._int16(gate.peephole).span[1]
        if not op.input(gate.norm):
            self._dense(gate.weights, gate.bias, self._x, total)
            return total
        self._matrix(gate.weights)
        # No normalized value exceeds the root of their number.
        weights, bias = np.abs(self._values(gate.norm)), np.abs(self._values(gate.bias))
        load = float((sqrt(weights.size) * weights + bias).max()) / NORMALIZED_STEP
        norm = self._int16(gate.norm, load / ACCUMULATOR_LIMITS[INT32])
        self._constant(gate.bias, Form.per_tensor(INT32, norm.step * NORMALIZED_STEP))
        sums = self._reach(gate.weights, self._x) + self._reach(gate.recurrent, hidden)
        return form_for((0, reach + float(sums.max())), INT16)

    def _svdf(self, output: Form) -> Form:
        op, rank = self._op, max(self._op.option("rank", 1), 1)
        self._matrix(recurrent.FEATURE_WEIGHTS)
        features = self._reach(recurrent.FEATURE_WEIGHTS, self._x)
        memory = form_for((0, float(features.max())), INT16)
        self._state(recurrent.MEMORY, memory)
        sums = features * np.abs(self._values(recurrent.TIME_WEIGHTS)).sum(-1)
        bias, load = self._bias(recurrent.SVDF_BIAS, sums.reshape(-1, rank).sum(-1), output)
        weights = self._int16(
            recurrent.TIME_WEIGHTS, load / memory.step / ACCUMULATOR_LIMITS[INT32]
        )
        step = memory.step * weights.step
        self._constant(recurrent.SVDF_BIAS, Form.per_tensor(INT32, step), bias)
        # Only the output's type applies the activation, and sums that are scaled up can wrap.
        limits = cut(output.span, fused_bounds(op))
        is_fit = limits == output.span and step <= output.step
        return output if is_fit else form_for(limits, output.dtype, step)

    def _dense(self, matrix: int, position: int, x: Form, result: Form) -> None:
        """Quantizes weights and their bias, with room for both in the accumulator."""
        dtype = INT32 if x.dtype is INT8 else DType.INT64
        bias, load = self._bias(position, self._reach(matrix, x), result)
        least = max(load / ACCUMULATOR_LIMITS[dtype], LEAST_MULTIPLIER * result.step)
        form = self._matrix(matrix, least / x.step)
        self._constant(position, Form.per_tensor(dtype, x.step * form.step), bias)

    def _bias(self, position: int, sums: Array, result: Form) -> tuple[Tensor, float]:
        """For sums of these magnitudes: the bias, and the most that they come to with it.

        It is cut where the result saturates anyway, or one unit would take the others' precision.
        Where there is none it is 0, since TFLite Micro's SVDF crashes without.
        """
        given, most = self._op.input(position), 2 * (sums + np.abs(result.span).max())
        values = given.stored().ravel().clip(-most, most) if given else np.zeros(len(sums))
        name = given.name if given else f"{self._op.name}_bias"
        return Tensor.constant(name, values.astype(np.float32)), float((sums + abs(values)).max())

    def _reach(self, matrix: int, x: Form) -> Array:
        """For each row, the greatest magnitude of its product with any values of this form."""
        weights, (low, high) = self._values(matrix), x.span
        centre, radius = (low + high) / 2, (high - low) / 2
        return np.asarray(np.abs(weights.sum(-1) * centre) + np.abs(weights).sum(-1) * radius)

    def _matrix(self, position: int, least_step: float = 0) -> Form:
        """The algorithm's choice, or the nearest values if it made none or one that is too fine."""
        given = self._found.get((False, position))
        if given and given.form.is_quantized and given.form.scale.min() >= least_step:
            return given.form
        form = replace(self._holding(position, INT8, least_step), narrow_range=True)
        return self._constant(position, form)

    def _int16(self, position: int, least_step: float = 0) -> Form:
        return self._constant(position, self._holding(position, INT16, least_step))

    def _holding(self, position: int, dtype: DType, least_step: float) -> Form:
        peak = float(np.abs(self._values(position)).max())
        return form_for((0, peak), dtype, least_step, symmetric=True)

    def _constant(self, position: int, form: Form, tensor: Tensor | None = None) -> Form:
        operand = Operand(position, tensor or self._tensor(position), Role.OTHER)
        self._found[False, position] = TensorTransformationParams(
            operand, Transformation.QUANTIZE, form
        )
        return form

    def _state(self, position: int, form: Form) -> None:
        """Replaces a state tensor. The operator changes it in place, so it cannot be converted."""
        operand = Operand(position, replace(self._tensor(position), form=form), Role.OTHER)
        self._found[False, position] = TensorTransformationParams(
            operand, Transformation.NO_QUANTIZE
        )

    def _values(self, position: int) -> Array:
        return self._tensor(position).stored().astype(np.float64)

    def _tensor(self, position: int) -> Tensor:
        tensor = self._op.input(position)
        assert tensor is not None
        return tensor
