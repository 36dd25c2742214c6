"""Where integers would run, and silently lose the values that matter."""

import numpy as np
import pytest

import ptq
from ptq import Quantizer
from ptq.graph import Options
from tests.builder import Net
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, kinds, operators, quantized, reasons

STATIC = ["int8-static", "int16x8"]
HIDDEN = np.triu(np.ones((8, 8), bool), 1)


def added_constant(net, scores, fill):
    return net.binary("ADD", scores, net.const(np.where(HIDDEN, fill, 0)))


def selected(net, scores, fill):
    return net.op("SELECT_V2", [net.const(HIDDEN, bool), net.const(fill), scores], scores.shape)


def multiplied_input(net, scores, fill):
    hide = net.input(name="hide", samples=np.tile(HIDDEN.astype(np.float32), (32, 1, 1)))
    return net.binary("ADD", scores, net.binary("MUL", hide, net.const(max(fill, -3e38))))


def given_as_input(net, scores, fill):
    mask = np.where(HIDDEN, max(fill, -3e38), 0).astype(np.float32)
    return net.binary("ADD", scores, net.input(name="mask", samples=np.tile(mask, (32, 1, 1))))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", STATIC)
@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("mask", [added_constant, selected, multiplied_input, given_as_input])
def test_mask_does_not_set_the_range_of_scores(mask, fill, recipe):
    net = Net()
    shares = net.softmax(net.reshape(mask(net, net.dense(net.input(8, 32), 8), fill), 1, 8, 8))
    model = net.bytes(y=net.dense(shares))
    result = quantized(model, recipe, net.data)
    assert worst_snr(model, result.to_bytes(), net.data) > (48 if recipe == "int16x8" else 38)
    assert "mask" in reasons(result)["SOFTMAX"]
    assert "FULLY_CONNECTED" not in reasons(result)


def test_shallow_mask_is_known_by_its_place():
    net = Net()
    model = net.bytes(y=net.softmax(added_constant(net, net.dense(net.input(8, 32), 8), -100)))
    assert worst_snr(model, quantized(model, "int8-static", net.data).to_bytes(), net.data) > 41


def test_mask_that_no_sample_used_is_found_in_the_graph():
    net = Net()
    hide = net.input(name="hide", samples=np.zeros((32, 8, 8), bool))
    scores = net.op("SELECT_V2", [hide, net.const(-np.inf), net.dense(net.input(8, 32), 8)])
    model = net.bytes(y=net.softmax(scores))
    content = quantized(model, "int8-static", net.data).to_bytes()
    assert worst_snr(model, content, net.data | {"hide": np.tile(HIDDEN, (32, 1, 1))}) > 41
    assert Quantizer(model).plan("int8-static").operators[-1].got == "float"


def test_mask_in_a_bias_takes_its_layer_out_of_static_mode():
    net = Net()
    model = net.bytes(
        y=net.softmax(net.dense(net.input(2, 32), 4, bias=net.const([0, 0, -1e9, 0])))
    )
    result = quantized(model, "int8-static", net.data)
    assert result.report.operators[0].got.startswith("dynamic")
    assert worst_snr(model, result.to_bytes(), net.data) > 47


@pytest.mark.parametrize("recipe", STATIC)
def test_fillers_that_only_lose_comparisons_saturate(recipe):
    net = Net()
    x = net.op("MINIMUM", [net.conv(net.input(1, 4, 4, 4)), net.const(3e38)])
    sides = net.ints([[0, 0], [1, 1], [1, 1], [0, 0]])
    x = net.op("PADV2", [x, sides, net.const(-np.inf)], (1, 6, 6, 8))
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    model = net.bytes(
        y=net.op("MAX_POOL_2D", [x], (1, 3, 3, 8), Options("Pool2DOptions", **window))
    )
    result = quantized(model, recipe, net.data, strict=True)
    assert kinds(result).count("QUANTIZE") == 1
    assert worst_snr(model, result.to_bytes(), net.data) > (44 if recipe == "int16x8" else 34)


