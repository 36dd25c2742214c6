"""LSTM, RNN and SVDF, in float, hybrid and integer form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ptq.graph import Array, DType, Form
from ptq.ops import recurrent
from ptq.ops.recurrent import CELL, GATE_STEP, GATES, HIDDEN, PRODUCT_STEP, PROJECTION, LstmGate
from ptq.reference.activations import logistic_from_table, tanh_from_table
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
from ptq.reference.kernel import Node, Value, mixed, require
from ptq.reference.weighted import dense

Cell = Callable[[Array, Array | None], Array]
"""From one step's input and auxiliary input to its output."""

_ONE = 2**15 - 1


class Slots:
    """The inputs of a recurrent operator by position. Most are optional."""

    def __init__(self, node: Node, inputs: Sequence[Value | None]) -> None:
        self.node = node
        self.values = {i: v for i, v in enumerate(inputs) if v is not None and v.stored.size}

    def __contains__(self, position: int | None) -> bool:
        return position in self.values

    def value(self, position: int | None) -> Value:
        require(position in self, f"it lacks input {position}")
        assert position is not None
        return self.values[position]

    def __getitem__(self, position: int) -> Array:
        return self.value(position).real

    def __setitem__(self, position: int, state: Array) -> None:
        tensor = self.node.op.inputs[position]
        assert tensor is not None
        state = state.astype(tensor.dtype.numpy, copy=False)
        self.values[position] = Value(state, tensor.form)
        self.node.machine.memory[tensor] = state.reshape(tensor.shape)

    def times(self, x: Array, position: int) -> Array:
        weights = self.values[position]
        return x * weights.real if weights.stored.ndim == 1 else dense(self.node, x, weights)

    def activate(self, x: Array) -> Array:
        return np.tanh(x) if self.node.activation == "TANH" else self.node.activate(x)

    def clip(self, x: Array, option: str) -> Array:
        limit = self.node.option(option, 0)
        return x.clip(-limit, limit) if limit > 0 else x


def _lstm_cell(
    slots: Slots, first: int, state: int, norms: int, extras: int, x: Array, extra: Array | None
) -> Array:
    """`first`, `state`, `norms` and `extras` are where those groups of inputs start."""
    from scipy.special import expit  # Slow to import, and every command imports this module.

    hidden, cell = (slots[state + i].reshape(len(x), -1) for i in range(2))

    def gate(number: int, peephole: int | None, cell: Array) -> Array:
        y = slots.times(x, first + number) + slots.times(hidden, first + 4 + number)
        if extra is not None:
            y = y + slots.times(extra, extras + number)
        if peephole is not None and first + peephole in slots:
            y = y + cell * slots[first + peephole]
        if norms + number in slots:
            y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-8)
            y = y * slots[norms + number]
        return np.asarray(y + slots[first + 11 + number])

    forget = expit(gate(1, 9, cell))
    admit = expit(gate(0, 8, cell)) if first in slots else 1 - forget
    cell = slots.clip(forget * cell + admit * slots.activate(gate(2, None, cell)), "cell_clip")
    y: Array = expit(gate(3, 10, cell)) * slots.activate(cell)
    if first + 15 in slots:
        y = slots.times(y, first + 15)
        y = slots.clip(y + slots[first + 16] if first + 16 in slots else y, "proj_clip")
    slots[state], slots[state + 1] = y, cell
    return y


def _rnn_cell(slots: Slots, first: int, extras: int, x: Array, extra: Array | None) -> Array:
    y = slots.times(x, first) + slots.times(slots[first + 3], first + 1) + slots[first + 2]
    slots[first + 3] = y = slots.activate(y if extra is None else y + slots.times(extra, extras))
    return y


def _scan(node: Node, cell: Cell, x: Array, extra: Array | None = None, step: int = 1) -> Array:
    has_kernel = x.dtype.kind == "i" or not node.out.is_quantized
    require(has_kernel, "it has no integer kernel; use the backend 'litert'")
    if x.ndim == 2:
        return cell(x, extra)
    time = 0 if node.option("time_major") else 1
    moments = range(x.shape[time])[::step]
    ys = [cell(x.take(t, time), None if extra is None else extra.take(t, time)) for t in moments]
    return np.stack(ys[::step], time)


def _both_ways(slots: Slots, forth: Cell, back: Cell, second: int, weights: int) -> list[Array]:
    """A second input joins the first if it has `weights`, and else feeds the backward cell."""
    x, extra = slots[0], slots[second] if weights in slots else None
    backward_x = slots[second] if second in slots and extra is None else x
    ys = [_scan(slots.node, forth, x, extra), _scan(slots.node, back, backward_x, extra, -1)]
    return [np.concatenate(ys, -1)] if slots.node.option("merge_outputs") else ys


@mixed("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(node: Node, *inputs: Value | None) -> Array:
    slots = Slots(node, inputs)
    if node.out.is_quantized and node.op.kind != "LSTM":
        return _scan(node, partial(_integer_lstm_cell, slots), slots.value(0).stored)
    return _scan(node, partial(_lstm_cell, slots, 1, 18, 20, len(inputs)), slots[0])


@mixed("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(node: Node, *inputs: Value | None) -> list[Array]:
    slots = Slots(node, inputs)
    forth = partial(_lstm_cell, slots, 1, 35, len(inputs), 40)
    back = partial(_lstm_cell, slots, 18, 37, len(inputs), 44)
    return _both_ways(slots, forth, back, 39, 41)


@mixed("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(node: Node, *inputs: Value | None) -> Array:
    slots = Slots(node, inputs)
    return _scan(node, partial(_rnn_cell, slots, 1, len(inputs)), slots[0])


@mixed("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(node: Node, *inputs: Value | None) -> list[Array]:
    slots = Slots(node, inputs)
    forth, back = partial(_rnn_cell, slots, 1, 10), partial(_rnn_cell, slots, 5, 11)
    return _both_ways(slots, forth, back, 9, 10)


@mixed("SVDF")
def svdf(node: Node, *inputs: Value | None) -> Array:
    slots = Slots(node, inputs)
    if node.out.is_quantized:
        return _integer_svdf(slots)
    features, over_time = slots.times(slots[0], 1), slots[2]
    past = slots[4].reshape(len(features), *over_time.shape)
    slots[4] = history = np.concatenate([past[..., 1:], features[..., None]], -1)
    y = (history * over_time).sum(-1).reshape(len(features), -1, node.option("rank")).sum(-1)
    return slots.activate(y + slots[3] if 3 in slots else y)


def _integer_lstm_cell(slots: Slots, x: Array, _: Array | None) -> Array:
    """One step, from stored values to stored values."""
    node, cell_step = slots.node, slots.value(CELL).step
    inputs = Value(x, slots.value(0).form)
    hidden = Value(slots.value(HIDDEN).stored.reshape(len(x), -1), slots.value(HIDDEN).form)
    cell, power = slots.value(CELL).steps.reshape(len(x), -1), round(np.log2(cell_step))

    def gate(at: LstmGate, cell: Array) -> Array:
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


def _integer_svdf(slots: Slots) -> Array:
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
