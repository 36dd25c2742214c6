"""Sparse constants, and a pruned CNN."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ptq.graph import Options, Tensor
from tests.builder import Net


def sparse(values, block=1, dtype=np.float32):
    """A matrix or 1x1 filters with the rows compressed, in blocks of `block` columns."""
    blocks = values.reshape(len(values), -1, block)
    kept = blocks.any(2)

    def vector(numbers):
        return schema.Int32VectorT(values=np.asarray(numbers, np.int32))

    outer = [schema.DimensionMetadataT(format=0, denseSize=n) for n in values.shape[:-1]]
    columns = schema.DimensionMetadataT(
        format=1,
        arraySegmentsType=1,
        arraySegments=vector([0, *np.cumsum(kept.sum(1))]),
        arrayIndicesType=1,
        arrayIndices=vector(np.nonzero(kept)[1]),
    )
    inner = [schema.DimensionMetadataT(format=0, denseSize=block)] * (block > 1)
    tensor = Tensor.constant("sparse", blocks[kept].astype(dtype))
    tensor.shape = values.shape
    tensor.sparsity = schema.SparsityParametersT(
        traversalOrder=np.arange(values.ndim + len(inner), dtype=np.int32),
        blockMap=np.array([values.ndim - 1], np.int32) if inner else None,
        dimMetadata=[*outer, columns, *inner],
    )
    return tensor


def pruned_cnn(dtype):
    """A model that XNNPACK runs with its sparse kernels, and its samples."""
    net = Net(count=4)

    def widened(tensor):
        return tensor if dtype == "float32" else net.op("DEQUANTIZE", [tensor], version=3)

    def dense(*shape):
        return widened(net.const(0.3 * net.normal(*shape), dtype))

    def pruned(*shape):
        values = net.normal(*shape) * (net.rng.random(shape) < 0.05)
        return widened(net.op("DENSIFY", [sparse(values, dtype=dtype)], dtype=dtype))

    def padded(x, kind, table, filters, channels, stride, **fields):
        """A 3x3 layer behind a PAD: those kernels take no SAME."""
        _, side, _, depth = x.shape
        sides = net.ints([[0, 0], [1, 1], [1, 1], [0, 0]])
        x = net.op("PAD", [x, sides], (1, side + 2, side + 2, depth))
        options = Options(table, padding="VALID", stride_h=stride, stride_w=stride, **fields)
        shape = 1, side // stride, side // stride, channels
        return net.op(kind, [x, filters, dense(channels)], shape, options)

    x = padded(net.input(1, 16, 16, 3), "CONV_2D", "Conv2DOptions", dense(64, 3, 3, 3), 64, 2)
    depthwise = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
    for _ in range(2):
        x = padded(x, *depthwise, dense(1, 3, 3, 64), 64, 1, depth_multiplier=1)
        x = net.conv(x, activation="RELU", weights=pruned(64, 1, 1, 64), bias=dense(64))
        net.operators[-1].options = net.operators[-1].options.replace(padding="VALID")
    y = net.op("DEPTH_TO_SPACE", [x], (1, 16, 16, 16), Options("DepthToSpaceOptions", block_size=2))
    return net.bytes(y=y), net.data
