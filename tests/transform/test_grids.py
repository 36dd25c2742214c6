"""Weights that were rounded before: floats on an integer grid, and hybrid layers."""

import numpy as np
import pytest

import ptq
from ptq.formats import read_model
from ptq.graph import DType
from ptq.ops import precision_of
from tests.builder import Net
from tests.judges import DELEGATED, worst_snr
from tests.recipe.test_foreign import entry
from tests.shortcuts import extended, operators, quantized

LAYER, KEPT = "FULLY_CONNECTED", "were rounded already"
STEPS = {
    "symmetric": lambda peaks: np.abs(peaks) / 7,
    "over 7.5": lambda peaks: np.abs(peaks) / 7.5,
    "q4_0": lambda peaks: peaks / -8,
    "learned": lambda peaks: np.abs(peaks) / np.resize([5.2, 6.1, 9], peaks.shape),
}


def on_grid(values, run, steps=STEPS["symmetric"], limits=(-8, 7)):
    """The rounded values, and their multiples of a positive step."""
    groups = values.reshape(-1, run)
    scales = steps(np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1))
    integers = np.rint(groups / scales).clip(*limits)
    real = (integers * scales).astype(np.float32)
    return real.reshape(values.shape), (integers * np.sign(scales)).reshape(values.shape)


def layer_with(values, dtype=np.float32):
    net = Net(count=8)
    weights = net.const(values, dtype)
    weights = weights if dtype is np.float32 else net.op("DEQUANTIZE", [weights], version=3)
    return net.bytes(y=net.dense(net.input(2, values.shape[1]), weights=weights)), net.data


def bfloat16(values):
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


VALUES = Net().normal(24, 128) / 10


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize(("run", "granularity"), [(32, 32), (64, 64), (128, "channel")])
def test_the_integers_are_found_and_kept(kind, run, granularity):
    real, integers = on_grid(VALUES, run, STEPS[kind])
    model, data = layer_with(real)
    result = quantized(model, "int4-dynamic-accurate")
    [layer] = operators(result, LAYER)
    assert precision_of(layer)[1:3] == (DType.INT4, granularity)
    np.testing.assert_array_equal(layer.inputs[1].stored(), integers.clip(-8, 7))
    assert KEPT in str(result.report) and ("Q4_0" in str(result.report)) == (kind == "q4_0")
    assert worst_snr(model, result.to_bytes(), data, [DELEGATED]) > (25 if kind == "q4_0" else 40)


def test_checkpoints_in_16_bits_with_blocks_of_zeros():
    real, integers = on_grid(VALUES, 32)
    real[12, :32] = integers[12, :32] = 0
    for model, _ in (layer_with(bfloat16(real)), layer_with(real, np.float16)):
        [layer] = operators(quantized(model, "int4-dynamic"), LAYER)
        np.testing.assert_array_equal(layer.inputs[1].stored(), integers)


@pytest.mark.parametrize("granularity", ["CHANNELWISE", "TENSORWISE"])
def test_litert_quantizers_recovery(granularity):
    run = 128 if granularity == "CHANNELWISE" else VALUES.size
    real, integers = on_grid(VALUES, run, lambda peaks: np.abs(peaks) / 101, (-127, 127))
    recipe = [entry(key="dequantized_weight_recovery", weights={"granularity": granularity})]
    [layer] = operators(quantized(layer_with(real)[0], recipe), LAYER)
    np.testing.assert_array_equal(layer.inputs[1].stored(), integers)


def test_convolutions_keep_their_integers_in_static_mode():
    net = Net(count=8)
    real, integers = on_grid(net.normal(16, 3, 3, 1), 9, lambda p: np.abs(p) / 90, (-127, 127))
    x = net.conv(net.input(1, 6, 6, 1), weights=net.const(real), activation="RELU")
    model = net.bytes(y=net.depthwise(x, weights=net.const(real.swapaxes(0, 3))))
    first, second = operators(quantized(model, "int8-static-accurate", net.data, io="int8"))
    np.testing.assert_array_equal(first.inputs[1].stored(), integers)
    np.testing.assert_array_equal(second.inputs[1].stored(), integers.swapaxes(0, 3))


def test_ordinary_weights_are_not_taken_for_a_grid():
    loud, last_row = VALUES.copy(), on_grid(VALUES, 32)[0]
    loud[:, ::16] *= 1e3
    last_row[-1] = VALUES[-1]
    pruned = VALUES * (np.abs(VALUES) > 0.2)
    for values in (VALUES, bfloat16(VALUES), loud, last_row, pruned, np.eye(32), np.zeros((8, 32))):
        for recipe in ("int4-dynamic", "int8-dynamic"):
            assert "rounded" not in str(quantized(layer_with(values)[0], recipe).report)


def test_a_rule_without_blocks_rounds_anew_and_says_what_would_keep_them():
    result = quantized(layer_with(on_grid(VALUES, 32)[0])[0], "int8-dynamic")
    assert precision_of(operators(result, LAYER)[0]).weights is DType.INT8
    assert "only dynamic int4 in blocks keeps" in str(result.report)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4-dynamic", "int4-weight-only", "int4-static"])
def test_a_hybrid_model_goes_to_fewer_bits(recipe):
    model, data = layer_with(VALUES)
    hybrid = quantized(model, "int8-dynamic").to_bytes()
    recipe = extended(recipe, {"weights": {"dtype": "int4"}}, min_snr=10)
    result = ptq.Quantizer(hybrid).quantize(recipe, data, trust_data=True)
    [layer] = operators(result, LAYER)
    assert precision_of(layer).weights is DType.INT4
    assert not any(
        t.dtype is DType.INT8 and t.buffer for t in read_model(result.to_bytes()).tensors
    )
    assert "from int8 to int4" in str(result.report)
    assert "against the file given" in str(result.report)
    assert worst_snr(model, result.to_bytes(), data) > 15
    assert not result.validate(data).warnings
