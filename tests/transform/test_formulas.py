"""Whatever a model computes from constants alone is a constant, unless it would take more room."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.graph import DType, Model, Options, Tensor
from ptq.graph.forms import PLAIN
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import extended, kinds, operators, quantized
from tests.state.models import Program

SHAPE = 96, 64


def matrix(net, dtype=np.float32):
    return net.const(net.weights(*SHAPE).stored(), dtype)


def product(net, a, b):
    return net.op("BATCH_MATMUL", [a, b], (a.shape[0], b.shape[1]), Options("BatchMatMulOptions"))


def thin_product(net):
    return product(net, net.weights(96, 4), net.weights(4, 64))


def weight_norm(net, v=None):
    v, keep = v or matrix(net), Options("ReducerOptions", keep_dims=True)
    squares = net.op("SUM", [net.binary("MUL", v, v), net.ints([1])], (96, 1), keep)
    return net.binary("DIV", v, net.op("SQRT", [squares]))


def pruned(net):
    is_kept = net.op(
        "GREATER", [net.op("ABS", [v := matrix(net)]), net.const([0.02])], dtype="bool"
    )
    return net.op("SELECT_V2", [is_kept, v, net.const([0])], SHAPE)


def joined(net):
    parts = [net.weights(48, 64), net.op("TANH", [net.weights(48, 64)])]
    return net.op("CONCATENATION", parts, SHAPE, Options("ConcatenationOptions"))


def rescaled_rows(net):
    return product(
        net, net.op("MATRIX_DIAG", [net.const(1 + net.normal(96))], (96, 96)), matrix(net)
    )


def other_diagonal(net):
    return net.op("MATRIX_SET_DIAG", [matrix(net), net.const(net.normal(64) / 8)])


def from_bfloat16(net):
    form = PLAIN[DType.BFLOAT16]
    stored = Tensor.constant("half", form.encode(matrix(net).stored()), form)
    return net.op("CAST", [stored], version=7)


def from_float16(net):
    return net.op("CAST", [matrix(net, np.float16)], version=5)


def from_bytes(net):
    integers = net.const(net.rng.integers(-127, 128, SHAPE), np.int8)
    return net.binary("MUL", net.op("CAST", [integers]), net.const([0.002]))


def frozen(net):
    return net.read(net.variable("kernel", matrix(net).stored()), *SHAPE)


SPELLINGS = {
    "weight norm": weight_norm,
    "low-rank update": lambda net: net.binary("ADD", matrix(net), thin_product(net)),
    "pruning mask": pruned,
    "concatenation": joined,
    "diagonal": rescaled_rows,
    "other diagonal": other_diagonal,
    "bfloat16": from_bfloat16,
    "float16": from_float16,
    "weight norm of float16": lambda net: weight_norm(net, from_float16(net)),
    "variable": frozen,
    "updated variable": lambda net: net.binary("SUB", frozen(net), thin_product(net)),
}


def case(weights):
    net = Program(count=8)
    return net.done(y=net.dense(net.input(4, 64), weights=weights(net)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_computed_weights_are_quantized_and_stored_once(spelling):
    model, data = case(SPELLINGS[spelling])
    result = quantized(model, "int8-dynamic")
    assert kinds(result) == ["FULLY_CONNECTED"]
    assert len(read_model(result.to_bytes()).subgraphs) == 1
    assert len(result.to_bytes()) < 96 * 64 + 3000
    assert worst_snr(model, result.to_bytes(), data) > 36


@pytest.mark.parametrize("spelling", ["weight norm of float16", "updated variable"])
def test_a_layer_with_computed_weights_is_static(spelling):
    model, data = case(SPELLINGS[spelling])
    result = quantized(model, "int8-static", data, io="int8", strict=True)
    assert kinds(result) == ["FULLY_CONNECTED"]
    assert "Folded into constants" in str(result.report)
    assert worst_snr(model, result.to_bytes(), data) > 33


@pytest.mark.parametrize("recipe", ["fp16", "int8-dynamic", {"rules": [{"mode": "float"}]}])
@pytest.mark.parametrize(
    "weights",
    [
        thin_product,
        from_bytes,
        from_bfloat16,
        SPELLINGS["weight norm of float16"],
        lambda net: net.op("TILE", [net.weights(4, 64), net.ints([24, 1])], SHAPE),
    ],
)
def test_folding_never_makes_a_file_larger(weights, recipe):
    model, data = case(weights)
    result = quantized(model, recipe).to_bytes()
    # Each channel of int8 weights has a scale and a zero point.
    assert len(result) < len(model) + (96 * 12 if recipe == "int8-dynamic" else 300)
    assert worst_snr(model, result, data) > 36


@pytest.mark.parametrize("recipe", ["int8-dynamic", {"rules": [{"mode": "float"}]}])
def test_parts_of_one_matrix(recipe):
    net = Net(count=4)
    x, options = net.input(4, 64), Options("SplitOptions", num_splits=3)
    parts = net.op_n("SPLIT", [net.ints(0), from_float16(net)], [(32, 64)] * 3, options)
    model = net.bytes(**{f"y{i}": net.dense(x, weights=part) for i, part in enumerate(parts)})
    result = quantized(model, recipe)
    assert len(result.to_bytes()) < len(model) * (0.7 if recipe == "int8-dynamic" else 1.02)
    assert worst_snr(model, result.to_bytes(), net.data) > 36


def test_signatures_share_what_they_compute_alike():
    stored, signatures = Net().weights(*SHAPE), []
    for key in ("first", "second"):
        net = Net()
        weights = weight_norm(net, stored.like("v", stored.form, stored.buffer))
        signatures.append(net.signature(key, y=net.dense(net.input(4, 64), weights=weights)))
    result = quantized(
        model_bytes(Model([s.subgraph for s in signatures], signatures)), "int8-dynamic"
    )
    assert kinds(result) == ["FULLY_CONNECTED"] * 2
    assert len({op.inputs[1].buffer for op in operators(result)}) == 1


def test_a_frozen_variable_is_a_constant_inside_a_loop():
    net = Program(count=8)
    handle = net.variable("kernel", net.weights(64, 64).stored())

    def body(inner, x, handle):
        return [inner.dense(x, weights=inner.read(handle, 64, 64)), handle]

    model, data = net.done(y=net.repeat(2, body, net.input(4, 64), handle)[0])
    result = quantized(model, "int8-dynamic")
    assert len(result.to_bytes()) < 0.5 * len(model)
    assert worst_snr(model, result.to_bytes(), data) > 33


def test_a_variable_that_a_call_writes_is_no_constant():
    net = Program(count=4)
    handle = net.variable("kernel", matrix(net).stored())
    weights = net.read(handle, *SHAPE)
    y = net.dense(net.input(4, 64), weights=weights)
    net.assign(handle, net.binary("MUL", weights, net.const([0.5])))
    model, data = net.done(y=y)
    assert worst_snr(model, quantized(model, "int8-dynamic").to_bytes(), data) > 36


def test_an_operator_that_fails_on_its_constants_stays():
    def beyond(net):
        return net.op("GATHER", [matrix(net), net.ints([96] * 96)], SHAPE, Options("GatherOptions"))

    assert "GATHER" in kinds(quantized(case(beyond)[0], "fp16"))


def test_a_rule_may_select_a_folded_operator():
    model, _ = case(weight_norm)
    recipe = extended("int8-dynamic", {"select": {"ops": "SQRT"}, "mode": "float"})
    [layer] = Quantizer(model).plan(recipe).operators
    assert (layer.index, layer.got) == (len(read_model(model).operators) - 1, layer.asked)
