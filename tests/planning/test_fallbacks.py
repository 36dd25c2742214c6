import pytest

import ptq
from ptq import Quantizer
from ptq.formats import model_bytes
from ptq.graph import Options
from tests.builder import Net
from tests.judges import worst_snr
from tests.ops.cases import CASES
from tests.shortcuts import kinds, quantized, reasons


@pytest.mark.parametrize(
    ("case", "recipe", "got", "why"),
    [
        ("CONV_2D", "int4-dynamic", "dynamic, int4 weights per channel", "only matrices"),
        ("DEPTHWISE_CONV_2D", "int4-dynamic", "weight-only, int8 weights per channel", "matrices"),
        (
            "BATCH_MATMUL:weights",
            "int8-static",
            "static int8, int8 weights per tensor",
            "no kernel",
        ),
        ("GATHER:table", "int8-dynamic", "weight-only, int8 weights per channel", "no kernel"),
        ("LSTM", "int8-static", "dynamic, int8 weights per tensor", "no kernel"),
        ("HARD_SWISH", "int16x8", "float", "int16 activations"),
        ("DIV", "int8-static", "float", "wrong for some values"),
    ],
)
def test_operator_gets_the_nearest_thing_and_a_reason(case, recipe, got, why):
    [op] = Quantizer(model_bytes(CASES[case](Net()))).plan(recipe).operators
    assert op.got == got
    assert why in op.reasons[0]


def test_rows_that_do_not_fill_blocks_get_one_scale_each():
    net = Net()
    model = net.bytes(y=net.dense(net.input(1, 37), 33))
    result = quantized(model, "int4-dynamic")
    assert "37 weights" in reasons(result)["FULLY_CONNECTED"]
    assert worst_snr(model, result.to_bytes(), net.data) > 19


@pytest.mark.parametrize("size", [1e6, 1e-9])
@pytest.mark.parametrize("recipe", ["fp16", "int4-dynamic"])
def test_weights_beyond_float16_keep_their_values(recipe, size):
    net = Net()
    model = net.bytes(
        y=net.dense(net.input(1, 64), weights=net.const(size * net.normal(8, 64)), bias=False)
    )
    result = quantized(model, recipe)
    assert "float16" in reasons(result)["FULLY_CONNECTED"]
    assert worst_snr(model, result.to_bytes(), net.data) > (120 if recipe == "fp16" else 19)


def with_float_operators():
    net = Net()
    x = net.op(
        "CUMSUM", [net.dense(net.input(2, 16)), net.ints(1)], options=Options("CumsumOptions")
    )
    return net.bytes(y=net.op("SIN", [net.op("TANH", [net.dense(x)])])), net.data


def test_operators_without_kernels_stay_float_between_conversions():
    model, data = with_float_operators()
    result = quantized(model, "int8-static", data)
    assert kinds(result)[1:6] == [
        "FULLY_CONNECTED",
        "DEQUANTIZE",
        "CUMSUM",
        "QUANTIZE",
        "FULLY_CONNECTED",
    ]
    assert "#1 CUMSUM, #4 SIN: float instead of static int8" in str(result.report)


def test_strict_lists_them_all_before_it_needs_data():
    with pytest.raises(ptq.Error, match=r"CUMSUM.*\n.*SIN"):
        quantized(with_float_operators()[0], "int8-static", strict=True)


def test_custom_operator_stays_and_is_named_when_it_cannot_run():
    net = Net()
    model = net.model(y=net.op("CUSTOM", [net.dense(net.input(2, 64))]))
    model.operators[-1].custom_code = "Sparkle"
    content = model_bytes(model)
    assert kinds(quantized(content, "int8-dynamic")) == ["FULLY_CONNECTED", "CUSTOM"]
    assert Quantizer(content).plan("int8-static").operators[-1].reasons == [
        "it is a custom operator"
    ]
    with pytest.raises(ptq.Error, match=r"cannot run the float model.*Sparkle"):
        quantized(content, "int8-static", net.data)
