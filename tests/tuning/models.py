"""A small model on which the choices matter."""

import numpy as np

from tests.builder import Net


def classifier(count=64, seed=0):
    """Three dense layers and a softmax; samples to tune on, and others."""
    net = Net(seed, count + 400)
    x = net.dense(net.dense(net.input(1, 24), 64, "RELU"), 48, "RELU")
    logits = net.dense(x, weights=net.const(net.normal(6, 48)))
    given, others = np.split(net.data["x"], [count])
    return net.bytes(y=net.softmax(logits)), {"x": given}, {"x": others}
