from functools import partial

import numpy as np
import pytest

from ptq.graph import FLOAT, DType, Form, Tensor
from tests.reference.trials import INT8, INT16, UINT8, check, combinations

INT2, INT4, INT32, INT64 = DType.INT2, DType.INT4, DType.INT32, DType.INT64


def weights(t, shape, axis, dtype=None, per_channel=None):
    dtype = dtype or (INT8 if t.dtype is INT16 else t.dtype)
    reach = 2 / np.sqrt(np.prod(shape) / shape[axis])
    if dtype in (UINT8, DType.FLOAT32):
        return t.constant(shape, t.form(reach, dtype))
    count = shape[axis] if (t.pick(True, False) if per_channel is None else per_channel) else 1
    scales = t.scales(reach / 2 ** (dtype.bits - 1), count)
    form = Form(dtype, scales, axis=axis % len(shape) if count > 1 else None)
    return t.constant(shape, form, least=max(dtype.limits[0], -127))


def bias(t, x, w, channels, dtype=None):
    if x.is_float:
        return t.constant([channels])
    dtype = dtype or (INT64 if t.dtype is INT16 else INT32)
    form = Form(dtype, x.form.scale * w.form.scale, axis=0 if w.form.scale.size > 1 else None)
    return Tensor.constant("bias", form.encode(t.values([channels], FLOAT)), form)


def geometry(t, dilates=True):
    fields = dict(zip(["stride_h", "stride_w"], t.sizes(2, most=3), strict=True))
    if dilates:
        fields |= {"dilation_h_factor": t.pick(1, 1, 2), "dilation_w_factor": t.pick(1, 1, 2)}
    return fields | {"padding": t.pick("SAME", "VALID"), **t.activation()}


def bias_option(bias_type):
    return {"quantized_bias_type": "INT32"} if bias_type else {}


def conv(kind, t, bias_type=None, groups=1, **narrow):
    depth, channels = t.sizes(2, least=2)
    x = t.input([t.pick(1, 2), *t.sizes(2, 7, 12), groups * depth])
    w = weights(t, [groups * channels, *t.sizes(2, most=4), depth], 0, **narrow)
    inputs = [x, w, bias(t, x, w, groups * channels, bias_type)]
    return t.model(kind, inputs, t.form(), "Conv2D", **geometry(t), **bias_option(bias_type))


def depthwise(kind, t, **narrow):
    depth, times = t.pick(2, 5, 8), t.pick(1, 1, 3)
    x = t.input([t.pick(1, 2), *t.sizes(2, 7, 12), depth])
    w = weights(t, [1, *t.sizes(2, most=4), depth * times], 3, **narrow)
    inputs = [x, w, bias(t, x, w, depth * times)]
    return t.model(kind, inputs, t.form(), "DepthwiseConv2D", depth_multiplier=times, **geometry(t))


def transposed(kind, t, **narrow):
    fields, size, kernel = geometry(t, dilates=False), t.sizes(2, 5, 12), t.sizes(2, most=4)
    reach = kernel if fields["padding"] == "VALID" else 1
    small = np.subtract(size, reach) // [fields["stride_h"], fields["stride_w"]] + 1
    x, w = t.input([2, *small.tolist(), 3]), weights(t, [4, *kernel, 3], 0, **narrow)
    inputs = [t.ints([2, *size, 4]), w, x, bias(t, x, w, 4)]
    return t.model(kind, inputs, t.form(), "TransposeConv", **fields)


def dense(kind, t, bias_type=None, has_bias=True, **narrow):
    depth, units = 4 * t.pick(1, 5, 16), t.pick(3, 32)
    x, w = t.input([*t.sizes(2), depth]), weights(t, [units, depth], 0, **narrow)
    inputs = [x, w, bias(t, x, w, units, bias_type) if has_bias else None]
    fields = {flag: t.pick(False, True) for flag in ("keep_num_dims", "asymmetric_quantize_inputs")}
    fields |= t.activation() | bias_option(bias_type)
    return t.model(kind, inputs, t.form(), "FullyConnected", **fields)


