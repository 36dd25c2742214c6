"""Random models around one operator that is near a limit of the Ethos-U NPUs, or beyond it."""

import random
from math import prod

import numpy as np

from ptq.graph import Options
from tests.builder import Net
from tests.targets import shapes

_ACTIVATIONS = ("NONE", "NONE", "RELU", "RELU6")
_PADDINGS = ("SAME", "SAME", "VALID")


def _image(r, longest=14):
    sides = (r.choice([1, *3 * [r.randint(2, longest)]]) for _ in "hw")
    return r.choice([1, 1, 2]), *sides, r.choice([1, 3, 4])


def _array(r):
    return tuple(r.choice([1, 2, 3, 5, 8]) for _ in range(r.randint(2, 5)))


def _pair(r, values):
    first = r.choice(values)
    return first, r.choice([first, r.choice(values)])


def _window(r, x, longest, dilation=(1, 1)):
    """A kernel, a stride, a padding and an activation."""
    kernel, padding = _pair(r, range(1, longest)), r.choice(_PADDINGS)
    if padding == "VALID":
        sides = zip(kernel, x.shape[1:3], dilation, strict=True)
        kernel = tuple(min(k, (n - 1) // d + 1) for k, n, d in sides)
    return kernel, _pair(r, range(1, 9)), padding, r.choice(_ACTIVATIONS)


def _conv(r, net, x):
    dilation = _pair(r, [1, 1, 1, 2, 3])
    groups = r.choice([1, 2]) if x.shape[3] == 4 else 1
    return shapes.conv(
        net, x, *_window(r, x, 8, dilation), dilation, r.choice([0, 0, 1, 2]), groups
    )


def _pool(r, net, x):
    return shapes.pool(net, x, r.choice(["AVERAGE", "MAX"]), *_window(r, x, 14))


def _transpose_conv(r, net, x):
    stride = _pair(r, [1, 2, 2, 3, 4, 5])
    odd, padding = r.choice([0, r.randrange(min(stride))]), r.choice(_PADDINGS)
    kernel, activation = _pair(r, range(1, 9)), r.choice(_ACTIVATIONS)
    return shapes.transpose_conv(net, x, kernel, stride, padding, activation, odd, r.random() < 0.7)


def _resize(r, net, x):
    option = r.choice([None, "half_pixel_centers", "half_pixel_centers", "align_corners"])
    corners, factors = option == "align_corners", _pair(r, [0.3, 0.5, 1, 1.5, 2, 2, 3, 4, 8, 16])
    sides = zip(x.shape[1:3], factors, strict=True)
    size = tuple(max(int((n - corners) * factor) + corners, 1) for n, factor in sides)
    return shapes.resize(net, x, r.choice(["BILINEAR", "NEAREST_NEIGHBOR"]), size, option)


def _reduce(r, net, x):
    rank = len(x.shape)
    axes = tuple(
        axis - r.choice([0, rank]) for axis in r.sample(range(rank), r.randint(1, rank - 1))
    )
    kind = r.choice(["MEAN", "MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
    return shapes.reduce(net, x, kind, axes, r.random() < 0.5)


def _arg_max(r, net, x):
    if r.random() < 0.5:
        x = net.dense(x, r.choice([127, 128, 255, 600]))
    return shapes.arg_max(
        net, x, r.choice([-1, r.randrange(len(x.shape))]), r.choice(["int32", "int32", "int64"])
    )


def _index(r, net, x):
    def item(size):
        at, step = r.randrange(size), r.choice([1, 1, 2, 3, -1, -2])
        return r.choice([slice(None), slice(None, None, step), slice(at, None, step), at - size])

    items = [slice(None, None, r.choice([1, 1, 2, -1])), *map(item, x.shape[1:])]
    return shapes.index(net, x, *items[: r.randint(2, len(items))])


def _move(r, net, x):
    rank, kind = len(x.shape), r.choice(["REVERSE_V2", "GATHER", "TRANSPOSE"])
    if kind == "TRANSPOSE":
        return shapes.transpose(net, x, *r.sample(range(rank), rank))
    axis = r.randrange(rank)
    if kind == "REVERSE_V2":
        return net.op(kind, [x, net.ints([axis])])
    indices = r.choices(range(x.shape[axis]), k=r.randint(1, 6))
    shape = np.zeros(x.shape).take(indices, axis).shape
    return net.op(kind, [x, net.ints(indices)], shape, Options("GatherOptions", axis=axis))


def _neighbour(r, net, x):
    """Vela merges many operators into the next, and may then fail on what it took by itself."""
    if not x.is_float:
        return x
    whole = [slice(None)] * (len(x.shape) - 1)
    ways = [
        lambda: x,
        lambda: net.op("RELU", [x]),
        lambda: net.binary("ADD", x, net.const(net.normal(x.shape[-1]))),
        lambda: net.reshape(net.op("TANH", [net.reshape(x, 1, prod(x.shape))]), *x.shape),
        lambda: shapes.index(net, x, *whole, slice(x.shape[-1] // 3, None)),
    ]
    if len(x.shape) == 4:
        amounts = [(r.randint(0, 2),) * 2, (r.randint(0, 1), r.randint(0, 2))]
        ways += 2 * [lambda: shapes.pad(net, x, (0, 0), *amounts, (0, 0))]
        ways += [lambda: shapes.conv(net, x), lambda: shapes.transpose(net, x, 0, 2, 1, 3)]
    return r.choice(ways)()


FAMILIES = {
    "conv": (_image, _conv),
    "pool": (_image, _pool),
    "transpose_conv": (lambda r: _image(r, 5), _transpose_conv),
    "resize": (lambda r: _image(r, 6), _resize),
    "reduce": (_array, _reduce),
    "arg_max": (_array, _arg_max),
    "index": (_array, _index),
    "move": (_array, _move),
}


def variation(family, seed):
    """A model and its samples."""
    r, net = random.Random(f"{family}{seed}"), Net(seed, count=4)
    shape, build = FAMILIES[family]
    y = build(r, net, _neighbour(r, net, net.input(*shape(r))))
    return net.bytes(y=_neighbour(r, net, y)), net.data
