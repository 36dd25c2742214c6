"""Each operator's export computes what LiteRT computes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ptq import Quantizer
from ptq.errors import ModelError
from ptq.export.onnx.conversion import CONVERTERS
from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Operator, Options, Tensor
from tests.builder import Net
from tests.export.runtimes import exported, kinds, on_onnxruntime, on_opencv, onnx_outputs
from tests.judges import outputs, snr
from tests.ops.cases import CASES, IMAGE

COUNT = 8
SUPPORTED = [key for key in CASES if key.partition(":")[0] in CONVERTERS]


def built(key):
    net = Net(count=COUNT)
    return model_bytes(CASES[key](net)), net.data


def assert_agrees(model, data):
    got = onnx_outputs(model, data)
    for name, want in outputs(model, data).items():
        assert got[name].shape == want.shape
        assert snr(want, got[name]) > 120


@pytest.mark.parametrize("key", SUPPORTED)
def test_float(key):
    assert_agrees(*built(key))


@cache
def quantized(recipe):
    """Each case's quantized model. They are calibrated together, in one child process."""
    signatures, samples = [], []
    for key in SUPPORTED:
        model, data = built(key)
        signatures.append(replace(read_model(model).signatures[0], key=key))
        samples += [(key, {name: x[i] for name, x in data.items()}) for i in range(COUNT)]
    together = model_bytes(Model([entry.subgraph for entry in signatures], signatures))
    result = Quantizer(together).quantize(recipe, data=samples, check=False)
    entries = read_model(result.to_bytes()).signatures
    return {entry.key: model_bytes(Model([entry.subgraph], [entry])) for entry in entries}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "runtime"),
    [("int8-static", on_onnxruntime), ("int8-static", on_opencv), ("int16x8", on_onnxruntime)],
)
@pytest.mark.parametrize("key", SUPPORTED)
def test_quantized(key, recipe, runtime):
    (original, data), model = built(key), quantized(recipe)[key]
    tflite, got = outputs(model, data), onnx_outputs(model, data, runtime)
    for name, want in outputs(original, data).items():
        assert got[name].shape == want.shape
        assert snr(want, got[name]) > min(snr(want, tflite[name]), 100) - 1.5


@pytest.mark.parametrize("key", sorted(CASES.keys() - SUPPORTED))
def test_other_operators_are_named(key):
    with pytest.raises(ModelError, match=f"{key}: this operator is not supported"):
        exported(built(key)[0])


def _mean(keep, shape, axes):
    options = Options("ReducerOptions", keep_dims=keep)
    return lambda net, x: net.op("MEAN", [x, net.ints(axes)], shape, options)


def _strided(net, x):
    bounds = map(net.ints, ([0, -1, 6, 1], [1, 0, 0, 3], [1, 1, -2, 1]))
    options = Options("StridedSliceOptions", shrink_axis_mask=0b10, end_mask=0b100)
    return net.op("STRIDED_SLICE", [x, *bounds], (1, 4, 2), options)


def _mediapipe(net, x):
    y = Tensor("y", (1, 12, 16, 3))
    opaque = {"custom_options": np.array([1, 2, 2], "<i4").tobytes()}
    operands = [x, net.weights(3, 2, 2, 4), net.const(net.normal(3))]
    net.operators.append(
        Operator("CUSTOM", operands, [y], custom_code="Convolution2DTransposeBias", opaque=opaque)
    )
    return y


# Each is a function of a convolution's result, with the transposes that the whole model may have.
AFTER_CONVOLUTION = {
    "channel constant": (lambda net, x: net.binary("MUL", x, net.const(net.normal(4))), 2),
    "lower rank": (lambda net, x: net.binary("ADD", x, net.input(8, 4, name="z")), 2),
    "other input": (lambda net, x: net.binary("SUB", net.input(*IMAGE, name="z"), x), 3),
    "mean": (_mean(False, (1, 4), [1, 2]), 1),
    "mean of rows": (_mean(False, (1, 8, 4), [-3]), 2),
    "kept mean": (_mean(True, (1, 6, 8, 1), [3]), 2),
    "strided slice": (_strided, 2),
    "to NCHW": (lambda net, x: net.op("TRANSPOSE", [x, net.ints([0, 3, 1, 2])], (1, 4, 6, 8)), 1),
    "pad": (
        lambda net, x: net.conv(
            net.op("PAD", [x, net.ints([[0, 0], [1, 2], [0, 3], [4, 0]])], (1, 9, 11, 8))
        ),
        2,
    ),
    "concatenation": (
        lambda net, x: net.op(
            "CONCATENATION",
            [x, net.conv(x)],
            (1, 6, 8, 12),
            Options("ConcatenationOptions", axis=-1),
        ),
        2,
    ),
    "split": (
        lambda net, x: net.op_n(
            "SPLIT", [net.ints(2), x], 2 * [(1, 6, 4, 4)], Options("SplitOptions", num_splits=2)
        )[1],
        2,
    ),
    "reverse": (lambda net, x: net.op("REVERSE_V2", [x, net.ints([1])]), 2),
    "shape": (
        lambda net, x: net.op("SHAPE", [x], (4,), Options("ShapeOptions", out_type=2), "int32"),
        1,
    ),
    "softmax": (Net.softmax, 2),
    "mediapipe": (_mediapipe, 2),
}


@pytest.mark.parametrize("key", AFTER_CONVOLUTION)
def test_channels_stay_first_where_they_can(key):
    build, transposes = AFTER_CONVOLUTION[key]
    net = Net(count=2)
    model = net.bytes(y=build(net, net.conv(net.input(*IMAGE), 4)))
    assert_agrees(model, net.data)
    assert kinds(exported(model)).count("Transpose") == transposes


@pytest.mark.parametrize("kind", ["NEG", "SQUARE", "SIN", "COS", "FLOOR", "POW", "FLOOR_MOD"])
def test_float_only_operators(kind):
    net = Net(count=2)
    x = net.input(samples=net.rng.uniform(0.5, 4, (2, 3, 5)).astype(np.float32))
    operands = [x, net.const([-1.5])] if kind in ("POW", "FLOOR_MOD") else [x]
    assert_agrees(net.bytes(y=net.op(kind, operands)), net.data)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_any_batch_height_and_width(stride):
    net = Net()
    x = net.input(*IMAGE)
    y = net.conv(x, stride=stride)
    z = net.op(
        "RESIZE_BILINEAR", [y, net.ints([5, 3])], (1, 5, 3, 8), Options("ResizeBilinearOptions")
    )
    w = net.dense(y, 6)
    for tensor in (x, y, w):
        tensor.shape_signature = (-1, -1, -1, tensor.shape[3])
    z.shape_signature = (-1, 5, 3, 8)
    model = net.bytes(z=z, w=w)
    for shape in [(3, 7, 10, 4), (2, 12, 5, 4)]:
        assert_agrees(model, {"x": net.normal(1, *shape)})