def detector(head=lambda net, x: net.reshape(x, 1, 16)):
    net = Net()
    x = net.input(2, 128)
    boxes = net.binary("MUL", net.op("LOGISTIC", [net.dense(x, 4)]), net.const(9000))
    scores = net.op("LOGISTIC", [net.dense(x, 4)])
    options = Options("ConcatenationOptions", axis=0)
    joined = net.op("CONCATENATION", [boxes, scores], (4, 4), options, name="detections")
    return net.bytes(y=head(net, joined)), net.data


@pytest.mark.parametrize("recipe", STATIC)
def test_join_does_not_flatten_its_small_part(recipe):
    model, data = detector()
    result = quantized(model, recipe, data)
    want, got = (outputs(m, data)["y"][..., 8:] for m in (model, result.to_bytes()))
    assert snr(want, got) > (49 if recipe == "int16x8" else 43)
    assert reasons(result).keys() == {"CONCATENATION", "RESHAPE"}
    assert not result.report.warnings


@pytest.mark.parametrize(
    "recipe",
    [
        extended("int8-static", io="int8"),
        extended("int8-static", {"select": {"ops": "CONCATENATION"}, "mode": "static"}),
    ],
)
def test_forced_join_brings_a_warning_that_names_it(recipe):
    model, data = detector()
    result = quantized(model, recipe, data)
    assert operators(result, "CONCATENATION")[0].outputs[0].dtype == "int8"
    assert "'detections'" in result.report.warnings[0]


def test_layer_after_a_wide_join_does_not_round_its_input():
    evened = np.repeat([1 / 9000, 1], 8)[None]
    model, data = detector(
        lambda net, x: net.dense(
            net.reshape(x, 1, 16), weights=net.const(net.normal(4, 16) * evened)
        )
    )
    assert quantized(model, "int8-static", data).report.operators[-1].got.startswith("weight-only")


def test_normalization_with_an_outlier_channel_stays_float():
    net = Net()
    x = net.input(
        samples=net.normal(32, 4, 64) * np.geomspace(0.03, 3, 4, dtype=np.float32)[:, None]
    )
    keep = Options("ReducerOptions", keep_dims=True)
    power = net.op("MEAN", [net.binary("MUL", x, x), net.ints([1])], (4, 1), keep)
    normal = net.binary("MUL", x, net.op("RSQRT", [net.binary("ADD", power, net.const(1e-6))]))
    model = net.bytes(y=net.dense(normal))
    result = quantized(model, "int8-static", net.data)
    assert kinds(result)[-3:] == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert worst_snr(model, result.to_bytes(), net.data) > 34.5


def test_logarithm_near_zero_stays_float():
    net = Net()
    model = net.bytes(y=net.op("LOG", [net.input(samples=np.exp(3 * net.normal(32, 16)))]))
    assert "close to 0" in reasons(quantized(model, "int8-static", net.data))["LOG"]


@pytest.mark.parametrize(
    ("kind", "width", "gain", "why"),
    [
        ("SOFTMAX", 1000, 0, "512 values or more"),
        ("TANH", 8, 0.001, "fixed"),
        ("LOG_SOFTMAX", 8, 20, "fixed"),
    ],
)
def test_fixed_scale_that_does_not_fit(kind, width, gain, why):
    net = Net()
    x = net.input(samples=gain * net.normal(32, 1, width))
    model = net.bytes(y=net.softmax(x) if kind == "SOFTMAX" else net.op(kind, [x]))
    assert why in reasons(quantized(model, "int8-static", net.data))[kind]


def test_strict_recipe_fails_on_a_hazard():
    with pytest.raises(ptq.Error, match=r"strict(.|\n)*CONCATENATION(.|\n)*RESHAPE"):
        quantized(*detector()[:1], "int8-static", detector()[1], strict=True)


@pytest.mark.parametrize(("kind", "reach"), [("TANH", 3.3), ("LOGISTIC", 6.6)])
def test_no_levels_are_spent_where_an_int8_sigmoid_is_flat(kind, reach):
    net = Net()
    x = net.dense(net.input(samples=10 * net.normal(32, 4, 32)))
    result = quantized(net.bytes(y=net.op(kind, [x])), "int8-static", net.data)
    [sigmoid] = operators(result, kind)
    assert sigmoid.inputs[0].form.span == pytest.approx((-reach, reach), rel=0.01)
