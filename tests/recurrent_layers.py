"""LSTM and SVDF layers for a Net."""

import numpy as np

from ptq.graph import Options, Tensor
from ptq.ops.recurrent import GATES, SEQUENCE_LSTM


def state(*shape):
    return Tensor("state", shape, is_variable=True)


def lstm(net, x, units=12, variants="", biases=(0, 0, 0, 0), **options):
    """`variants` may name cifg, peepholes, norm, and projection (to 8 values)."""
    options = {"fused_activation_function": "TANH", "time_major": False} | options
    batch, width = x.shape[options["time_major"]], 8 if "projection" in variants else units
    slots = {0: x, 18: state(batch, width), 19: state(batch, units)}
    for gate, bias in list(zip(GATES, biases, strict=True))["cifg" in variants :]:
        slots[gate.weights] = net.weights(units, x.shape[-1])
        slots[gate.recurrent] = net.weights(units, width)
        slots[gate.bias] = net.const(bias + 0.3 * net.normal(units))
        if "peepholes" in variants:
            slots[gate.peephole] = net.const(0.5 * net.normal(units))
        if "norm" in variants:
            slots[gate.norm] = net.const(1 + 0.2 * net.normal(units))
    if "projection" in variants:
        slots |= {16: net.weights(width, units), 17: net.const(0.2 + 0.1 * net.normal(width))}
    table = Options("UnidirectionalSequenceLSTMOptions", **options)
    return net.op(SEQUENCE_LSTM, map(slots.get, range(24)), (*x.shape[:2], width), table)


def svdf(net, x, units=8, rank=2, memory=4, activation="RELU", bias=True, over_time=None):
    filters = units * rank
    over_time = net.weights(filters, memory) if over_time is None else net.const(over_time)
    inputs = [x, net.weights(filters, x.shape[-1]), over_time]
    inputs += [net.const(0.3 * net.normal(units)) if bias else None]
    inputs += [state(x.shape[0], int(np.prod(over_time.shape)))]
    table = Options("SVDFOptions", rank=rank, fused_activation_function=activation)
    return net.op("SVDF", inputs, (x.shape[0], units), table)
