"""Single operators in any shape and with any options. Each function adds one to a net."""

import numpy as np

from ptq.graph import DType, Options


def _pair(value):
    return value if isinstance(value, tuple) else (value, value)


def _window(x, kernel, stride, padding, activation, dilation=1):
    """The height and width of the result, and the options that all windows have."""
    sides = zip(x.shape[1:3], _pair(kernel), _pair(stride), _pair(dilation), strict=True)
    sizes = [-(-(n if padding == "SAME" else n - (k - 1) * d) // s) for n, k, s, d in sides]
    fields = dict(zip(("stride_h", "stride_w"), _pair(stride), strict=True))
    return sizes, fields | {"padding": padding, "fused_activation_function": activation}


def conv(
    net,
    x,
    kernel=3,
    stride=1,
    padding="SAME",
    activation="NONE",
    dilation=1,
    multiplier=0,
    groups=1,
):
    """With a multiplier, it is depthwise."""
    sizes, fields = _window(x, kernel, stride, padding, activation, dilation)
    fields["dilation_h_factor"], fields["dilation_w_factor"] = _pair(dilation)
    depth = x.shape[3] * multiplier or 4
    if multiplier:
        kind, weights = "DEPTHWISE_CONV_2D", net.weights(1, *_pair(kernel), depth, axis=3)
        options = Options("DepthwiseConv2DOptions", depth_multiplier=multiplier, **fields)
    else:
        kind, weights = "CONV_2D", net.weights(depth, *_pair(kernel), x.shape[3] // groups)
        options = Options("Conv2DOptions", **fields)
    bias = net.const(0.3 * net.normal(depth))
    return net.op(kind, [x, weights, bias], (x.shape[0], *sizes, depth), options, version=2)


def pool(net, x, kind, kernel, stride=1, padding="SAME", activation="NONE"):
    sizes, fields = _window(x, kernel, stride, padding, activation)
    fields["filter_height"], fields["filter_width"] = _pair(kernel)
    shape = (x.shape[0], *sizes, x.shape[3])
    return net.op(f"{kind}_POOL_2D", [x], shape, Options("Pool2DOptions", **fields))


def transpose_conv(net, x, kernel, stride, padding="SAME", activation="NONE", odd=0, bias=True):
    """`odd` rows and columns, fewer than the stride, give a result of another size."""
    sides = zip(x.shape[1:3], _pair(kernel), _pair(stride), strict=True)
    sizes = [n * s - odd if padding == "SAME" else (n - 1) * s + k + odd for n, k, s in sides]
    shape, (_, fields) = (x.shape[0], *sizes, 3), _window(x, kernel, stride, padding, activation)
    inputs = [net.ints(shape), net.weights(3, *_pair(kernel), x.shape[3]), x]
    inputs += [net.const(0.1 * net.normal(3))] * bias
    options = Options("TransposeConvOptions", **fields)
    return net.op("TRANSPOSE_CONV", inputs, shape, options, version=4)


def pad(net, x, *amounts, kind="PAD"):
    shape = np.add(x.shape, np.sum(amounts, axis=1)).tolist()
    inputs = [x, net.ints(amounts), *[net.const([0])] * (kind == "PADV2")]
    options = Options("MirrorPadOptions", mode=1) if kind == "MIRROR_PAD" else None
    return net.op(kind, inputs, shape, options)


def reduce(net, x, kind, axes, keep_dims=True):
    shape = np.zeros(x.shape, bool).any(axes, keepdims=keep_dims).shape
    return net.op(kind, [x, net.ints(axes)], shape, Options("ReducerOptions", keep_dims=keep_dims))


def arg_max(net, x, axis=-1, dtype="int32"):
    options = Options("ArgMaxOptions", output_type=DType(dtype).code)
    return net.op("ARG_MAX", [x, net.ints(axis)], np.delete(x.shape, axis).tolist(), options, dtype)


def resize(net, x, kind, size, option=None):
    """`option` is `half_pixel_centers` or `align_corners`."""
    table = f"Resize{kind.title().replace('_', '')}Options"
    options = Options(table, **{option: True} if option else {})
    shape = (x.shape[0], *_pair(size), x.shape[3])
    return net.op(f"RESIZE_{kind}", [x, net.ints(_pair(size))], shape, options, version=3)


def index(net, x, *items):
    """x[items], of slices, numbers, None and an ellipsis."""
    spans = [
        item if isinstance(item, slice) else slice(item, item + 1 or None)
        if isinstance(item, int) else slice(0, 0)
        for item in items
    ]  # fmt: skip
    masks = {
        "begin_mask": [span.start is None for span in spans],
        "end_mask": [span.stop is None for span in spans],
        "ellipsis_mask": [item is ... for item in items],
        "new_axis_mask": [item is None for item in items],
        "shrink_axis_mask": [isinstance(item, int) for item in items],
    }
    fields = {name: sum(bit << i for i, bit in enumerate(bits)) for name, bits in masks.items()}
    operands = zip(*((s.start or 0, s.stop or 0, s.step or 1) for s in spans), strict=True)
    inputs, shape = [x, *map(net.ints, operands)], np.zeros(x.shape, bool)[items].shape
    return net.op("STRIDED_SLICE", inputs, shape, Options("StridedSliceOptions", **fields))


def transpose(net, x, *order):
    return net.op("TRANSPOSE", [x, net.ints(order)], [x.shape[axis] for axis in order], version=4)
