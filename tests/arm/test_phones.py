"""Results on emulated Arm CPUs: they agree with this computer's, and take no more than float."""

from functools import cache

import pytest

from tests.arm.emulator import CPUS, FOLDER, run_on
from tests.builder import Net
from tests.judges import outputs, snr
from tests.shortcuts import extended, quantized

pytestmark = pytest.mark.skipif(not FOLDER, reason="needs QEMU; see `make test-arm`")

UINT8_INPUT = extended("int8-static", io={"inputs": "uint8"})
RECIPES = ["int8-static", UINT8_INPUT, "int4-static", "int8-dynamic", "int8-weight-only"]
NOISE = 1.02
"""Where a result computes as the float model does, the counts still differ a little."""


def separable(net):
    x = net.conv(net.input(1, 24, 24, 3), 64, stride=2, activation="RELU")
    for _ in range(3):
        x = net.conv(net.depthwise(x, activation="RELU"), 64, size=1, activation="RELU")
    return x


def with_prelu(net):
    x = net.input(1, 16, 16, 16)
    for _ in range(3):
        x = net.op("PRELU", [net.conv(x, 16), net.const(0.2 * net.normal(1, 1, 16))])
    return x


def tapering(net):
    """Most of its work is in thin layers on a large image."""
    x = net.conv(net.input(1, 64, 64, 3), 16, stride=2, activation="RELU")
    for channels in (32, 16, 32, 16):
        x = net.conv(x, channels, size=1, activation="RELU")
    return net.conv(net.conv(x, 64, stride=8, activation="RELU"), 64, stride=2)


def dense_on_tokens(net):
    x = net.input(1, 32, 128)
    for _ in range(4):
        x = net.dense(x, 128, "RELU")
    return x


@cache
def family(build):
    """A float model and its results, with their samples."""
    model = (net := Net(count=4)).bytes(y=build(net))
    return [model, *(quantized(model, recipe, net.data).to_bytes() for recipe in RECIPES)], net.data


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("build", [separable, tapering, with_prelu, dense_on_tokens])
def test_results_are_right_and_take_no_more_instructions_than_float(build, cpu):
    models, data = family(build)
    original, *runs = run_on(cpu, [(model, {"x": data["x"][0]}) for model in models])
    for recipe, model, run in zip(RECIPES, models[1:], runs, strict=True):
        assert snr(outputs(model, data)["y"][0], run.outputs["y"]) > 25, recipe
        assert run.instructions < NOISE * original.instructions, recipe
    assert runs[0].instructions < 0.9 * original.instructions


def test_blocks_that_the_target_calls_slow_are_slow():
    model = (net := Net(count=1)).bytes(y=net.dense(net.input(1, 256), 256))
    recipes = (extended("int4-dynamic", {"weights": {"granularity": n}}) for n in (16, 32))
    calls = [(quantized(model, recipe).to_bytes(), {"x": net.data["x"][0]}) for recipe in recipes]
    slow, fast = run_on("cortex-a76", calls)
    assert slow.instructions > 10 * fast.instructions
