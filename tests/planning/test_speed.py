"""Planning avoids the kernels that a target calls slow, unless the user asks for them."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.evaluation.timing import _costliest
from ptq.formats import read_model
from ptq.graph import Options
from ptq.targets import Status, load_target
from ptq.targets.keys import TargetKeys
from ptq.targets.legality import findings
from tests.builder import Net
from tests.decoders import _rms_norm
from tests.judges import outputs, snr, worst_snr
from tests.recurrent_layers import lstm
from tests.shortcuts import extended, kinds, operators, quantized
from tests.targets.required import INT4_STATIC


def mobile():
    """A RELU to fuse and one that has to stay, a HARD_SWISH, and a pool over the whole image."""
    net = Net(count=8)
    first = net.op("RELU6", [net.conv(net.input(1, 12, 12, 3), 8)], name="fusable")
    shared = net.depthwise(first)
    x = net.binary("ADD", shared, net.op("RELU", [shared]))
    x = net.op("HARD_SWISH", [net.conv(x, 16, size=1)])
    window = dict.fromkeys(["stride_h", "stride_w", "filter_height", "filter_width"], 12)
    pool = Options("Pool2DOptions", padding="VALID", **window)
    x = net.op("AVERAGE_POOL_2D", [x], (1, 1, 1, 16), pool)
    return net.bytes(y=net.dense(net.reshape(x, 1, 16), 8)), net.data


MODEL, DATA = mobile()


@pytest.fixture(scope="module")
def statistics():
    return Quantizer(MODEL).calibrate("int8-static", DATA)


def slow(result):
    found = findings(read_model(result.to_bytes()), load_target("litert"))
    return {each.op.kind for each in found if each.status is Status.SLOW}


def floats(result):
    return {op.type for op in result.report.operators if op.got == "float"}


def test_no_slow_kernel_is_left_and_the_summary_says_why(statistics):
    result = quantized(MODEL, "int8-static", statistics=statistics)
    assert not slow(result)
    assert {"RELU6", "AVERAGE_POOL_2D"}.isdisjoint(kinds(result)) and "MEAN" in kinds(result)
    assert floats(result) == {op.type for op in result.report.operators if op.for_speed}
    assert floats(result) == {"RELU", "HARD_SWISH"}
    assert "For speed  #3 RELU, #6 HARD_SWISH" in str(result.report)
    assert "Fallbacks" not in str(result.report)
    assert worst_snr(MODEL, result.to_bytes(), DATA) > 35
    assert result.to_bytes() == quantized(MODEL, "int8-static", DATA).to_bytes()


@pytest.mark.parametrize("io", ["int8", {"inputs": "uint8"}, {"outputs": "int8"}])
def test_integer_inputs_and_outputs_say_nothing_about_the_inside(statistics, io):
    result = quantized(MODEL, extended("int8-static", io=io), statistics=statistics)
    assert not slow(result) and floats(result) == {"RELU", "HARD_SWISH"}
    assert worst_snr(MODEL, result.to_bytes(), DATA) > 35


def test_a_strict_model_stays_in_integers(statistics):
    result = quantized(MODEL, extended("int8-static", strict=True), statistics=statistics)
    assert not floats(result)
    assert slow(result) == {"RELU", "HARD_SWISH"}


def test_a_rule_that_names_an_operator_keeps_it(statistics):
    named = ["RELU6", "HARD_SWISH", "AVERAGE_POOL_2D"]
    recipe = extended("int8-static", {"select": {"ops": named}, "mode": "static"})
    assert slow(quantized(MODEL, recipe, statistics=statistics)) == set(named)


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u", "litert-lm"])
def test_other_targets_keep_their_operators_and_share_the_statistics(statistics, target):
    result = quantized(MODEL, "int8-static", statistics=statistics, target=target)
    assert [op.type for op in result.report.operators] == [
        op.kind for op in read_model(MODEL).operators
    ]
    assert not floats(result)


def test_statistics_of_an_accurate_recipe_serve_a_target_that_fuses_nothing():
    statistics = Quantizer(MODEL).calibrate("int8-static-accurate", DATA)
    result = quantized(MODEL, "int8-static-accurate", statistics=statistics, target="tflite-micro")
    assert "RELU6" in kinds(result)
    assert worst_snr(MODEL, result.to_bytes(), DATA) > 30


def test_statistics_from_another_target_still_serve():
    statistics = Quantizer(MODEL).calibrate("int8-static", DATA, target="tflite-micro")
    result = quantized(MODEL, "int8-static", statistics=statistics)
    assert not slow(result) and "AVERAGE_POOL_2D" in floats(result)


def test_statistics_merge_with_those_that_were_made_without_the_passes(statistics):
    plain = Quantizer(MODEL).calibrate("int8-static", DATA, target="tflite-micro")
    merged, alone = (
        quantized(MODEL, "int8-static", statistics=s) for s in ([plain, statistics], plain)
    )
    assert merged.to_bytes() == alone.to_bytes()


def test_the_default_target_starts_with_the_passes_of_every_target():
    default = TargetKeys().prepare
    assert load_target("litert").prepare[: len(default)] == default


def test_a_result_that_others_need_is_not_clamped():
    net = Net(count=4)
    hidden = net.dense(net.input(2, 16))
    model = net.bytes(raw=hidden, y=net.op("RELU", [hidden]))
    assert worst_snr(model, quantized(model, "int8-static", net.data).to_bytes(), net.data) > 35


def test_dynamic_layers_that_gain_nothing_are_weight_only():
    result = quantized(MODEL, "int8-dynamic")
    modes = [op.got.split(",")[0] for op in result.report.operators if op.got != "float"]
    assert modes == ["weight-only"] * 3 + ["dynamic"]
    assert not slow(result) and worst_snr(MODEL, result.to_bytes(), DATA) > 40
    assert "DEPTHWISE_CONV_2D" in slow(quantized(MODEL, "int8-dynamic", strict=True))


@pytest.mark.parametrize(
    ("side", "depth", "stride", "products"),
    [(1, 8, 1, 1), (1, 7, 1, 0), (1, 8, 2, 0), (4, 8, 1, 0)],
)
def test_an_int4_convolution_of_one_pixel_is_a_matrix_product(side, depth, stride, products):
    net = Net(count=8)
    x = net.input(1, side, side, depth)
    model = net.bytes(y=net.conv(x, size=1, stride=stride, activation="RELU"))
    recipe = extended("int8-static", {"weights": {"dtype": "int4", "rounding": "gptq"}})
    # These hold the measures of a convolution.
    statistics = Quantizer(model).calibrate(recipe, net.data, target="tflite-micro")
    result, plain = (
        quantized(model, recipe, statistics=statistics, target=target)
        for target in ("litert", "tflite-micro")
    )
    assert len(operators(result, "FULLY_CONNECTED")) == products
    assert worst_snr(plain.to_bytes(), result.to_bytes(), net.data) > 45


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((1, 8, 64), "CONV_2D"),
        ((4, 16), "CONV_2D"),
        ((1, 2, 3, 15), "CONV_2D"),
        ((1, 3, 16), "FULLY_CONNECTED"),
    ],
)
def test_a_static_int4_layer_on_several_rows_is_a_convolution(shape, kind):
    net = Net(count=8)
    x = net.dense(net.input(*shape), 64, "RELU", bias=False)
    for tensor in (x, y := net.dense(x, 8), net.inputs["x"]):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    model = net.bytes(y=y)
    weights = {"dtype": "int4", "rounding": "gptq", "sequential": True}
    recipe = extended("int8-static", {"weights": weights})
    result, plain = (quantized(model, recipe, net.data, target=t) for t in ("litert", "litert-lm"))
    assert [op.inputs[1].dtype.bits for op in operators(result, kind)] == [4, 4]
    assert slow(result) == ({"CONV_2D"} if kind == "CONV_2D" and shape[-1] < 64 else set())
    assert len(operators(plain, "FULLY_CONNECTED")) == 2
    assert worst_snr(plain.to_bytes(), result.to_bytes(), net.data) > 35
    assert read_model(result.to_bytes()).entries[0].outputs["y"].open_shape == y.open_shape


def tapering():
    """Its second layer has a thirtieth of the weights, and does half the work."""
    net = Net(count=8)
    x = net.conv(net.conv(net.input(1, 32, 32, 1), 8, size=1), 32, size=1, activation="RELU")
    return net.bytes(y=net.conv(x, 32, stride=8)), net.data


def bits(result):
    return [op.precision.weights.bits for op in result.report.operators]


@pytest.mark.parametrize("recipe", ["int8-static", "int4-dynamic", "int4-weight-only"])
def test_few_int4_weights_that_take_much_of_the_time_get_int8(recipe):
    (model, data), int4 = tapering(), {"weights": {"dtype": "int4"}}
    result = quantized(model, extended(recipe, int4), data)
    assert bits(result) == [8, 8, 4] and "#1 CONV_2D" in str(result.report)
    chosen = extended(recipe, int4, {"select": {"index": 1}} | int4)
    kept = quantized(model, chosen, data)
    assert bits(kept)[1:] == [4, 4] and len(result.to_bytes()) < 1.1 * len(kept.to_bytes())
    assert worst_snr(model, result.to_bytes(), data) > worst_snr(model, kept.to_bytes(), data)


@pytest.mark.parametrize("settings", [{"strict": True}, {"target": "cmsis-nn"}])
def test_a_strict_recipe_and_a_microcontroller_keep_slow_int4_weights(settings):
    model, data = tapering()
    assert bits(quantized(model, INT4_STATIC, data, **settings)) == [4, 4, 4]


def test_slow_int4_layers_stay_if_they_hold_many_of_the_weights():
    x = (net := Net(count=8)).input(1, 16, 16, 16)
    for _ in range(10):
        x = net.conv(x, 16, size=1)
    result = quantized(net.bytes(y=x), INT4_STATIC, net.data)
    assert bits(result) == 10 * [4] and "Slow on litert, for 10 operators" in str(result.report)


def test_a_repair_keeps_the_layers_that_were_widened_for_speed():
    model, data = tapering()
    result = Quantizer(model).quantize(INT4_STATIC | {"min_snr": 33}, data)
    assert [repair.index for repair in result.report.repairs] == [2]
    assert bits(result) == [8, 8, 8]


@pytest.mark.parametrize(("units", "mode"), [(20, "weight_only"), (32, "dynamic")])
def test_a_small_lstm_over_many_steps_computes_in_float(units, mode):
    model = (net := Net(count=2)).bytes(y=lstm(net, net.input(1, 24, 24), units))
    result = quantized(model, "int8-dynamic")
    assert [op.precision.mode for op in result.report.operators] == [mode]
    assert worst_snr(model, result.to_bytes(), net.data) > 35


def test_a_layer_that_must_stay_float_does_so_as_a_convolution():
    net = Net(count=8)
    x = net.input(1, 8, 32)
    for _ in range(4):
        x = net.binary("ADD", x, net.dense(_rms_norm(net, x, net.const(np.ones(32)))))
    model = net.bytes(y=net.dense(_rms_norm(net, x, net.const(np.ones(32))), 8))
    recipe = extended("int8-static", {"weights": {"dtype": "int4"}}, prepare=["rotate"])
    result, plain = (quantized(model, recipe, net.data, target=t) for t in ("litert", "litert-lm"))
    ours, theirs = (
        sum(
            op.inputs[1].is_float
            for op in operators(each)
            if op.kind in ("CONV_2D", "FULLY_CONNECTED")
        )
        for each in (result, plain)
    )
    assert ours == theirs > 0


@pytest.mark.parametrize("target", ["litert", "litert-lm"])
def test_the_summary_notes_slow_blocks(target):
    model = (net := Net(count=1)).bytes(y=net.dense(net.input(1, 128)))
    for size in (16, 32, 64):
        recipe = extended("int4-dynamic", {"weights": {"granularity": size}})
        result = quantized(model, recipe, target=target)
        assert ("25 or more times" in str(result.report)) == (size == 16)


@pytest.mark.parametrize(
    ("kernel", "pieces", "fields"),
    [
        ((1, 31), 2, {}),
        ((7, 7), 3, {"stride_h": 2, "stride_w": 2}),
        ((9, 4), 2, {"dilation_h_factor": 2}),
        ((5, 5), 1, {}),
    ],
)
def test_a_large_depthwise_kernel_is_a_sum_of_small_ones(kernel, pieces, fields):
    net = Net(count=8)
    x, weights = net.input(1, 12, 16, 8), net.weights(1, *kernel, 8, axis=3)
    y = net.depthwise(x, stride=fields.get("stride_h", 1), activation="RELU", weights=weights)
    x.shape_signature, y.shape_signature = ((-1, *each.shape[1:]) for each in (x, y))
    net.operators[0].options = net.operators[0].options.replace(**fields)
    result = quantized(model := net.bytes(y=y), "int8-static", net.data)
    assert kinds(result).count("DEPTHWISE_CONV_2D") == pieces
    assert not slow(result) and not floats(result)
    assert worst_snr(model, result.to_bytes(), net.data) > 32


def scaling(depth, multiplier=1, stride=1):
    net = Net(count=8)
    x, weights = net.input(1, 24, 24, depth), net.weights(1, 1, 1, depth * multiplier, axis=3)
    return net.bytes(y=net.depthwise(x, multiplier, stride, "RELU", weights)), net.data


@pytest.mark.parametrize(
    ("sizes", "recipe", "kind"),
    [
        ((8,), "int8-static", "CONV_2D"),
        ((3, 2, 2), "int8-static", "CONV_2D"),
        ((8,), "int8-static-accurate", "CONV_2D"),
        ((32,), "int8-static", "DEPTHWISE_CONV_2D"),
        ((8,), "int8-dynamic", "DEPTHWISE_CONV_2D"),
    ],
)
def test_a_scaling_of_few_channels_is_a_convolution_with_the_same_results(sizes, recipe, kind):
    model, data = scaling(*sizes)
    result = quantized(model, recipe, data)
    assert len(operators(result, kind)) == 1 and not slow(result)
    plain = quantized(model, recipe, data, target="tflite-micro" if "static" in recipe else None)
    want, got = (outputs(each.to_bytes(), data)["y"] for each in (plain, result))
    assert snr(want, got) > 55
    assert worst_snr(model, result.to_bytes(), data) > 30


def scaling_and_convolution(size=1, spread=3, activation="NONE", stride=1, is_shared=False):
    net = Net(count=8)
    factors = net.const(np.geomspace(-1, -spread, 8, dtype=np.float32).reshape(1, 1, 1, 8))
    scaled = net.depthwise(net.input(1, 24, 24, 8), 1, stride, activation, factors)
    y = net.conv(scaled, size=size, stride=2, activation="RELU")
    if size == 2:
        net.operators[-1].options = net.operators[-1].options.replace(padding="VALID")
    return net.bytes(y=y, **{"scaled": scaled} if is_shared else {}), net.data


@pytest.mark.parametrize(
    ("form", "rules", "layers"),
    [
        ({}, [], 1),
        ({"size": 2}, [], 1),
        ({"size": 3}, [], 2),
        ({"spread": 20}, [], 2),
        ({"activation": "RELU"}, [], 2),
        ({"stride": 2}, [], 2),
        ({"is_shared": True}, [], 2),
        ({}, [{"select": {"ops": "CONV_2D"}, "mode": "float"}], 2),
    ],
)
def test_a_scaling_folds_into_the_next_convolution_only_where_nothing_is_lost(form, rules, layers):
    model, data = scaling_and_convolution(**form)
    recipe = {"extends": "int8-static", "rules": rules}
    result, plain = (quantized(model, recipe, data, target=t) for t in (None, "tflite-micro"))
    assert len(operators(result, "CONV_2D")) == layers and not slow(result)
    got, want = (worst_snr(model, each.to_bytes(), data) for each in (result, plain))
    assert got > max(want - 0.3, 25)


@pytest.mark.parametrize("build", [lambda: scaling(8), scaling_and_convolution])
@pytest.mark.parametrize(("made_for", "target"), [("tflite-micro", None), (None, "tflite-micro")])
def test_statistics_with_and_without_the_scaling_serve_each_other(build, made_for, target):
    model, data = build()
    recipe = extended("int8-static", {"weights": {"rounding": "gptq"}})
    statistics = Quantizer(model).calibrate(recipe, data, target=made_for)
    result = quantized(model, recipe, statistics=statistics, target=target)
    assert worst_snr(model, result.to_bytes(), data) > 30


@pytest.mark.parametrize(("second", "conversions"), [("FULLY_CONNECTED", 1), ("LOGISTIC", 2)])
def test_the_second_factor_of_a_product_has_no_zero_point(second, conversions):
    net = Net(count=8)
    x = net.input(samples=np.abs(net.normal(8, 1, 8, 8)))
    right = net.op(second, [x]) if second == "LOGISTIC" else net.dense(x, 8, "RELU")
    right = net.op("TRANSPOSE", [right, net.ints([0, 2, 1])])
    model = net.bytes(y=net.op("BATCH_MATMUL", [x, right], options=Options("BatchMatMulOptions")))
    result = quantized(model, "int8-static", net.data)
    [product] = operators(result, "BATCH_MATMUL")
    assert [tensor.form.zero for tensor in product.inputs] == [-128, 0]
    assert kinds(result).count("QUANTIZE") == conversions
    assert worst_snr(model, result.to_bytes(), net.data) > 38
    assert slow(quantized(model, "int8-static", net.data, target="tflite-micro")) == {product.kind}


def test_a_checked_result_is_timed_and_names_what_is_slow(monkeypatch):
    net = Net(count=2)
    x = net.dense(net.input(samples=net.normal(2, 512, 8)), 32, "RELU")
    model = Quantizer(net.bytes(y=net.op("RSQRT", [net.binary("ADD", x, net.const([1]))])))
    result = model.quantize("int8-static", net.data, strict=True)
    timing = result.report.timing
    assert timing.time_ratio == round(timing.ms / timing.float_ms, 2)
    assert "times the float model's on this CPU" in str(result.report)
    assert "a phone's differs: on x86 without VNNI" in str(result.report)
    # Whatever the times are, each operator is in its group.
    monkeypatch.setattr("ptq.evaluation.timing._NAMED_SHARE", 0)
    costs = _costliest(read_model(result.to_bytes()), 0, {"x": net.data["x"][0]}, total_ms=1e4)
    assert {cost.type: cost.is_slow_kernel for cost in costs}.items() >= {
        ("RSQRT", True),
        ("ADD", False),
    }
    assert "1 RSQRT" in timing.model_copy(update={"costliest": costs}).lines()[2]
    assert model.quantize("int8-static", net.data, target="tflite-micro").report.timing is None
