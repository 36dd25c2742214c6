"""Graphs that are easy to rewire wrongly, under each plain recipe."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import ptq
from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Options
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import kinds, operators, quantized

FLOORS = {"fp16": 68, "int8-weight-only": 40, "int8-dynamic": 37, "int8-static": 32, "int16x8": 40}
SHAPES = {}


def shape(build):
    SHAPES[build.__name__] = build
    return build


@shape
def weights_read_twice(net):
    weights = net.weights(64, 64)
    return net.model(y=net.dense(net.dense(net.input(2, 64), weights=weights), weights=weights))


@shape
def one_buffer_in_two_shapes(net):
    weights = net.weights(32, 64)
    turned = replace(weights, shape=(64, 32))
    return net.model(y=net.dense(net.dense(net.input(2, 64), weights=weights), weights=turned))


@shape
def bias_shared_by_loud_and_quiet(net):
    bias, loud = net.const(net.normal(32)), net.input(name="z", samples=300 * net.normal(32, 2, 64))
    return net.model(y=net.dense(net.input(2, 64), bias=bias), w=net.dense(loud, bias=bias))


@shape
def dead_channels(net):
    weights = net.normal(8, 3, 3, 8) * np.reshape([0, 1e-8, 1e-35, *[0.1] * 5], (8, 1, 1, 1))
    x = net.input(1, 5, 5, 8)
    return net.model(
        y=net.conv(x, weights=net.const(weights), bias=net.const([9, -9, 7, *[0] * 5]))
    )


@shape
def activation_that_is_always_zero(net):
    x = net.input(2, 64)
    silent = net.dense(x, activation="RELU", bias=net.const(np.full(32, -1000)))
    return net.model(y=net.binary("ADD", net.dense(x), net.dense(silent)))


@shape
def difference_that_cancels(net):
    h = net.dense(net.input(2, 64))
    return net.model(y=net.binary("ADD", net.binary("SUB", h, h), h))


@shape
def tiny_values(net):
    x = net.input(samples=1e-9 * net.normal(32, 2, 64))
    return net.model(y=net.dense(x, bias=False), z=net.softmax(net.dense(x, 4, bias=False)))


@shape
def nameless_tensors(net):
    loud = net.dense(net.input(2, 64), weights=net.const(9 * net.normal(32, 64)))
    model = net.model(y=net.dense(net.dense(loud, weights=net.const(net.normal(32, 32) / 300))))
    for tensor in model.subgraphs[0].tensors:
        tensor.name = ""
    return model


@shape
def convolution_weights_computed(net):
    weights = net.dense(net.input(8, 1, 1, 256, name="z"), 4, "RELU")
    return net.model(y=net.conv(net.input(1, 4, 4, 4), weights=weights))


@shape
def outputs_read_again_and_passed_through(net):
    x, tag = net.input(2, 64), net.input(3, name="tag")
    hidden = net.dense(x)
    return net.model(y=net.dense(hidden), hidden=hidden, twice=hidden, same=x, tag_out=tag)


@shape
def constant_on_the_left(net):
    options = Options("BatchMatMulOptions")
    return net.model(
        y=net.op("BATCH_MATMUL", [net.weights(32, 64), net.input(64, 4)], (32, 4), options)
    )


@shape
def tied_embedding(net):
    table = net.weights(300, 32)
    words = net.input(samples=net.rng.integers(0, 300, (32, 6), np.int32))
    rows = net.op("GATHER", [table, words], (6, 32), Options("GatherOptions"))
    return net.model(y=net.dense(net.dense(rows), weights=table, bias=False))


@shape
def weights_behind_a_transpose(net):
    turned = net.op("TRANSPOSE", [net.weights(64, 32, axis=1), net.ints([1, 0])], (32, 64))
    return net.model(y=net.conv(net.input(1, 2, 2, 64), weights=net.reshape(turned, 32, 1, 1, 64)))


@shape
def two_signatures(net):
    weights, other = net.weights(64, 64), Net(seed=1)
    first = net.signature("first", y=net.dense(net.input(4, 64), weights=weights))
    row = other.input(name="row", samples=7 * other.normal(32, 1, 64))
    second = other.signature("second", z=other.dense(row, weights=replace(weights)))
    net.data |= other.data
    return Model([first.subgraph, second.subgraph], [first, second])


def built(name):
    net = Net()
    return model_bytes(SHAPES[name](net)), net.data


def interface(content):
    return [
        (entry.key, [(key, t.name, t.shape) for key, t in (entry.inputs | entry.outputs).items()])
        for entry in read_model(content).entries
    ]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FLOORS)
@pytest.mark.parametrize("name", SHAPES)
def test_keeps_the_function_and_the_interface(name, recipe):
    model, data = built(name)
    content = quantized(model, recipe, data).to_bytes()
    gain = (11 if recipe == "int8-static" else 18) if name == "dead_channels" else 0
    assert worst_snr(model, content, data) > FLOORS[recipe] + gain
    assert interface(content) == interface(model)
    assert len(content) < len(model) * (1.2 if name == "one_buffer_in_two_shapes" else 0.9)


@pytest.mark.parametrize(
    "recipe", [*FLOORS, "int4-static", "int4-dynamic", "int4-dynamic-accurate"]
)
@pytest.mark.parametrize(
    ("name", "size"),
    [("weights_read_twice", 64 * 64), ("two_signatures", 64 * 64), ("tied_embedding", 300 * 32)],
)
def test_shared_weights_are_stored_once(name, size, recipe):
    model, data = built(name)
    graphs = read_model(quantized(model, recipe, data).to_bytes()).subgraphs
    copies = {t.buffer for graph in graphs for t in graph.tensors if t.buffer and t.size == size}
    assert len(copies) == 1


def test_a_tensor_is_converted_once_for_all_its_readers():
    net = Net()
    x = net.input(2, 16)
    model = net.bytes(y=net.binary("ADD", x, x), z=net.binary("MUL", x, x))
    assert kinds(quantized(model, "int8-static", net.data)).count("QUANTIZE") == 1


def test_uint8_input_is_summed_with_an_int8_tensor():
    net = Net()
    x = net.input(2, 32)
    model = net.bytes(y=net.binary("ADD", x, net.dense(x)))
    result = quantized(model, "int8-static", net.data, io="uint8")
    assert kinds(result) == ["QUANTIZE", "FULLY_CONNECTED", "ADD", "QUANTIZE"]
    assert worst_snr(model, result.to_bytes(), net.data) > 33.5


def test_inputs_of_a_join_are_written_in_its_form():
    net = Net()
    x = net.input(2, 32)
    parts = [net.reshape(net.dense(x), 1, 64), net.reshape(net.dense(x, activation="RELU"), 1, 64)]
    model = net.bytes(y=net.op("CONCATENATION", parts, (2, 64), Options("ConcatenationOptions")))
    assert "QUANTIZE" not in kinds(quantized(model, "int8-static", net.data, io="int8"))


def test_no_levels_are_spent_on_what_a_relu_discards():
    net = Net()
    model = net.bytes(y=net.op("RELU", [net.dense(net.input(2, 32))]))
    [relu] = operators(quantized(model, "int8-static", net.data, target="tflite-micro"), "RELU")
    assert relu.inputs[0].form == relu.outputs[0].form


def test_dynamic_batch_stays_dynamic():
    net = Net()
    model = net.model(y=net.dense(net.dense(net.input(1, 16))))
    for tensor in model.subgraphs[0].tensors:
        tensor.shape_signature = None if tensor.is_constant else (-1, *tensor.shape[1:])
    content = quantized(model_bytes(model), "int8-static", net.data).to_bytes()
    activations = [t for t in read_model(content).subgraphs[0].tensors if not t.is_constant]
    assert {tensor.shape_signature[0] for tensor in activations} == {-1}
    runner = Interpreter(model_content=content).get_signature_runner()
    assert runner(x=net.normal(5, 16))["y"].shape == (5, 32)


def test_signature_without_samples_is_named():
    model, data = built("two_signatures")
    with pytest.raises(ptq.Error, match="no sample feeds the signature 'second'"):
        quantized(model, "int8-static", {"x": data["x"]})
