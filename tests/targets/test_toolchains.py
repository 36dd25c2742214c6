"""Each built-in target, on its real toolchain."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ptq.formats import read_model
from ptq.runtime.backends import backend_for
from ptq.targets import load_target, violations
from tests.builder import Net, small_cnn
from tests.judges import outputs, snr, worst_snr
from tests.ops.cases import CASES
from tests.shortcuts import kinds, quantized
from tests.targets import toolchains
from tests.targets.required import accepted
from tests.targets.toolchains import needs

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
STATIC = ["int8-static", "int16x8", "int4-static"]
needs_micro = needs("tflite_micro", "tflite-micro")
needs_vela = needs("ethosu", "ethos-u-vela")
needs_nnef = needs("nnef_tools", "nnef-tools")
needs_tvm = needs("tvm", "apache-tvm; see `make test-tvm`")


@cache
def cnn_for(target, recipe):
    model, data = small_cnn()
    return model, data, quantized(model, recipe, data, target=target)


def assert_follows_litert(run, model, data, content, margin):
    want, theirs = outputs(model, data), run(content, data)
    ours = outputs(content, data) if backend_for(read_model(content)) == "litert" else None
    for name, values in want.items():
        # What LiteRT lacks, the 16x8 LSTM, loses only what its int8 weights do.
        least = min(snr(values, ours[name]) - margin, 60) if ours else 35
        assert snr(values, theirs[name].reshape(values.shape)) > least


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize("recipe", [*STATIC, "int8-dynamic", "int4-weight-only", "fp16"])
def test_micro_follows_litert(recipe):
    model, data, result = cnn_for("tflite-micro", recipe)
    assert_follows_litert(toolchains.run_on_micro, model, data, result.to_bytes(), 1)


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize("key", CASES)
def test_micro_computes_each_operator_that_its_target_allows(key):
    model, data, results = accepted(key, "tflite-micro")
    for content in results:
        assert_follows_litert(toolchains.run_on_micro, model, data, content, 3)


@needs_vela
@pytest.mark.parametrize("recipe", STATIC)
def test_vela_leaves_nothing_to_the_cpu(recipe):
    result = cnn_for("ethos-u", recipe)[2]
    assert result.report.inputs == ("int16" if recipe == "int16x8" else "int8")
    assert toolchains.left_on_cpu_by_vela(result.to_bytes())[0] == 0


@needs_vela
def test_vela_takes_the_example():
    result = quantized(
        DIGITS / "model.tflite", "int8-static", DIGITS / "calibration.npz", target="ethos-u"
    )
    assert toolchains.left_on_cpu_by_vela(result.to_bytes())[0] == 0


@needs_vela
def test_vela_takes_the_bias_of_a_dead_channel():
    net = Net()
    x, weights = net.input(1, 4, 4, 8), net.normal(8, 1, 1, 8)
    weights[0] *= 1e-12
    model = net.bytes(y=net.conv(x, weights=net.const(weights), bias=net.const(np.full(8, 9))))
    recipe = {"rules": [{"mode": "static", "activations": {"dtype": "int16"}}]}
    content = quantized(model, recipe, net.data, target="ethos-u").to_bytes()
    assert toolchains.left_on_cpu_by_vela(content)[0] == 0


@needs_nnef
@pytest.mark.parametrize("recipe", STATIC)
def test_nnef_keeps_every_scale(recipe):
    content = cnn_for("nnef", recipe)[2].to_bytes()
    found = toolchains.converted_to_nnef(content).tensors.values()
    kept = np.concatenate([np.ravel(t.quantization["scale"]) for t in found if t.quantization])
    for tensor in read_model(content).subgraphs[0].tensors:
        assert np.isclose(tensor.form.scale[:, None], kept, 1e-4, 0).any(axis=1).all(), tensor


@needs_tvm
@pytest.mark.parametrize("recipe", [*STATIC, "fp16"])
def test_tvm_follows_litert(recipe):
    model, data, result = cnn_for("tvm", recipe)
    assert_follows_litert(toolchains.run_on_tvm, model, data, result.to_bytes(), 6)


@needs_tvm
@pytest.mark.parametrize("key", [key for key in CASES if not key.startswith("BATCH_MATMUL:")])
def test_tvm_computes_each_operator_that_its_target_allows(key):
    model, data, results = accepted(key, "tvm")
    for content in results:
        assert_follows_litert(toolchains.run_on_tvm, model, data, content, 6)


def test_depthwise_with_an_int32_bias_is_grouped_and_still_runs_on_litert():
    net = Net()
    model = net.bytes(y=net.depthwise(net.input(1, 6, 6, 4), multiplier=2, stride=2))
    result = quantized(model, "int16x8", net.data, target="nnef")
    assert kinds(result) == ["CONV_2D"]
    assert any("grouped" in note for note in result.report.notes)
    assert worst_snr(model, result.to_bytes(), net.data) > 44.5
    assert not violations(read_model(result.to_bytes()), load_target("litert"))
