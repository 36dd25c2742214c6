"""What has to arrive unrounded does, and ranges are cut only where no reader can tell.

None of these results is checked, so none is repaired.
"""

import numpy as np
import pytest

import ptq
from ptq.errors import RecipeError
from ptq.formats import read_model
from ptq.graph import DType, Options
from tests.builder import Net
from tests.judges import outputs, worst_snr
from tests.shortcuts import extended, kinds, operators, quantized, reasons

STATIC = ["int8-static", "int16x8"]
KEEP = Options("ReducerOptions", keep_dims=True)
CASES = {}


def case(least):
    def register(build):
        CASES[build.__name__] = build, least
        return build

    return register


def spread(net, low, high, *shape):
    return np.exp(net.rng.uniform(np.log(low), np.log(high), (32, *shape))).astype(np.float32)


def pool(net, kind, x, size, activation="NONE"):
    window = dict.fromkeys(("filter_height", "filter_width", "stride_h", "stride_w"), size)
    options = Options(
        "Pool2DOptions", padding="VALID", fused_activation_function=activation, **window
    )
    return net.op(kind, [x], (1, x.shape[1] // size, x.shape[2] // size, x.shape[3]), options)


def loud_image(net):
    return net.input(samples=net.normal(32, 1, 4, 4, 32) * spread(net, 0.1, 300, 1, 1, 1, 32))


@case(35)
def softmax_before_log(net):
    logits = net.dense(net.input(samples=4 * net.normal(32, 4, 32)), 8)
    return net.op("LOG", [net.reshape(net.softmax(logits), 1, 32)])


@case(35)
def logistic_far_below_its_flat_part(net):
    return net.op(
        "LOG", [net.op("LOGISTIC", [net.dense(net.input(samples=12 * net.normal(32, 4, 32)))])]
    )


@case(100)
def divisor(net):
    x = net.input(samples=np.abs(net.normal(32, 4, 16)) * spread(net, 1e-5, 1, 4, 1))
    return net.binary("DIV", x, net.op("SUM", [x, net.ints([1])], (4, 1), KEEP))


@case(100)
def negative_power(net):
    x = net.binary("ADD", net.input(samples=spread(net, 1e-6, 10, 4, 16)), net.const(1e-7))
    return net.op("POW", [x, net.const(-0.5)])


@case(35)
def reciprocal_root_in_the_coarse_part_of_a_table(net):
    return net.op("RSQRT", [net.input(samples=spread(net, 4e-4, 1, 4, 64))])


@case(100)
def sentinel(net):
    samples = np.where(net.rng.random((32, 64)) < 0.3, -1, -1 + 1e-5 + spread(net, 1e-5, 9, 64))
    steps = net.reshape(net.input(samples=samples.astype(np.float32)), 8, 8)
    return net.op("EQUAL", [steps, net.const(-1)], dtype="bool")


@case(100)
def equality_with_the_greatest(net):
    x = net.op("TANH", [net.input(samples=2 * net.normal(32, 4, 256))])
    return net.op(
        "EQUAL", [x, net.op("REDUCE_MAX", [x, net.ints([1])], (4, 1), KEEP)], dtype="bool"
    )


@case(100)
def arithmetic_into_an_index(net):
    x = net.input(samples=net.rng.uniform(0, 300, (32, 16)).astype(np.float32))
    flat = net.binary("ADD", net.binary("MUL", net.op("FLOOR", [x]), net.const(300)), x)
    return net.op("CAST", [flat], dtype="int32")


@case(100)
def arithmetic_on_an_index(net):
    flat = net.op("CAST", [net.input(samples=net.rng.integers(0, 99999, (32, 8), np.int32))])
    rows = net.op("FLOOR", [net.binary("MUL", flat, net.const(1 / 32))])
    return net.binary("SUB", flat, net.binary("MUL", rows, net.const(32)))


@case(22)
def sums_before_a_clamp(net):
    places = net.input(name="places", samples=net.rng.integers(0, 4, (32, 32, 1), np.int32))
    sums = net.op("SCATTER_ND", [places, net.input(32, 16), net.ints([4, 16])], (4, 16))
    return net.op("RELU6", [sums])


@case(40)
def minimum_with_a_constant(net):
    return net.op("MINIMUM", [net.input(samples=spread(net, 0.1, 1e6, 4, 64)), net.const(5)])


@case(40)
def maximum_with_a_constant(net):
    return net.op("MAXIMUM", [net.input(samples=-spread(net, 0.1, 1e6, 4, 64)), net.const(-5)])


@case(35)
def average_with_a_clamp(net):
    return pool(net, "AVERAGE_POOL_2D", loud_image(net), 2, "RELU_N1_TO_1")


@case(35)
def average_before_a_clamp(net):
    return net.op("RELU6", [pool(net, "AVERAGE_POOL_2D", loud_image(net), 2)])


@case(40)
def maximum_pool_with_a_clamp(net):
    return pool(net, "MAX_POOL_2D", loud_image(net), 2, "RELU6")


@case(25)
def product(net):
    x = net.input(samples=net.rng.uniform(0.5, 1.5, (32, 4, 12)).astype(np.float32))
    return net.op("REDUCE_PROD", [x, net.ints([1])], (4, 1), KEEP)


@pytest.mark.parametrize("recipe", STATIC)
@pytest.mark.parametrize("name", CASES)
def test_result_is_right_without_a_check(name, recipe):
    net, (build, least) = Net(), CASES[name]
    model = net.bytes(y=build(net))
    result = quantized(model, recipe, net.data)
    assert worst_snr(model, result.to_bytes(), net.data) > least
    assert all(op.reasons for op in result.report.operators if op.got != op.asked)


@pytest.mark.parametrize("kind", ["MEAN", "SUM", "AVERAGE_POOL_2D"])
def test_long_int16_sums_do_not_overflow(kind):
    net = Net(count=2)
    x = net.input(samples=net.rng.uniform(0.8, 1, (2, 1, 300, 300, 1)).astype(np.float32))
    y = (
        pool(net, kind, x, 300)
        if "POOL" in kind
        else net.op(kind, [x, net.ints([1, 2])], (1, 1, 1, 1), KEEP)
    )
    result = quantized(model := net.bytes(y=y), "int16x8", net.data)
    assert "overflow" in reasons(result)[kind]
    assert worst_snr(model, result.to_bytes(), net.data) > 80


def test_layers_around_exact_values_stay_integer():
    net = Net()
    model = net.bytes(y=net.dense(softmax_before_log(net)))
    layers = operators(quantized(model, "int8-static", net.data), "FULLY_CONNECTED")
    assert [op.outputs[0].dtype for op in layers] == [DType.INT8] * 2


def test_moves_between_float_operators_do_not_round():
    net = Net()
    model = net.bytes(y=net.op("SIN", [net.reshape(net.op("COS", [net.input(4, 4)]), 16)]))
    assert kinds(quantized(model, "int8-static", net.data)) == ["COS", "RESHAPE", "SIN"]


def test_an_input_whose_values_must_be_exact_stays_float_unless_its_range_is_stated(tmp_path):
    net = Net()
    model = net.bytes(y=arithmetic_into_an_index(net), z=net.dense(net.input(1, 8, name="other")))
    result = quantized(model, "int8-static", net.data, io="int8")
    inputs = read_model(result.to_bytes()).entries[0].inputs
    assert (inputs["x"].dtype, inputs["other"].dtype) == ("float32", "int8")
    want, got = (outputs(each, net.data)["y"] for each in (model, result.to_bytes()))
    np.testing.assert_array_equal(want, got)
    assert "Left in float32" in str(result.report)

    stated = extended("int8-static", io="int8", ranges={"x": [0, 300]})
    assert "needs them exact" in quantized(model, stated, net.data).report.warnings[0]
    (target := tmp_path / "integers.yaml").write_text("extends: litert\nio: [int8]")
    with pytest.raises(RecipeError, match="takes no float32"):
        quantized(model, "int8-static", net.data, target=target)


def masked_attention(fill):
    net = Net()
    hidden = np.arange(8) >= net.rng.integers(2, 9, (32, 1, 1))
    mask = net.input(name="mask", samples=np.where(hidden, fill, 0).astype(np.float32))
    scores = net.binary("ADD", net.dense(net.input(8, 32), 8), net.reshape(mask, 8))
    return net.bytes(y=net.dense(net.softmax(net.reshape(scores, 1, 8, 8)))), net.data


@pytest.mark.parametrize("fill", [-np.inf, -300])
@pytest.mark.parametrize("recipe", STATIC)
def test_a_mask_input_may_hold_minus_infinity(recipe, fill):
    model, data = masked_attention(fill)
    content = ptq.Quantizer(model).quantize(recipe, data).to_bytes()
    assert worst_snr(model, content, data) > 33


@pytest.mark.parametrize(("name", "value"), [("x", -np.inf), ("mask", np.inf), ("mask", np.nan)])
def test_other_infinities_are_still_refused(name, value):
    model, data = masked_attention(-1e9)
    data[name][3].flat[0] = value
    with pytest.raises(ptq.Error, match=f"'{name}' of sample 3"):
        quantized(model, "int8-static", data)


def test_a_bias_from_float16_is_stored_plainly_beside_integer_weights():
    """XNNPACK leaves a layer to slower kernels if only its bias comes from float16."""
    net = Net()
    bias = net.op("DEQUANTIZE", [net.const(net.normal(256), np.float16)], version=3)
    model = net.bytes(y=net.conv(net.input(1, 4, 4, 8), 256, size=1, bias=bias))
    assert kinds(quantized(model, "int8-weight-only")) == ["DEQUANTIZE", "CONV_2D"]
