"""`apply`, `plan` and `inspect` ask one oracle, which sees shapes and options."""

import json

import pytest

from ptq import Quantizer
from ptq.errors import RecipeError
from ptq.formats import model_bytes, read_model
from ptq.graph import Options
from ptq.targets import load_target
from tests.builder import Net
from tests.evaluation.pairs import command
from tests.shortcuts import extended, quantized, reasons


def inspected(tmp_path, content, target="litert"):
    (path := tmp_path / "model.tflite").write_bytes(content)
    return json.loads(command("inspect", path, "--target", target, "--json").stdout)


def product(net, batch):
    x = net.input(batch, 2, 4, 32)
    shape = (batch, 2, 4, 8)
    return net.op("BATCH_MATMUL", [x, net.weights(32, 8)], shape, Options("BatchMatMulOptions"))


def groups(net, count):
    return net.conv(net.input(1, 4, 4, 8 * count), weights=net.weights(8, 3, 3, 8))


@pytest.mark.parametrize(("build", "words"), [(product, "batch axis"), (groups, "with groups")])
def test_inspect_finds_the_obstacles_that_apply_avoids(tmp_path, build, words):
    recipe = extended("int8-dynamic", {"weights": {"granularity": "tensor"}})
    easy, hard = (net.bytes(y=build(net, n)) for net, n in ((Net(), 1), (Net(), 2)))
    [why] = reasons(quantized(hard, recipe)).values()
    # Another tool would give the hard case the kernel of the easy one.
    foreign = read_model(quantized(easy, recipe).to_bytes())
    foreign.operators[0].inputs[0].shape = read_model(hard).operators[0].inputs[0].shape
    [problem] = inspected(tmp_path, model_bytes(foreign))["problems"]
    assert words in why and problem["problem"] == why


def test_inspect_tells_risky_and_slow_kernels_from_refused_ones(tmp_path):
    net = Net()
    model = net.bytes(y=net.softmax(net.dense(net.input(1, 8), 600)))
    pinned = extended("int16x8", {"select": {"ops": "SOFTMAX"}, "mode": "static"})
    result = quantized(model, pinned, net.data)
    found = inspected(tmp_path, result.to_bytes())
    assert not found["problems"]
    assert [each["type"] for each in found["risks"]] == ["SOFTMAX"]
    assert found["risks"][0]["problem"] in result.report.warnings[0]
    assert [each["type"] for each in found["slow"]] == ["FULLY_CONNECTED"]
    assert not inspected(tmp_path, result.to_bytes(), "tflite-micro")["slow"]


def mean(net, length):
    x = net.input(2, length, 100)
    return net.op("MEAN", [x, net.ints([1])], (2, 100), Options("ReducerOptions"))


LIMITS = {
    "max_stride: 2": lambda net, n: net.conv(net.input(1, 9, 9, 2), stride=n),
    "max_kernel_size: 2": lambda net, n: net.conv(net.input(1, 9, 9, 2), size=n),
    "max_rank: 2": lambda net, n: net.op("TANH", [net.input(*[2] * n)]),
    "max_batch: 2": lambda net, n: net.conv(net.input(n, 4, 4, 2)),
    "max_axis_length: 2": mean,
    "max_stride: 1, options: {fused_activation_function: RELU}": lambda net, n: net.conv(
        net.input(1, 9, 9, 2), stride=2, activation="RELU" if n > 2 else "NONE"
    ),
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("size", [2, 3])
def test_a_target_states_a_limit_once_for_every_command(tmp_path, limit, size):
    (chip := tmp_path / "chip.yaml").write_text(
        f"extends: litert\nlimits: [{{mode: static, except_ops: [QUANTIZE, DEQUANTIZE], {limit}}}]"
    )
    net = Net(count=4)
    model = net.bytes(y=LIMITS[limit](net, size))
    [planned] = Quantizer(model).plan("int8-static", target=chip).operators
    [applied] = quantized(model, "int8-static", net.data, target=chip).report.operators
    found = inspected(tmp_path, quantized(model, "int8-static", net.data).to_bytes(), chip)
    assert planned.reasons == applied.reasons == [each["problem"] for each in found["problems"]]
    assert applied.got.startswith("static") == (size == 2)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("options: {pading: SAME}", "'padding'"),
        ("options: {padding: SAM}", "'SAME'"),
        ("max_strides: 2", "'stride'"),
    ],
)
def test_a_misspelt_limit_is_an_error(tmp_path, entry, words):
    (chip := tmp_path / "chip.yaml").write_text(f"extends: litert\nlimits: [{{{entry}}}]")
    with pytest.raises(RecipeError, match=words):
        load_target(chip)
