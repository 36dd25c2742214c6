"""LSTM, RNN and SVDF, with float or hybrid weights, and the loop over time."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import expit

from ptq.graph import Array
from ptq.reference import integer_recurrent
from ptq.reference.kernel import Node, Value, mixed, require
from ptq.reference.slots import Slots

Cell = Callable[[Array, Array | None], Array]
"""From one step's input and auxiliary input to its output."""


def _lstm_cell(
    slots: Slots, first: int, state: int, norms: int, extras: int, x: Array, extra: Array | None
) -> Array:
    """`first`, `state`, `norms` and `extras` are where those groups of inputs start."""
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
        return _scan(node, partial(integer_recurrent.lstm_cell, slots), slots.value(0).stored)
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
        return integer_recurrent.svdf(slots)
    features, over_time = slots.times(slots[0], 1), slots[2]
    past = slots[4].reshape(len(features), *over_time.shape)
    slots[4] = history = np.concatenate([past[..., 1:], features[..., None]], -1)
    y = (history * over_time).sum(-1).reshape(len(features), -1, node.option("rank")).sum(-1)
    return slots.activate(y + slots[3] if 3 in slots else y)
