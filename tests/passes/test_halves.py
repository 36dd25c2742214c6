"""Models that compute in float16 are quantized like those in float32."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.graph import DType, Options, Tensor
from ptq.graph.forms import PLAIN
from tests.builder import Net, small_cnn
from tests.judges import worst_snr
from tests.shortcuts import kinds, operators, quantized
from tests.state.models import Program


def halved(model, data):
    model = read_model(model)
    for tensor in (tensor for tensor in model.tensors if tensor.is_float):
        if tensor.is_constant:
            tensor.buffer = Tensor.constant("", tensor.stored().astype(np.float16)).buffer
        tensor.form = PLAIN[DType.FLOAT16]
    return model_bytes(model), {name: values.astype(np.float16) for name, values in data.items()}


def port_types(result):
    [graph, *_] = read_model(result.to_bytes()).subgraphs
    return {tensor.dtype for tensor in graph.inputs + graph.outputs}


def two_layers():
    net = Net(count=16)
    return net.bytes(y=net.dense(net.dense(net.input(4, 64), 96, "RELU"))), net.data


@pytest.mark.parametrize(
    ("recipe", "least"), [("int8-weight-only", 38), ("int8-dynamic", 36), ("int8-static", 32)]
)
def test_layers_shrink_and_the_inputs_and_outputs_keep_their_type(recipe, least):
    model, data = halved(*two_layers())
    result = quantized(model, recipe, data)
    assert [op.got for op in result.report.operators] == [result.report.operators[0].asked] * 2
    assert port_types(result) == {"float16"}
    assert "float16 in, float16 out" in str(result.report)
    assert len(result.to_bytes()) < 0.7 * len(model)
    assert worst_snr(model, result.to_bytes(), data) > least


@pytest.mark.slow
def test_an_integer_model_is_checked_against_the_half_precision_one():
    model, data = halved(*small_cnn())
    result = Quantizer(model).quantize("int8-static", data, io="int8", trust_data=True)
    assert port_types(result) == {"int8"}
    assert not {"CAST", "QUANTIZE", "DEQUANTIZE"} & {*kinds(result)}
    [error] = result.report.error
    assert (error.kind, error.snr_db > 25) == ("scores", True)


def test_casts_around_a_half_precision_part_fall_away():
    net = Net(count=16)
    table = net.const(net.normal(200, 64), np.float16)
    ids = net.input(samples=net.rng.integers(0, 200, (16, 4), np.int32), name="ids")
    rows = net.op("GATHER", [table, ids], (4, 64), Options("GatherOptions"), dtype="float16")
    x = net.op("CAST", [net.input(4, 64)], dtype="float16", version=5)
    total = net.op("ADD", [rows, x], options=Options("AddOptions"), dtype="float16")
    model = net.bytes(y=net.dense(net.op("CAST", [total], version=5)))
    result = quantized(model, "int8-static", net.data, io="int8")
    assert kinds(result) == ["GATHER", "ADD", "FULLY_CONNECTED"]
    assert worst_snr(model, result.to_bytes(), net.data) > 32


def test_a_loop_agrees_with_its_body():
    net = Program(count=8)
    [y] = net.repeat(2, lambda body, x: [body.dense(x, 64)], net.dense(net.input(1, 64), 64))
    model, data = halved(*net.done(y=y))
    result = quantized(model, "int8-dynamic")
    assert [op.inputs[1].dtype for op in operators(result, "FULLY_CONNECTED")] == ["int8"] * 2
    assert worst_snr(model, result.to_bytes(), data) > 34


@pytest.mark.parametrize("recipe", ["fp16", "int8-weight-only"])
def test_a_run_that_changes_nothing_says_so(recipe):
    model, _ = two_layers()
    first = quantized(model, recipe)
    assert first.report.warnings == []
    [warning] = quantized(first.to_bytes(), recipe).report.warnings
    assert f"{recipe} changes nothing" in warning
    assert Quantizer(first.to_bytes()).plan(recipe).warnings == [warning]
    assert quantized(first.to_bytes(), "int4-weight-only").report.warnings == []
