"""Small float graphs that grow at random, one operator or block at a time.

Each new tensor is measured, so that layers can make up for the sizes of their inputs as training
does, and so that no tensor is nearly constant. The error of a result is then the quantizer's
doing and not the graph's.
"""

from functools import cache

import numpy as np

from ptq.graph import Options
from tests.builder import Net
from tests.judges import UNDELEGATED, outputs

SAMPLES = 16
_STARTS = [(1, 6, 6, 4), (1, 4, 6, 16), (1, 5, 3, 8), (1, 4, 32), (2, 3, 16), (4, 32), (1, 64)]
_WIDTHS = [3, 8, 16, 16, 32, 32]
_FUSED = ["NONE", "NONE", "NONE", "RELU", "RELU", "RELU6"]
_ACTIVATIONS = ["RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH", "HARD_SWISH", "ELU", "ABS"]
_SIZES = range(4, 2049)
_LOUD = 6
"""Enough for `smooth` to act on, and little enough for plain int8 to bear."""


@cache
def random_graph(seed):
    """A model's bytes, and its samples."""
    net = _RandomNet(seed)
    while len(net.operators) < 4 + seed % 7:
        net.grow()
    ends = [t for t in net.levels if t not in net.inputs.values() and not net.is_read(t)]
    if net.chance(0.3):  # An output that is also read inside.
        ends.append(net.pick([t for t in net.levels if t not in net.inputs.values()]))
    return net.bytes(**{f"y{i}": t for i, t in enumerate(dict.fromkeys(ends))}), net.data


class _RandomNet(Net):
    def __init__(self, seed):
        super().__init__(seed, SAMPLES)
        self.levels = {}
        """The root mean square of each channel, for the tensors that a step may read."""
        self.matrices = []
        shape = self.pick(_STARTS)
        for name in ("x", "x1")[: self.pick([1, 1, 1, 2])]:
            samples = self.normal(SAMPLES, *shape) * self.gains(shape[-1]) + self.pick([0, 0, 1])
            self.levels[self.input(name=name, samples=samples)] = _levels(samples)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return self.rng.random() < share

    def is_read(self, tensor):
        return any(tensor in op.inputs for op in self.operators)

    def grow(self):
        """Tries one step, mostly on the newest tensor, and takes it back if its result is poor."""
        known, count = list(self.levels), len(self.operators)
        x = known[-1] if self.chance(0.8) else self.pick(known)
        steps = _ANY_RANK + _IMAGES * (len(x.shape) == 4)
        made = self.pick(steps)(self, x)
        made = made if isinstance(made, list) else [made] * (made is not None)
        if made and all(t.size in _SIZES and 2 <= len(t.shape) <= 4 for t in made):
            model = self.bytes(**{str(i): t for i, t in enumerate(made)})
            found = outputs(model, self.data, UNDELEGATED)
            if all(map(_is_lively, found.values())):
                self.levels |= {t: _levels(found[str(i)]) for i, t in enumerate(made)}
                return
        del self.operators[count:]

    def gains(self, channels):
        """Sizes of channels: even, spread out, or with an outlier."""
        outlier = np.where(np.arange(channels) == self.rng.integers(channels), _LOUD, 1)
        spread = self.rng.permutation(np.geomspace(0.5, 2, channels))
        return np.float32(self.pick([np.ones(channels), spread, spread, outlier]))

    def prequantized(self, x, channels, *window):
        """Weights as [outputs, *window, inputs], which are small where `x` is large."""
        values = self.normal(channels, *window, x.shape[-1]) / self.levels[x]
        if self.chance(0.25):
            values[..., ::3] /= 100  # Faint inputs, for `balance`.
        values /= np.sqrt(values[0].size)
        return (values.T * self.gains(channels)).T

    def shared(self, values):
        """A constant of these values, or often an earlier one of the same shape."""
        alike = [t for t in self.matrices if t.shape == values.shape]
        self.matrices.append(self.pick(alike) if alike and self.chance(0.5) else self.const(values))
        return self.matrices[-1]

    def partner(self, x):
        """A tensor shaped like `x`, which may be `x` itself."""
        return self.pick([t for t in self.levels if t.shape == x.shape])

    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))


def _levels(values):
    levels = np.sqrt(np.square(values).reshape(-1, values.shape[-1]).mean(0))
    return np.maximum(levels, levels.max() / _LOUD)


