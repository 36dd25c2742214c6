"""Inverted residual blocks whose channels differ in size, with gates as exporters spell them."""

import numpy as np

from ptq.graph import Options
from tests.builder import Net

CHANNELS = 24
SIZES = np.geomspace(0.1, 60, CHANNELS).astype(np.float32)


def _times(net, x, factor):
    return net.binary("MUL", x, net.const(factor))


def _relu6_of_sum(net, x):
    options = Options("AddOptions", fused_activation_function="RELU6")
    return net.op("ADD", [x, net.const(3)], options=options)


GATES = {
    "hard_swish": lambda net, x: net.op("HARD_SWISH", [x]),
    "hard_swish_scaled_last": lambda net, x: _times(
        net, net.binary("MUL", x, _relu6_of_sum(net, x)), 1 / 6
    ),
    "hard_swish_scaled_first": lambda net, x: net.binary(
        "MUL", _times(net, _relu6_of_sum(net, x), 1 / 6), x
    ),
    "swish": lambda net, x: net.binary("MUL", x, net.op("LOGISTIC", [x])),
    "swish_by_tanh": lambda net, x: net.binary(
        "MUL",
        _times(net, x, 0.5),
        net.binary("ADD", net.op("TANH", [_times(net, x, 0.5)]), net.const(1)),
    ),
    "quick_gelu": lambda net, x: net.binary("MUL", net.op("LOGISTIC", [_times(net, x, 1.702)]), x),
    "gelu": lambda net, x: net.op("GELU", [x], options=Options("GeluOptions")),
}


def _excited(net, x):
    options = Options("ReducerOptions", keep_dims=True)
    mean = net.op("MEAN", [x, net.ints([1, 2])], (1, 1, 1, CHANNELS), options)
    weights = net.const(net.normal(8, 1, 1, CHANNELS) / SIZES / 4)
    logits = net.conv(net.conv(mean, activation="RELU", weights=weights), CHANNELS, 1)
    return net.binary("MUL", x, net.op("LOGISTIC", [logits]))


def block(gate="hard_swish", *, sizes=SIZES, excites=False, count=32):
    """The model, samples to calibrate on, and unseen ones."""
    net = Net(count=count)
    x = net.conv(net.input(1, 8, 8, 3), 8)
    weights = net.const(net.normal(CHANNELS, 1, 1, 8) * sizes[:, None, None, None] / 3)
    bias = net.const(np.zeros(CHANNELS))
    hidden = GATES[gate](net, net.conv(x, weights=weights, bias=bias))
    hidden = _excited(net, hidden) if excites else hidden
    y = net.conv(hidden, weights=net.const(net.normal(8, 1, 1, CHANNELS) / sizes / 2))
    model = net.bytes(y=net.conv(net.binary("ADD", x, y), 8))
    return model, net.data, {"x": net.normal(32, 1, 8, 8, 3)}
