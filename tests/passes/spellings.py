"""The parts of a transformer, as converters write them."""

from math import pi, sqrt

import numpy as np

from ptq.graph import Options

HIDDEN = np.triu(np.ones((8, 8), bool), 1)


def tokens(net, spread, name="x"):
    """Eight, the loudest `spread` times the quietest."""
    levels = np.geomspace(1, spread, 8, dtype=np.float32)[:, None]
    return net.input(name=name, samples=(net.normal(net.count, 1, 8, 32) + 0.3) * levels)


def math(net, kind, *inputs):
    """An operator that works value by value. Numbers become constants."""
    inputs = [net.const(each) if np.isscalar(each) else each for each in inputs]
    if kind in ("ADD", "SUB", "MUL", "DIV"):
        return net.binary(kind, *inputs)
    return net.op(kind, inputs, np.broadcast_shapes(*(each.shape for each in inputs)))


def of_rows(net, x, kind="MEAN"):
    keep = Options("ReducerOptions", keep_dims=True)
    return net.op(kind, [x, net.ints([-1])], (*x.shape[:-1], 1), keep)


def gains(net):
    return net.const(net.rng.uniform(0.7, 1.3, 32))


def keras_layer_norm(net, x):
    mean = of_rows(net, x)
    variance = of_rows(net, math(net, "SQUARED_DIFFERENCE", x, mean))
    factor = math(net, "MUL", math(net, "RSQRT", math(net, "ADD", variance, 1e-3)), gains(net))
    offset = math(net, "SUB", gains(net), math(net, "MUL", mean, factor))
    return math(net, "ADD", math(net, "MUL", x, factor), offset)


def torch_layer_norm(net, x):
    def mean_of(values):
        return net.op("MEAN", [values, net.ints([0, 2])], (8,), Options("ReducerOptions"))

    mean = mean_of(x)
    variance = mean_of(math(net, "SQUARED_DIFFERENCE", x, net.reshape(mean, 1, 8, 1)))
    factor = math(net, "RSQRT", math(net, "ADD", variance, 1e-12))
    offset = net.reshape(math(net, "SUB", 0, math(net, "MUL", factor, mean)), 1, 8, 1)
    return math(net, "ADD", math(net, "MUL", x, net.reshape(factor, 1, 8, 1)), offset)


def flax_layer_norm(net, x):
    mean, power = (
        math(net, "DIV", of_rows(net, t, "SUM"), 32) for t in (x, math(net, "SQUARE", x))
    )
    variance = math(net, "MAXIMUM", 0, math(net, "SUB", power, math(net, "SQUARE", mean)))
    factor = math(net, "MUL", math(net, "RSQRT", math(net, "ADD", variance, 1e-6)), gains(net))
    return math(net, "MUL", math(net, "SUB", x, mean), factor)


def layer_norm_by_division(net, x):
    centred = math(net, "SUB", x, of_rows(net, x))
    variance = of_rows(net, math(net, "POW", centred, 2))
    return math(net, "DIV", centred, math(net, "SQRT", math(net, "ADD", variance, 1e-5)))


def layer_norm_by_deviation(net, x):
    mean = of_rows(net, x)
    deviation = math(net, "SQRT", of_rows(net, math(net, "SQUARED_DIFFERENCE", x, mean)))
    return math(net, "DIV", math(net, "SUB", x, mean), math(net, "ADD", deviation, 1e-6))


def rms_norm(net, x):
    power = math(net, "MUL", of_rows(net, math(net, "MUL", x, x), "SUM"), 1 / 32)
    # An epsilon this large shows if it is not carried through exactly.
    return math(net, "MUL", x, math(net, "POW", math(net, "ADD", power, 0.5), -0.5))


NORMALIZATIONS = [
    keras_layer_norm,
    torch_layer_norm,
    flax_layer_norm,
    layer_norm_by_division,
    layer_norm_by_deviation,
    rms_norm,
]


def gelu(net, x):
    return net.op("GELU", [x], options=Options("GeluOptions"))


def gelu_by_tanh(net, x):
    inner = math(net, "ADD", x, math(net, "MUL", math(net, "POW", x, 3), 0.044715))
    gate = math(net, "ADD", math(net, "TANH", math(net, "MUL", inner, sqrt(2 / pi))), 1)
    return math(net, "MUL", math(net, "MUL", x, 0.5), gate)


def twice_gelu(net, x):
    """Its half has gone into the next layer."""
    slope = math(net, "ADD", math(net, "MUL", math(net, "SQUARE", x), 0.0356774), 0.7978846)
    return math(net, "MUL", math(net, "ADD", math(net, "TANH", math(net, "MUL", x, slope)), 1), x)


def softmax_by_division(net, x):
    powers = math(net, "EXP", math(net, "SUB", x, of_rows(net, x, "REDUCE_MAX")))
    return math(net, "DIV", powers, of_rows(net, powers, "SUM"))


def soft_sign(net, x):
    return math(net, "DIV", math(net, "NEG", x), math(net, "ADD", math(net, "ABS", x), 4))


FUNCTIONS = [gelu, gelu_by_tanh, twice_gelu, softmax_by_division, soft_sign]


def shown(net, dtype, name):
    """An input that is 1 up to each sample's length."""
    lengths = net.rng.integers(2, 9, (net.count, 1, 1, 1))
    return net.input(name=name, samples=(np.arange(8) < lengths).astype(dtype))


def added_constant(net, scores):
    return math(net, "ADD", scores, net.const(np.where(HIDDEN, -np.inf, net.normal(8, 8))))


def selected(net, scores):
    return net.op(
        "SELECT",
        [net.const(HIDDEN[None], bool), net.const(np.full((1, 8, 8), -3e38)), scores],
        scores.shape,
    )


def added_input(net, scores):
    mask = np.where(np.arange(8) < net.rng.integers(2, 9, (net.count, 1, 1, 1)), 0, -1e4)
    return math(net, "ADD", scores, net.input(name="added", samples=mask.astype(np.float32)))


def multiplied_floats(net, scores):
    hidden = math(net, "SUB", 1, shown(net, np.float32, "floats"))
    return math(net, "ADD", scores, math(net, "MUL", hidden, -1e9))


def subtracted_integers(net, scores):
    hidden = math(net, "SUB", 1, net.op("CAST", [shown(net, np.int32, "integers")]))
    return math(net, "SUB", scores, math(net, "MUL", 1e30, net.reshape(hidden, 8)))


def filled_floats(net, scores):
    hidden = math(net, "SUB", 1, net.op("CAST", [shown(net, np.int32, "filled")]))
    mask = math(net, "SELECT_V2", net.op("CAST", [hidden], dtype="bool"), -3e38, hidden)
    return math(net, "ADD", scores, mask)


def causal_and_padding(net, scores):
    padding = math(net, "SELECT_V2", shown(net, bool, "flags"), 0, -1e9)
    return math(net, "MUL", math(net, "ADD", added_constant(net, scores), padding), 0.7)


MASKS = [
    added_constant,
    selected,
    added_input,
    multiplied_floats,
    subtracted_integers,
    filled_floats,
    causal_and_padding,
]