def _is_lively(values):
    """It varies between samples, is not mostly one value, and has no peak far above the rest."""
    variation, peak = np.sqrt(values.var(0).mean()), np.abs(values).max()
    return 0.02 < variation < 20 and peak < 25 * variation and np.mean(values == 0) < 0.8


def _resized(shape, axis, length):
    return (*shape[:axis], *length, *shape[axis + 1 :])


def _dense(net, x, units=None):
    weights = net.shared(net.prequantized(x, units or net.pick(_WIDTHS)))
    return net.dense(x, activation=net.pick(_FUSED), weights=weights, bias=net.chance(0.8))


def _conv(net, x):
    window = net.pick([(1, 1), (3, 3), (2, 3)])
    weights = net.shared(net.prequantized(x, net.pick(_WIDTHS), *window))
    return net.conv(x, stride=net.pick([1, 1, 2]), activation=net.pick(_FUSED), weights=weights)


def _depthwise(net, x):
    multiplier = net.pick([1, 1, 2])
    levels = np.repeat(net.levels[x], multiplier)
    weights = net.shared(net.normal(1, 3, 3, len(levels)) * net.gains(len(levels)) / levels / 3)
    return net.depthwise(x, multiplier, net.pick([1, 1, 2]), net.pick(_FUSED), weights)


def _transposed_conv(net, x):
    channels, stride = net.pick(_WIDTHS), net.pick([1, 2])
    shape = (x.shape[0], stride * x.shape[1], stride * x.shape[2], channels)
    weights, bias = (
        net.shared(net.prequantized(x, channels, 3, 3)),
        net.const(net.normal(channels) / 3),
    )
    options = Options("TransposeConvOptions", stride_h=stride, stride_w=stride)
    return net.op("TRANSPOSE_CONV", [net.ints(shape), weights, x, bias], shape, options, version=3)


def _matmul(net, x):
    if net.chance(0.4):
        other, adjoint, units = net.partner(x), True, x.shape[-2]
    else:
        adjoint, units = net.chance(0.5), net.pick(_WIDTHS)
        values = net.prequantized(x, units)
        other = net.shared(values if adjoint else values.T)
    options = Options("BatchMatMulOptions", adj_y=adjoint)
    return net.op("BATCH_MATMUL", [x, other], (*x.shape[:-1], units), options)


def _tied_layers(net, x):
    weights = net.const(net.prequantized(x, x.shape[-1]))
    return net.dense(net.op("TANH", [net.dense(x, weights=weights)]), weights=weights)


def _residual(net, x):
    return net.binary("ADD", x, _dense(net, x, x.shape[-1]))


def _gate(net, x):
    units = net.pick(_WIDTHS)
    return net.binary("MUL", net.op("LOGISTIC", [_dense(net, x, units)]), _dense(net, x, units))


def _sandwich(net, x):
    """Two layers around an operator that factors may or may not pass, as `prepare` steps seek."""
    first, second = net.pick([_dense, _conv] if len(x.shape) == 4 else [_dense]), _dense
    inner = first(net, x)
    net.levels[inner] = np.ones(inner.shape[-1])
    middle = net.pick([_activation, _prelu, _prelu, _binary, _with_constant, _pad])(net, inner)
    net.levels[middle] = np.ones(middle.shape[-1])
    result = second(net, middle)
    del net.levels[inner], net.levels[middle]
    return result


def _activation(net, x):
    if net.chance(0.7):
        return net.op(net.pick(_ACTIVATIONS), [x])
    kind, options = net.pick(
        [
            ("LEAKY_RELU", Options("LeakyReluOptions", alpha=0.2)),
            ("GELU", Options("GeluOptions")),
            ("SOFTMAX", Options("SoftmaxOptions", beta=1.0)),
            ("L2_NORMALIZATION", Options("L2NormOptions")),
        ]
    )
    return net.op(kind, [x], options=options)


def _prelu(net, x):
    slopes = net.const(net.rng.uniform(-0.2, 0.6, x.shape[-1]))
    return net.op("PRELU", [x, net.pick([x, slopes])])