def matmul(kind, t, **narrow):
    rows, depth, columns = t.sizes(3, 2, 12)
    adj_x, adj_y = t.pick(False, True), t.pick(False, True)
    # With two batch axes longer than 1, LiteRT's hybrid kernel mixes up the scales of the rows.
    x = t.input([1 if narrow else 2, 3, *([depth, rows] if adj_x else [rows, depth])])
    shape = [
        *t.pick([], [3], [1 if narrow else 2, 1]),
        *([columns, depth] if adj_y else [depth, columns]),
    ]
    w = weights(t, shape, -1 - adj_y, **narrow) if narrow else t.input(shape, t.form(0.5))
    fields = {"adj_x": adj_x, "adj_y": adj_y, "asymmetric_quantize_inputs": t.pick(False, True)}
    return t.model(kind, [x, w], t.form(), "BatchMatMul", **fields)


def lookup(kind, t, **narrow):
    indices = t.given(t.rng.integers(0, 9, 5, np.int32))
    return t.model(kind, [indices, weights(t, [9, 16], 0, **narrow)], FLOAT)


@pytest.mark.slow
@combinations(
    {
        "CONV_2D": (conv, "fbhB", "fbh"),
        "CONV_2D:grouped": (partial(conv, groups=3), "fbh", "fbh"),
        "CONV_2D:int32_bias": (partial(conv, bias_type=INT32), "h", "h"),
        "CONV_2D:int4": (partial(conv, dtype=INT4), "bh", "b"),
        "DEPTHWISE_CONV_2D": (depthwise, "fbhB", "fbh"),
        "DEPTHWISE_CONV_2D:int4": (partial(depthwise, dtype=INT4), "b", "b"),
        "TRANSPOSE_CONV": (transposed, "fbh", "fbh"),
        "FULLY_CONNECTED": (dense, "fbhB", "fbh"),
        "FULLY_CONNECTED:no_bias": (partial(dense, has_bias=False), "fbh", "fbh"),
        "FULLY_CONNECTED:int32_bias": (partial(dense, bias_type=INT32), "h", "h"),
        "FULLY_CONNECTED:int4": (partial(dense, dtype=INT4), "bh", ""),
        "FULLY_CONNECTED:int4_per_tensor": (partial(dense, dtype=INT4, per_channel=False), "", "b"),
        "FULLY_CONNECTED:int2": (partial(dense, dtype=INT2), "b", ""),
        "BATCH_MATMUL": (matmul, "fbh", "fbh"),
        "BATCH_MATMUL:weights": (partial(matmul, dtype=INT8, per_channel=False), "bh", "b"),
    }
)
def test_kernel_follows_the_runtime(kind, draw, dtype, runtime):
    check(partial(draw, kind), dtype, runtime)


@combinations(
    {
        "CONV_2D": (partial(conv, dtype=INT8), "f", ""),
        "CONV_2D:int4": (partial(conv, dtype=INT4), "f", ""),
        "DEPTHWISE_CONV_2D": (partial(depthwise, dtype=INT8, per_channel=True), "f", ""),
        "TRANSPOSE_CONV": (partial(transposed, dtype=INT8, per_channel=True), "f", ""),
        "FULLY_CONNECTED": (partial(dense, dtype=INT8), "f", ""),
        "FULLY_CONNECTED:int4": (partial(dense, dtype=INT4), "f", ""),
        "BATCH_MATMUL": (partial(matmul, dtype=INT8), "f", ""),
        "EMBEDDING_LOOKUP": (partial(lookup, dtype=INT8), "f", ""),
        "EMBEDDING_LOOKUP:int4": (partial(lookup, dtype=INT4), "f", ""),
        "EMBEDDING_LOOKUP:int2": (partial(lookup, dtype=INT2), "f", ""),
    }
)
def test_hybrid_kernel_follows_litert(kind, draw, dtype, runtime):
    check(partial(draw, kind), dtype, runtime)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_blockwise_weights_follow_the_optimized_kernels(kind):
    def draw(t):
        scales = Tensor.constant("scales", t.scales(0.02, (8, 3)).astype(np.float16))
        w = t.constant([8, 96], Form(INT4, scales.real().ravel(), block_size=32))
        w.block_scales = scales
        if kind == "EMBEDDING_LOOKUP":
            return t.model(kind, [t.given(t.rng.integers(0, 8, 5, np.int32)), w], FLOAT)
        return t.model(kind, [t.input([3, 96]), w, t.constant([8])], FLOAT, "FullyConnected")

    check(draw, DType.FLOAT32, "undelegated")
