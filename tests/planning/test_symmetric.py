"""`activations: {symmetric: true}`."""

import pytest

from ptq.formats import model_bytes, read_model
from ptq.ops import spec_of, weights_of
from tests.apps.test_pixels import classifier, input_form
from tests.builder import Net, small_cnn
from tests.judges import worst_snr
from tests.ops.cases import CASES
from tests.shortcuts import extended, kinds, operators, quantized

RULE = {"activations": {"symmetric": True}}
SYMMETRIC = extended("int8-static", RULE)


def with_zero_points(result):
    """The kinds of the operators that write int8 with a zero point; None stands for an input."""
    tensors = read_model(result.to_bytes()).tensors
    found = (t for t in tensors if t.dtype == "int8" and t.form.zero_point.any())
    return {tensor.producer and tensor.producer.kind for tensor in found}


@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize("io", ["float32", "int8"])
def test_only_a_kernel_dictates_a_zero_point(method, io):
    model, data = small_cnn(count=8)
    recipe = extended("int8-static", RULE, {"activations": {"range": method}})
    result = quantized(model, recipe, data, io=io)
    assert with_zero_points(result) == {"SOFTMAX"}
    assert kinds(result) == kinds(quantized(model, "int8-static", data, io=io))
    assert worst_snr(model, result.to_bytes(), data) > 25


@pytest.mark.parametrize("key", [pytest.param(key, marks=pytest.mark.slow) for key in CASES])
def test_every_operator(key):
    net = Net(count=4)
    model = CASES[key](net)
    content = model_bytes(model)
    result = quantized(content, SYMMETRIC, net.data)
    dictated = {op.kind for op in model.operators if spec_of(op).fixed}
    assert with_zero_points(result) <= {*dictated, "SVDF"}  # Its RELU is its type's saturation.
    least_db = 10 if key.startswith("ARG_") else 20  # One near tie changes an index.
    assert worst_snr(content, result.to_bytes(), net.data) > least_db


def test_a_layer_gets_a_symmetric_copy_of_a_dictated_form():
    net = Net(count=8)
    gate = net.op("LOGISTIC", [net.dense(net.input(1, 16))])
    model = net.bytes(y=net.dense(net.reshape(gate, 2, 16)))
    result = quantized(model, SYMMETRIC, net.data)
    assert [op.operands[0].form.zero for op in operators(result) if weights_of(op)] == [0, 0]
    assert worst_snr(model, result.to_bytes(), net.data) > 30


def test_a_rule_makes_only_its_own_operators_symmetric():
    net = Net(count=8)
    x = net.input(1, 16)
    for _ in range(3):
        x = net.dense(x, activation="RELU")
    recipe = extended("int8-static", {"select": {"index": 1}, **RULE})
    layers = operators(quantized(net.bytes(y=x), recipe, net.data), "FULLY_CONNECTED")
    assert [op.outputs[0].form.zero for op in layers] == [0, 0, -128]


def test_an_input_still_takes_raw_pixels():
    model, data = classifier(0, 255)
    result = quantized(model, SYMMETRIC, data, io={"inputs": "uint8"})
    assert input_form(result) == (pytest.approx(1 / 255), 0)
    assert operators(result, "CONV_2D")[0].operands[0].form.zero == 0
