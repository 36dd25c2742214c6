"""Each `prepare` step keeps the float function, and gains on a case that is built for it."""

import cProfile

import numpy as np
import pytest

from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Options
from tests.builder import Net, small_cnn
from tests.judges import worst_snr
from tests.shortcuts import extended, kinds, quantized

PER_TENSOR = {"weights": {"granularity": "tensor"}}


def uneven_convolutions():
    net, sizes = Net(), np.geomspace(0.02, 20, 16)
    weights = net.const(0.2 * net.normal(16, 3, 3, 4) * sizes[:, None, None, None])
    x = net.conv(
        net.input(1, 8, 8, 4), weights=weights, bias=net.const(0.1 * sizes), activation="RELU"
    )
    x = net.depthwise(x, 2, bias=net.const(np.zeros(32)), activation="RELU")
    weights = net.const(0.2 * net.normal(8, 1, 1, 32) / np.repeat(sizes, 2))
    return net.bytes(y=net.conv(x, weights=weights)), net.data


def outlier_channels():
    """A gated block between a product with a constant and a residual sum, as in a transformer."""
    net, sizes = Net(), np.float32([60, 40] + [1] * 62)
    x = net.input(1, 8, 64)
    loud = net.binary("MUL", net.op("TANH", [x]), net.const(sizes))
    gate = net.op("GELU", [net.dense(loud, weights=net.const(net.normal(64, 64) / sizes / 6))])
    up = net.dense(loud, weights=net.const(net.normal(64, 64) / sizes / 6 * sizes[:, None]))
    down = net.dense(net.binary("MUL", gate, up), weights=net.const(net.normal(64, 64) / sizes / 6))
    return net.bytes(y=net.binary("ADD", x, down)), net.data


def outliers_at_both_ends():
    net, sizes = Net(), np.float32([80] + [1] * 63)
    x = net.input(samples=net.normal(32, 8, 64) * sizes)
    loud = net.dense(x, weights=net.const(net.normal(64, 64) / sizes / 8 * sizes[:, None]))
    return net.bytes(y=net.op("TANH", [loud])), net.data


def faint_weights():
    net, sizes = Net(), np.repeat(np.float32([1, 200]), 32)
    x = net.input(samples=net.normal(32, 4, 64) * sizes)
    return net.bytes(y=net.dense(x, weights=net.const(net.normal(32, 64) / sizes))), net.data


def pooled_classifier():
    net = Net()
    window = {"filter_height": 12, "filter_width": 12, "stride_h": 1, "stride_w": 1}
    options = Options("Pool2DOptions", padding="VALID", **window)
    x = net.conv(net.input(1, 12, 12, 4), bias=net.const(np.zeros(8)))
    return net.bytes(y=net.op("AVERAGE_POOL_2D", [x], (1, 1, 1, 8), options)), net.data


CASES = [
    ("equalize", uneven_convolutions, extended("int8-weight-only", PER_TENSOR), 38),
    ("equalize", uneven_convolutions, extended("int8-static"), 32),
    ("smooth", outlier_channels, extended("int8-static"), 29),
    ("smooth", outliers_at_both_ends, extended("int8-static"), 29.5),
    ("balance", faint_weights, extended("int8-dynamic"), 28),
    ("pool_as_mean", pooled_classifier, extended("int8-static", target="tflite-micro"), 32),
]


@pytest.mark.parametrize(("step", "build", "recipe", "least"), CASES)
def test_step_keeps_the_function_and_lowers_the_error(step, build, recipe, least):
    model, data = build()
    prepared = quantized(model, {"prepare": [step]}, data)
    assert prepared.report.notes[0].startswith(step)
    assert worst_snr(model, prepared.to_bytes(), data) > 120
    without, with_it = (
        worst_snr(model, quantized(model, recipe | {"prepare": steps}, data).to_bytes(), data)
        for steps in ([], [step])
    )
    assert with_it > least > without + 14


@pytest.mark.parametrize("activation", ["RELU", "RELU6", "TANH"])
def test_equalize_goes_through_sums_but_not_through_other_activations(activation):
    net, sizes = Net(), np.geomspace(0.1, 30, 8)[:, None, None, None]
    x = net.input(1, 6, 6, 8)
    first, second = (net.conv(x, weights=net.const(net.normal(8, 1, 1, 8) * sizes)) for _ in "ab")
    total = net.op(activation, [net.binary("ADD", first, second)])
    model = net.bytes(y=net.conv(total, weights=net.weights(8, 1, 1, 4)))
    result = quantized(model, {"prepare": ["equalize"]})
    assert worst_snr(model, result.to_bytes(), net.data) > 120
    assert bool(result.report.notes) == (activation == "RELU")


