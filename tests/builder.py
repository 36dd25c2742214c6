"""Builds small float models for tests."""

import numpy as np

from ptq.formats import model_bytes
from ptq.graph import DType, Model, Operator, Options, Signature, Subgraph, Tensor
from ptq.graph.forms import PLAIN


class Net:
    """One subgraph under construction, with seeded weights and samples."""

    def __init__(self, seed=0, count=32):
        self.rng = np.random.default_rng(seed)
        self.count = count
        self.inputs, self.data, self.operators = {}, {}, []

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def input(self, *shape, name="x", samples=None):
        """An input; `samples` has them on axis 0, and is noise by default."""
        self.data[name] = self.normal(self.count, *shape) if samples is None else samples
        values = self.data[name]
        self.inputs[name] = Tensor(name, values.shape[1:], PLAIN[DType(values.dtype.name)])
        return self.inputs[name]

    def const(self, values, dtype=np.float32):
        return Tensor.constant(f"const{len(self.operators)}", np.asarray(values, dtype))

    def ints(self, values):
        return self.const(values, np.int32)

    def weights(self, *shape, axis=0):
        """Weights that keep the signal's size, with channels of different sizes."""
        gains = self.rng.uniform(0.5, 1.5, [n if i == axis else 1 for i, n in enumerate(shape)])
        return self.const(self.normal(*shape) * gains / np.sqrt(np.prod(shape) / shape[axis]))

    def op(self, kind, inputs, shape=None, options=None, dtype="float32", version=1, name=None):
        """An operator with one output, by default shaped like its first input."""
        shape = inputs[0].shape if shape is None else shape
        return self.op_n(kind, inputs, [shape], options, dtype, version, name)[0]

    def op_n(self, kind, inputs, shapes, options=None, dtype="float32", version=1, name=None):
        name = name or f"{kind.lower()}{len(self.operators)}"
        outputs = [
            Tensor(f"{name}:{i}" if i else name, tuple(shape), PLAIN[DType(dtype)])
            for i, shape in enumerate(shapes)
        ]
        self.operators.append(Operator(kind, list(inputs), outputs, options, version))
        return outputs

    def dense(self, x, units=32, activation="NONE", weights=None, bias=True, name=None):
        weights = weights or self.weights(units, x.shape[-1])
        units = weights.shape[0]
        if bias is True:
            bias = self.const(0.3 * self.normal(units))
        keep = len(x.shape) > 2
        options = Options(
            "FullyConnectedOptions", fused_activation_function=activation, keep_num_dims=keep
        )
        shape = (*x.shape[:-1], units)
        version = 5 if keep else 1
        return self.op(
            "FULLY_CONNECTED",
            [x, weights, bias or None],
            shape,
            options,
            version=version,
            name=name,
        )

    def conv(self, x, channels=8, size=3, stride=1, activation="NONE", weights=None, bias=None):
        weights = weights or self.weights(channels, size, size, x.shape[-1])
        return self._convolve("CONV_2D", "Conv2DOptions", x, weights, 0, bias, stride, activation)

    def depthwise(self, x, multiplier=1, stride=1, activation="NONE", weights=None, bias=None):
        weights = weights or self.weights(1, 3, 3, x.shape[-1] * multiplier, axis=3)
        kind, table = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        return self._convolve(
            kind, table, x, weights, 3, bias, stride, activation, depth_multiplier=multiplier
        )

    def _convolve(self, kind, table, x, weights, axis, bias, stride, activation, **fields):
        channels = weights.shape[axis]
        bias = bias or self.const(0.3 * self.normal(channels))
        options = Options(
            table, stride_h=stride, stride_w=stride, fused_activation_function=activation, **fields
        )
        shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), channels)
        return self.op(kind, [x, weights, bias], shape, options)

    def binary(self, kind, a, b):
        """ADD, SUB, MUL or DIV."""
        shape = np.broadcast_shapes(a.shape, b.shape)
        return self.op(kind, [a, b], shape, Options(f"{kind.title()}Options"))

    def reshape(self, x, *shape):
        return self.op("RESHAPE", [x, self.ints(shape)], shape)

    def softmax(self, x):
        return self.op("SOFTMAX", [x], options=Options("SoftmaxOptions", beta=1.0))

    def signature(self, key="serving_default", **outputs):
        graph = Subgraph(key, list(self.inputs.values()), list(outputs.values()), self.operators)
        return Signature(key, graph, dict(self.inputs), outputs)

    def model(self, **outputs):
        signature = self.signature(**outputs)
        return Model([signature.subgraph], [signature])

    def bytes(self, **outputs):
        return model_bytes(self.model(**outputs))


def small_cnn(seed=0, count=32):
    """A residual classifier and its samples."""
    net = Net(seed, count)
    x = net.conv(net.input(1, 8, 8, 3), 16, activation="RELU")
    y = net.conv(net.depthwise(x, activation="RELU"), 16, size=1)
    x = net.conv(net.binary("ADD", x, y), 16, stride=2, activation="RELU")
    pool = Options(
        "Pool2DOptions", padding="VALID", stride_h=2, stride_w=2, filter_height=2, filter_width=2
    )
    x = net.reshape(net.op("AVERAGE_POOL_2D", [x], (1, 2, 2, 16), pool), 1, 64)
    return net.bytes(y=net.softmax(net.dense(x, 10, name="logits"))), net.data
