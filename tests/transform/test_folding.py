"""Files whose weights are already float16, integers behind a DEQUANTIZE, or sparse."""

import io
import zipfile

import numpy as np
import pytest

from ptq.formats import model_bytes, read_model
from ptq.formats.reader import densified
from ptq.graph import DType, Form
from ptq.graph.buffers import Stored
from ptq.ops.precision import unconverted
from tests.builder import Net, small_cnn
from tests.judges import worst_snr
from tests.pruned import pruned_cnn, sparse
from tests.shortcuts import kinds, operators, quantized

MODEL, DATA = small_cnn()
RECIPES = ["fp16", "int8-weight-only", "int8-dynamic", "int8-static", "int16x8"]


@pytest.mark.parametrize("second", RECIPES)
@pytest.mark.parametrize("first", ["fp16", "int8-weight-only"])
def test_narrow_weights_can_be_quantized_again(first, second):
    narrow = quantized(MODEL, first).to_bytes()
    result = quantized(narrow, second, DATA, io="int8" if second == "int8-static" else None)
    least = 120 if second in ("fp16", first) else 35 if second == "int8-static" else 43
    assert worst_snr(narrow, result.to_bytes(), DATA) > least
    assert len(result.to_bytes()) <= len(narrow) * (1 if first == "fp16" else 1.1)
    # A dynamic model's one depthwise layer is weight-only.
    count = kinds(result).count("DEQUANTIZE") - (second == "int8-dynamic")
    assert bool(count) == (second not in ("int8-static", "int8-dynamic"))


def test_fake_quantized_weights_and_float16_biases_are_folded():
    net = Net()
    integers = net.op("QUANTIZE", [net.weights(64, 1, 1, 8)], dtype="int8")
    integers.form = Form.per_tensor(DType.INT8, 0.01)
    weights = net.op("DEQUANTIZE", [integers], version=2)
    bias = net.op("DEQUANTIZE", [net.const(net.normal(64), np.float16)], version=3)
    model = net.bytes(y=net.conv(net.input(1, 4, 4, 8), weights=weights, bias=bias))
    result = quantized(model, "int8-dynamic")
    assert kinds(result) == ["CONV_2D"]
    assert worst_snr(model, result.to_bytes(), net.data) > 43


def sparse_model(density, block=1):
    net = Net()
    values = net.normal(64, 128) * np.repeat(net.rng.random((64, 128 // block)) < density, block, 1)
    assert np.array_equal(densified(sparse(values, block)), values)
    weights = net.op("DENSIFY", [sparse(values, block)])
    return net.bytes(y=net.dense(net.input(2, 128), weights=weights)), net.data


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights_become_dense_integers(block):
    model, data = sparse_model(0.5, block)
    result = quantized(model, "int8-static", data, io="int8")
    assert kinds(result) == ["FULLY_CONNECTED"]
    assert worst_snr(model, result.to_bytes(), data) > 34


@pytest.mark.parametrize("recipe", RECIPES)
def test_very_sparse_model_never_grows(recipe):
    model, data = sparse_model(0.08)
    result = quantized(model, recipe, data)
    assert len(result.to_bytes()) <= len(model) + 100
    assert worst_snr(model, result.to_bytes(), data) > 120


@pytest.mark.parametrize("recipe", ["fp16", "int8-weight-only", "int8-dynamic"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_pruned_cnn_keeps_its_sparse_kernels_and_mixes_no_float_types(dtype, recipe):
    model, data = pruned_cnn(dtype)
    result = quantized(model, recipe, data)
    assert kinds(result).count("DENSIFY") == 2 and len(result.to_bytes()) < 1.02 * len(model)
    for op in operators(result, "CONV_2D") + operators(result, "DEPTHWISE_CONV_2D"):
        weights, bias = (unconverted(tensor).dtype is DType.FLOAT16 for tensor in op.inputs[1:])
        assert op.inputs[1].is_float and weights == bias
    assert worst_snr(model, result.to_bytes(), data) > 35


@pytest.mark.parametrize(("target", "count"), [("litert", 2), ("tflite-micro", 0)])
def test_passes_rescale_pruned_weights_only_where_they_must_become_dense(target, count):
    model, data = pruned_cnn("float16")
    recipe = {"extends": "int8-static", "prepare": ["equalize"]}
    result = quantized(model, recipe, data, target=target, io="int8")
    assert kinds(result).count("DENSIFY") == count
    assert worst_snr(model, result.to_bytes(), data) > 25


def with_metadata(**entries):
    model = read_model(MODEL)
    model.metadata = [(name, Stored(content)) for name, content in entries.items()]
    file = io.BytesIO(model_bytes(model))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    return file.getvalue()


def test_metadata_survives_unless_it_goes_stale():
    stale = ["OfflineMemoryAllocation", "model_control_dependencies", "reduced_precision_support"]
    model = with_metadata(min_runtime_version=b"99.0.0", own=b"mine", **dict.fromkeys(stale, b"?"))
    result = quantized(model, "int8-static", DATA)
    found = {n: b.read().tobytes().rstrip(b"\0") for n, b in read_model(result.to_bytes()).metadata}
    assert found == {"min_runtime_version": b"2.10.0", "own": b"mine"}
    assert all(name in str(result.report) for name in stale)
    assert zipfile.ZipFile(io.BytesIO(result.to_bytes())).read("labels.txt") == b"cat\ndog"


def test_descriptions_of_float_inputs_bring_a_warning_when_those_change():
    model = with_metadata(TFLITE_METADATA=b"described")
    assert quantized(model, "int8-static", DATA).report.warnings == []
    assert "TFLITE_METADATA" in quantized(model, "int8-static", DATA, io="uint8").report.warnings[0]