@pytest.mark.parametrize("axis", [1, -1])
def test_factors_pass_a_mean_only_if_it_leaves_the_channels_apart(axis):
    net = Net()
    weights = net.const(net.normal(8, 8) * np.geomspace(0.1, 30, 8)[:, None])
    mean = net.op(
        "MEAN",
        [net.dense(net.input(2, 8, 8), weights=weights), net.ints(axis)],
        (2, 8),
        Options("ReducerOptions"),
    )
    model = net.bytes(y=net.dense(mean))
    result = quantized(model, {"prepare": ["equalize"]})
    assert worst_snr(model, result.to_bytes(), net.data) > 120
    assert bool(result.report.notes) == (axis == 1)


def test_a_tensor_with_a_stated_range_keeps_its_values():
    model, _ = uneven_convolutions()
    ranges = {"conv_2d0": [0, 9], "depthwise_conv_2d1": [0, 9]}
    assert not quantized(model, {"prepare": ["equalize"], "ranges": ranges}).report.notes


def test_rules_speak_of_the_model_as_it_was_given():
    model, data = pooled_classifier()
    rule = {"select": {"ops": "AVERAGE_POOL_2D"}, "mode": "float"}
    result = quantized(model, extended("int8-static-accurate", rule), data)
    assert kinds(result)[-2:] == ["DEQUANTIZE", "MEAN"]


def test_ordinary_layers_are_left_alone():
    model, data = small_cnn()
    assert not quantized(model, {"prepare": ["balance", "smooth"]}, data).report.notes


@pytest.mark.parametrize("step", ["smooth", "equalize"])
def test_no_factor_passes_a_tensor_that_is_its_own_slope(step):
    net, sizes = Net(), np.float32([50] + [1] * 31)
    loud = net.dense(net.input(4, 32), weights=net.const(net.normal(32, 32) * sizes[:, None]))
    bent = net.op("PRELU", [loud, loud])
    model = net.bytes(y=net.dense(bent, weights=net.const(net.normal(32, 32) / sizes**2)))
    assert (
        worst_snr(model, quantized(model, {"prepare": [step]}, net.data).to_bytes(), net.data) > 110
    )


@pytest.mark.slow
@pytest.mark.parametrize("step", ["smooth", "equalize"])
@pytest.mark.parametrize("ends_in_a_layer", [True, False])
def test_work_on_a_residual_stream_grows_with_its_length(step, ends_in_a_layer):
    def calls(depth):
        net = Net(count=2)
        x = net.dense(net.input(2, 8), 8)
        for _ in range(depth):
            x = net.binary(
                "ADD",
                x,
                net.dense(net.dense(x, 8, "RELU"), weights=net.const(net.normal(8, 8) / 99)),
            )
        model = net.bytes(y=net.dense(x) if ends_in_a_layer else x)
        with cProfile.Profile() as profile:
            quantized(model, {"prepare": [step]}, net.data)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # Imports.
    assert calls(120) < 5 * calls(30)


def test_a_step_adds_no_operator_that_the_target_runs_worse(tmp_path):
    (chip := tmp_path / "chip.yaml").write_text(
        "extends: litert\nkernels: [{ops: MEAN, mode: static, runs: false}]"
    )
    model, data = pooled_classifier()
    assert "MEAN" not in kinds(quantized(model, "int8-static-accurate", data, target=chip))


@pytest.mark.parametrize(
    ("step", "case"),
    [
        ("balance", faint_weights),
        ("equalize", uneven_convolutions),
        ("smooth", outlier_channels),
        ("smooth", outliers_at_both_ends),
    ],
)
def test_signatures_that_share_weights_change_together(step, case):
    content, data = case()
    first = read_model(content)
    [second] = first.copy().signatures
    second.key = "second"
    both = Model([*first.subgraphs, second.subgraph], [*first.signatures, second])
    recipe = {"prepare": [step], "rules": [{"mode": "float"}]}
    alone, together = (
        read_model(quantized(each, recipe, data).to_bytes())
        for each in (content, model_bytes(both))
    )

    def matrices(graph):
        return [t for t in graph.tensors if t.is_constant and len(t.shape) > 1]

    for graph in together.subgraphs:
        for found, expected in zip(matrices(graph), matrices(alone.subgraphs[0]), strict=True):
            np.testing.assert_allclose(found.stored(), expected.stored(), rtol=1e-5)
    assert len({tuple(t.buffer for t in matrices(graph)) for graph in together.subgraphs}) == 1