def _binary(net, x):
    kind = net.pick(["ADD", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"])
    operands = [x, net.partner(x)][:: net.pick([1, -1])]
    return net.binary(kind, *operands) if len(kind) == 3 else net.op(kind, operands)


def _with_constant(net, x):
    kind, sizes = net.pick(["ADD", "SUB", "MUL", "MUL", "DIV"]), net.gains(x.shape[-1])
    constant = net.const(net.pick([sizes, sizes, sizes[:1], -sizes]))
    return net.binary(kind, *[x, constant][:: 1 if kind == "DIV" else net.pick([1, -1])])


def _pool(net, x):
    height, width = net.pick([(2, 2), (3, 3), (1, 2)])
    stride = net.pick([1, 2])
    window = {"filter_height": height, "filter_width": width}
    options = Options("Pool2DOptions", stride_h=stride, stride_w=stride, **window)
    shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), x.shape[3])
    return net.op(net.pick(["AVERAGE_POOL_2D", "MAX_POOL_2D"]), [x], shape, options)


def _global_pool(net, x):
    window = {"filter_height": x.shape[1], "filter_width": x.shape[2]}
    options = Options("Pool2DOptions", padding="VALID", stride_h=1, stride_w=1, **window)
    return net.op("AVERAGE_POOL_2D", [x], (x.shape[0], 1, 1, x.shape[3]), options)


def _resize(net, x):
    kind, table = net.pick(
        [
            ("RESIZE_BILINEAR", "ResizeBilinearOptions"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions"),
        ]
    )
    size = [2 * x.shape[1], 2 * x.shape[2]]
    return net.op(kind, [x, net.ints(size)], (x.shape[0], *size, x.shape[3]), Options(table))


def _reduce(net, x):
    axis, keeps = net.axis(x), net.chance(0.5)
    kind = net.pick(["MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
    axes = net.ints([axis - net.pick([0, len(x.shape)])])
    options = Options("ReducerOptions", keep_dims=keeps)
    return net.op(kind, [x, axes], _resized(x.shape, axis, [1] * keeps), options)


def _reshape(net, x):
    rows, channels = x.size // x.shape[-1], x.shape[-1]
    shapes = [(rows, channels), (1, rows, channels), (1, rows, 1, channels), (channels, rows)]
    return net.reshape(x, *net.pick([*shapes, (1, x.size)]))


def _transpose(net, x):
    order = net.rng.permutation(len(x.shape))
    return net.op("TRANSPOSE", [x, net.ints(order)], [x.shape[axis] for axis in order])


def _pad(net, x):
    axis, margins = net.axis(x), np.zeros((len(x.shape), 2))
    margins[axis] = 1, 1
    return net.op("PAD", [x, net.ints(margins)], _resized(x.shape, axis, [x.shape[axis] + 2]))


def _slice(net, x):
    axis = net.axis(x)
    shape, begin = _resized(x.shape, axis, [x.shape[axis] - 1]), np.eye(len(x.shape))[axis]
    return net.op("SLICE", [x, net.ints(begin), net.ints(shape)], shape)


def _gather(net, x):
    axis = net.axis(x)
    indices, shape = net.ints(net.rng.integers(0, x.shape[axis], 3)), _resized(x.shape, axis, [3])
    return net.op("GATHER", [x, indices], shape, Options("GatherOptions", axis=axis))


def _join(net, x):
    axis = net.axis(x)
    parts = [x, net.partner(x), net.const(net.normal(*x.shape))][: net.pick([2, 2, 2, 3])]
    if net.chance(0.25):
        options = Options("PackOptions", values_count=len(parts), axis=axis)
        return net.op("PACK", parts, _resized(x.shape, axis, [len(parts), x.shape[axis]]), options)
    shape = _resized(x.shape, axis, [len(parts) * x.shape[axis]])
    return net.op("CONCATENATION", parts, shape, Options("ConcatenationOptions", axis=axis))


def _split(net, x):
    axis = net.axis(x)
    if (length := x.shape[axis]) in (2, 3):
        options = Options("UnpackOptions", num=length, axis=axis)
        return net.op_n("UNPACK", [x], length * [_resized(x.shape, axis, [])], options)
    if length % 2:
        return None
    halves = 2 * [_resized(x.shape, axis, [length // 2])]
    return net.op_n("SPLIT", [net.ints(axis), x], halves, Options("SplitOptions", num_splits=2))


# A step that stands twice is taken twice as often.
_ANY_RANK = [
    *(_dense, _dense, _matmul, _matmul, _tied_layers, _residual, _gate, _sandwich, _sandwich),
    *(_activation, _activation, _activation, _prelu, _binary, _binary, _binary, _with_constant),
    *(_reduce, _reduce, _reshape, _transpose, _pad, _slice, _gather, _join, _join, _split, _split),
]
_IMAGES = [*5 * [_conv], *3 * [_depthwise, _global_pool], *2 * [_transposed_conv, _pool], _resize]
