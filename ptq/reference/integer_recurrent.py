"""LSTM and SVDF with integer activations."""

from __future__ import annotations

import numpy as np

from ptq.graph import Array, DType, Form
from ptq.ops import recurrent
from ptq.ops.recurrent import CELL, GATE_STEP, GATES, HIDDEN, PRODUCT_STEP, PROJECTION, Gate
from ptq.reference.fixed_point import (
    Multiplier,
    divide,
    exp_of_negative,
    inverse_root,
    rescale,
    saturate,
    shift_right,
    two_over_one_plus,
    wrap,
)
from ptq.reference.kernel import Value, require
from ptq.reference.sigmoids import logistic_from_table, tanh_from_table
from ptq.reference.slots import Slots

_ONE = 2**15 - 1


def lstm_cell(slots: Slots, x: Array, _: Array | None) -> Array:
    """One step, from stored values to stored values."""
    node, cell_step = slots.node, slots.value(CELL).step
    inputs = Value(x, slots.value(0).form)
    hidden = Value(slots.value(HIDDEN).stored.reshape(len(x), -1), slots.value(HIDDEN).form)
    cell, power = slots.value(CELL).steps.reshape(len(x), -1), round(np.log2(cell_step))

    def gate(at: Gate, cell: Array) -> Array:
        has_norm = at.norm in slots
        step = _intermediate(slots, GATES.index(at)).step if has_norm else GATE_STEP
        y = saturate(_product(slots, inputs, at.weights, None if has_norm else at.bias, step), 16)
        past = _product(slots, hidden, at.recurrent, None, step)
        y = saturate(y + (saturate(past, 16) if node.rounding.lstm_from_operators else past), 16)
        if at.peephole in slots:
            peephole = slots.value(at.peephole)
            ratio = _ratio(slots, cell_step, peephole.step, step)
            y = saturate(y + rescale(cell * peephole.steps, ratio), 16)
        return _normalized(y, slots.value(at.norm), slots.value(at.bias)) if has_norm else y

    def scaled_down(product: Array, count: int) -> Array:
        is_multiplied = node.rounding.lstm_from_operators
        return rescale(product, 2.0**-count) if is_multiplied else shift_right(product, count)

    forget = _logistic(slots, gate(GATES[1], cell))
    admit = _logistic(slots, gate(GATES[0], cell)) if GATES[0].weights in slots else _ONE - forget
    news = admit * _tanh(slots, gate(GATES[2], cell), -12)
    cell = saturate(
        scaled_down(forget * cell, 15) + saturate(scaled_down(news, 30 + power), 16), 16
    )
    cell = _clipped(cell, node.option("cell_clip", 0), cell_step, 16)
    y = _logistic(slots, gate(GATES[3], cell)) * _tanh(slots, cell, power)
    inner = hidden.form if node.rounding.lstm_from_operators else _intermediate(slots, 4)
    y = _stored(rescale(y, _ratio(slots, PRODUCT_STEP, 1, inner.step)), inner)
    if PROJECTION in slots:
        y = _product(slots, Value(y, inner), PROJECTION, recurrent.PROJECTION_BIAS, hidden.step)
        y = _clipped(_stored(y, hidden.form), node.option("proj_clip", 0), node.out.step, 8)
    slots[HIDDEN], slots[CELL] = y, cell
    return y


def svdf(slots: Slots) -> Array:
    """No kernel applies the fused activation; only the output's type clamps."""
    node, x = slots.node, slots.value(0)
    weights, memory = slots.value(recurrent.TIME_WEIGHTS), slots.value(recurrent.MEMORY)
    features = _product(slots, x, recurrent.FEATURE_WEIGHTS, None, memory.step)
    past = memory.stored.reshape(len(features), *weights.stored.shape)
    history = np.concatenate([past[..., 1:], _stored(features, memory.form)[..., None]], -1)
    slots[recurrent.MEMORY] = history
    sums = ((history - memory.form.zero) * weights.steps).sum(-1)
    sums = sums.reshape(len(features), -1, node.option("rank")).sum(-1)
    if recurrent.SVDF_BIAS in slots:
        sums += slots.value(recurrent.SVDF_BIAS).stored
    ratio = _ratio(slots, memory.step, weights.step, node.out.step)
    return _stored(rescale(wrap(sums), ratio), node.out)


def _intermediate(slots: Slots, position: int) -> Form:
    found = slots.node.op.intermediates
    is_given = position < len(found) and found[position].form.is_quantized
    require(is_given, f"its intermediate {position} has no scale")
    return found[position].form


def _ratio(slots: Slots, a: float, b: float, result: float) -> float:
    kind = slots.node.rounding.recurrent_ratio_type
    return float(kind(a) * kind(b) / kind(result))


def _product(slots: Slots, x: Value, matrix: int, bias: int | None, step: float) -> Array:
    """Rows times a matrix, plus a bias, in steps of this size."""
    weights = slots.value(matrix)
    sums = x.steps @ weights.steps.T + (slots.value(bias).stored if bias in slots else 0)
    factor = Multiplier.of(_ratio(slots, x.step, weights.step, step))
    return factor.scale_wide(sums) if x.form.dtype is DType.INT16 else factor.scale(wrap(sums))


def _stored(steps: Array, form: Form) -> Array:
    return saturate(steps + form.zero, form.dtype.bits)


def _clipped(stored: Array, limit: float, step: float, bits: int) -> Array:
    """Around the stored 0, whatever the zero point is."""
    most = int(saturate(np.asarray(np.float32(limit) / np.float32(step)), bits))
    return stored.clip(-most, most) if most > 0 else stored


def _normalized(x: Array, weights: Value, bias: Value) -> Array:
    count = x.shape[-1]
    mean = divide(x.sum(-1, keepdims=True) << 10, count)
    variance = divide((x * x).sum(-1, keepdims=True) * (2**20 // count) - mean**2, 2**20)
    variance[variance < 1] = max(1, int(10000 * weights.step))
    y = inverse_root(variance).scale((x << 10) - mean) * weights.steps + bias.stored
    return saturate(Multiplier.of(weights.step).shifted(12).scale(shift_right(wrap(y), 10)), 16)


def _logistic(slots: Slots, x: Array) -> Array:
    """From steps of 2^-12 to steps of 2^-15."""
    if slots.node.rounding.lstm_from_operators:
        return logistic_from_table(3 * x)
    y = saturate(2 * two_over_one_plus(exp_of_negative(-np.abs(x), 3, 16), 16), 16)
    return np.where(x == 0, 2**14, np.where(x < 0, _ONE - y, y))


def _tanh(slots: Slots, x: Array, power: int) -> Array:
    """From steps of 2^power to steps of 2^-15."""
    if slots.node.rounding.lstm_from_operators:
        return tanh_from_table((3 * x << power + 15) + 4 >> 3)
    y = two_over_one_plus(exp_of_negative(-np.abs(x), 16 + power, 16), 16)
    return np.asarray(np.sign(x) * saturate(4 * (y - 2**13), 16))
