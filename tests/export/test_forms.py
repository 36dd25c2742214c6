"""Every recipe's types, scales and weights arrive in ONNX."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import to_array

from ptq import Quantizer
from ptq.formats import read_model
from ptq.graph import DType, Form, Tensor
from ptq.runtime.backends import open_backend
from tests.builder import Net, small_cnn
from tests.export.runtimes import exported, kinds, on_onnxruntime, on_opencv, onnx_outputs
from tests.judges import SHARED, needs_zoo, outputs, snr

MODEL, DATA = small_cnn()
OPSETS = {
    **dict.fromkeys(["fp16", "int8-weight-only", "int8-dynamic", "int8-static"], 13),
    **dict.fromkeys(["int4-weight-only", "int4-dynamic", "int4-static", "int16x8"], 21),
}


@cache
def quantized(name, io="float32"):
    return Quantizer(MODEL).quantize({"extends": name, "io": io}, data=DATA, check=False).to_bytes()


def loss(model, **how):
    """The decibels that the export loses against the quantized model."""
    want = outputs(MODEL, DATA)["y"]
    return snr(want, outputs(model, DATA)["y"]) - snr(want, onnx_outputs(model, DATA, **how)["y"])


@pytest.mark.parametrize("recipe", OPSETS)
def test_recipes_keep_their_quality_in_the_lowest_opset(recipe):
    assert loss(quantized(recipe)) < 1.5
    assert exported(quantized(recipe)).opset_import[0].version == OPSETS[recipe]


@pytest.mark.parametrize("recipe", ["fp16", "int8-weight-only", "int8-static"])
def test_opencv(recipe):
    assert loss(quantized(recipe), runtime=on_opencv) < 1.5


@pytest.mark.parametrize("recipe", ["fp16", "int8-weight-only", "int4-weight-only"])
def test_float_compute_stays_float(recipe):
    model = quantized(recipe)
    assert snr(outputs(model, DATA)["y"], onnx_outputs(model, DATA)["y"]) > 120


@pytest.mark.parametrize(
    ("recipe", "io"), [("int8-static", "int8"), ("int8-static", "uint8"), ("int16x8", "int16")]
)
def test_integer_inputs_and_outputs(recipe, io):
    model = quantized(recipe, io)
    proto, form = exported(model), read_model(model).entries[0].inputs["x"].form
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert loss(model) < 1.5
    for value in (*proto.graph.input, *proto.graph.output):
        assert onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) == io
    assert float(metadata["input.x.scale"]) == form.step
    assert int(metadata["input.x.zero_point"]) == form.zero


@pytest.mark.parametrize("recipe", ["int8-static", "int16x8", "int4-static"])
def test_scales_and_rounded_weights_are_kept(recipe):
    proto = exported(quantized(recipe))
    stored = {tensor.name: to_array(tensor) for tensor in proto.graph.initializer}
    producers = {node.output[0]: node for node in proto.graph.node}
    conv = next(node for node in proto.graph.node if node.op_type == "Conv")
    values, scale, zero_point = (stored[name] for name in producers[conv.input[1]].input)
    operators = read_model(quantized(recipe)).operators
    weights = next(op for op in operators if op.kind == "CONV_2D").inputs[1]
    steps = values.astype(int).transpose(2, 3, 1, 0) - zero_point.astype(int)
    np.testing.assert_array_equal(steps, weights.stored().transpose(1, 2, 3, 0))
    np.testing.assert_array_equal(scale, weights.form.scale)


def test_onnxruntime_fuses_every_layer(tmp_path):
    proto, options = exported(quantized("int8-static")), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    fused = kinds(onnx.load(tmp_path / "fused.onnx"))
    assert not {"Conv", "FusedConv", "Add", "Gemm", "AveragePool"} & {*fused}
    assert kinds(proto).count("Transpose") == 2


def test_large_products_do_not_saturate():
    net = Net()
    x = net.input(samples=net.rng.uniform(0.8, 1, (8, 1, 4, 4, 32)).astype(np.float32))
    weights = net.const(net.rng.uniform(0.8, 1, (8, 3, 3, 32)))
    model = net.bytes(y=net.conv(x, weights=weights))
    model = Quantizer(model).quantize("int8-static", data=net.data, check=False).to_bytes()
    assert snr(outputs(model, net.data)["y"], onnx_outputs(model, net.data)["y"]) > 120


@pytest.mark.parametrize("recipe", ["int8-weight-only", "int8-dynamic", "int4-dynamic"])
def test_a_tied_table_is_stored_once(recipe):
    net = Net(count=4)
    table = net.weights(512, 128)
    tokens = net.input(samples=net.rng.integers(0, 512, (4, 6), np.int32))
    rows = net.op("EMBEDDING_LOOKUP", [tokens, table], (6, 128))
    model = net.bytes(y=net.dense(rows, weights=table, bias=False))
    model = Quantizer(model).quantize(recipe).to_bytes()
    assert sum(np.prod(t.dims) == table.size for t in exported(model).graph.initializer) == 1
    least = 120 if recipe == "int8-weight-only" else 42.5
    assert snr(outputs(model, net.data)["y"], onnx_outputs(model, net.data)["y"]) > least


def test_int2_weights_are_widened():
    net = Net(count=2)
    stored = net.rng.integers(-2, 2, (8, 16), np.int8)
    narrow = Tensor.constant("narrow", stored, Form.per_tensor(DType.INT2, 0.5))
    weights = net.op("DEQUANTIZE", [narrow], version=7)
    model = net.bytes(y=net.dense(net.input(1, 16), weights=weights, bias=False))
    assert snr(net.data["x"] @ (0.5 * stored.T), onnx_outputs(model, net.data)["y"]) > 120


@needs_zoo
@pytest.mark.parametrize(
    "name",
    ["dilated_conv_dynamic", "face_detection_full_range_sparse", "kws.int16x8", "autoencoder.int8"],
)
def test_files_of_other_tools(name):
    path = SHARED / "zoo" / "graphs" / f"{name}.tflite"
    model, rng = read_model(path), np.random.default_rng(0)
    feed = {
        key: x.form.encode(rng.random([9 if n < 0 else n for n in x.open_shape]))
        for key, x in model.entries[0].inputs.items()
    }
    proto, want = exported(path), open_backend("litert", model).run(0, feed)
    for y, got in zip(proto.graph.output, on_onnxruntime(proto)(feed), strict=True):
        form = model.entries[0].outputs[y.name].form
        assert snr(form.decode(want[y.name]), form.decode(got)) > {"kws.int16x8": 71}.get(name, 115)
