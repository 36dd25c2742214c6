"""Small models around layers that some destinations get wrong. They are built as `CASES` are."""

from ptq.graph import Options


def _dense_without_rank(net, *shape):
    inputs = [net.input(*shape), net.weights(8, 64), None]
    rows = inputs[0].size // 64
    return net.op("FULLY_CONNECTED", inputs, (rows, 8), Options("FullyConnectedOptions"))


def _grouped(net, groups, depth):
    x = net.input(1, 4, 4, groups * depth)
    return net.conv(x, weights=net.weights(2 * groups, 3, 3, depth), activation="RELU")


def _transposed_with_relu6(net):
    options = Options(
        "TransposeConvOptions", stride_h=2, stride_w=2, fused_activation_function="RELU6"
    )
    filters = net.const(net.normal(4, 2, 2, 8))
    inputs = [net.ints([1, 8, 8, 4]), filters, net.input(1, 4, 4, 8), net.const(net.normal(4))]
    return net.op("TRANSPOSE_CONV", inputs, (1, 8, 8, 4), options, version=4)


def _relu6(net):
    """Its bound is reached."""
    return net.conv(
        net.input(1, 4, 4, 8), weights=net.const(net.normal(8, 3, 3, 8)), activation="RELU6"
    )


def _dead_channel(net):
    x, weights = net.input(1, 4, 4, 8), net.normal(8, 1, 1, 8) / 3
    weights[0] *= 1e-9
    return net.conv(x, weights=net.const(weights), bias=net.const(8 * [2]), activation="RELU")


def _free_batch(net):
    y = net.dense(net.dense(x := net.input(1, 4, 16), activation="RELU"))
    for tensor in (x, *(op.outputs[0] for op in net.operators)):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    return y


_LAYERS = {
    "pointwise_stride_2": lambda net: net.conv(net.input(1, 7, 8, 8), 16, size=1, stride=2),
    "dense_rank_3": lambda net: net.dense(net.input(1, 8, 64)),
    "dense_rank_5": lambda net: net.dense(net.input(1, 2, 2, 2, 16)),
    "dense_flattening": lambda net: _dense_without_rank(net, 1, 2, 2, 16),
    "dense_merging_rows": lambda net: _dense_without_rank(net, 1, 4, 64),
    "dense_computed_weights": lambda net: net.dense(
        net.input(1, 16),
        weights=net.input(8, 16, name="w"),
        bias=net.const(3 * net.normal(8)),
        activation="RELU",
    ),
    "twelve_groups": lambda net: _grouped(net, 12, 2),
    "groups_of_one": lambda net: _grouped(net, 4, 1),
    "transposed_with_relu6": _transposed_with_relu6,
    "relu6": _relu6,
    "dead_channel": _dead_channel,
    "free_batch": _free_batch,
}
LAYERS = {key: lambda net, build=build: net.model(y=build(net)) for key, build in _LAYERS.items()}
