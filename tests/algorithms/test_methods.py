"""Each method, on a case that is built for it."""

import numpy as np
import pytest

from ptq.formats import model_bytes, read_model
from ptq.graph import Options
from ptq.plugin import Variation
from tests.builder import Net
from tests.judges import DELEGATED, worst_snr
from tests.ops.cases import CASES
from tests.shortcuts import operators, quantized


def snr_of(model, data, **settings):
    """Calibrated on one half of the samples, and measured on the other."""
    seen, unseen = ({name: x[half::2] for name, x in data.items()} for half in (0, 1))
    content = quantized(model, {"rules": [settings]}, seen).to_bytes()
    return worst_snr(model, content, unseen, [DELEGATED])


def gain(model, data, base, **more):
    return snr_of(model, data, weights=base | more) - snr_of(model, data, weights=base)


def correlated(net, shape):
    """Samples that vary in few directions."""
    size = int(np.prod(shape))
    return (
        net.normal(net.count, 4) @ net.normal(4, size) + 0.05 * net.normal(net.count, size)
    ).reshape(-1, *shape)


@pytest.mark.parametrize(
    ("dtype", "granularity", "least"),
    [("int4", "tensor", 3), ("int4", "channel", 1), ("int2", "tensor", 3), ("int2", "channel", 3)],
)
def test_scale_search_clips_heavy_tails(dtype, granularity, least):
    net = Net()
    model = net.bytes(
        y=net.dense(net.input(4, 512), weights=net.const(net.rng.laplace(size=(32, 512))))
    )
    assert gain(model, net.data, {"dtype": dtype, "granularity": granularity}, range="mse") > least


def test_scale_search_in_blocks():
    net = Net()
    model = net.bytes(y=net.dense(net.input(4, 512)))
    plain = {"dtype": "int4", "granularity": 32}
    found = [
        snr_of(model, net.data, mode="dynamic", weights=w)
        for w in (plain, plain | {"range": "mse"})
    ]
    assert found[1] > found[0] + 0.2


def test_scale_search_ignores_large_weights_of_quiet_inputs():
    net = Net()
    sizes = np.float32([3] + [1] * 63)
    weights = net.const(net.rng.uniform(-1, 1, (32, 64)) + 3 * (sizes > 1))
    x = net.input(samples=net.normal(32, 4, 64) * (sizes == 1))
    model = net.bytes(y=net.dense(x, weights=weights))
    recipe = {"rules": [{"weights": {"dtype": "int4", "range": "mse"}}]}
    blind, informed = (
        worst_snr(model, quantized(model, recipe, d).to_bytes(), net.data) for d in (None, net.data)
    )
    assert informed > blind + 6


@pytest.mark.parametrize(
    ("case", "least"),
    [
        ("FULLY_CONNECTED", 12),
        ("CONV_2D", 9),
        ("CONV_2D:grouped", 8),
        ("DEPTHWISE_CONV_2D", 3),
        ("TRANSPOSE_CONV", 8),
        ("BATCH_MATMUL:weights", 16.5),
    ],
)
def test_gptq_uses_the_correlation_of_inputs(case, least):
    net = Net(count=256)
    model = model_bytes(CASES[case](net))
    # A common level in all positions and channels, as after a RELU.
    data = {k: net.normal(256, *[1] * (x.ndim - 1)) + 0.05 * x for k, x in net.data.items()}
    assert gain(model, data, {"dtype": "int4"}, rounding="gptq") > least


@pytest.mark.parametrize("kind", ["independent", "partly correlated", "dead", "two samples"])
def test_gptq_does_no_harm_with_few_or_dead_inputs(kind):
    net = Net(count=4 if kind == "two samples" else 128)
    samples = net.normal(net.count, 1, 512)
    samples += 0.5 * correlated(net, (1, 512)) * (kind == "partly correlated")
    samples[::2, :, 100:] *= kind != "dead"
    model = net.bytes(y=net.dense(net.input(samples=samples), 256))
    assert gain(model, net.data, {"dtype": "int4"}, rounding="gptq") > -0.5


@pytest.mark.parametrize(("own", "independent"), [(0, 32), (1, 125), (100, 32 * 64)])
def test_rows_that_a_sample_repeats_count_as_one(own, independent):
    net, variation = Net(), Variation()
    for _ in range(32):
        variation.add(net.normal(1, 1, 100) + own * net.normal(1, 64, 100))
    assert variation.independent_rows == pytest.approx(independent, rel=0.15)


@pytest.mark.parametrize("sequential", [False, True])
def test_gptq_does_not_fit_a_few_samples_of_many_rows(sequential):
    net = Net(count=64)
    samples = net.normal(64, 1, 128) + 0.2 * net.normal(64, 200, 128)
    model = net.bytes(y=net.dense(net.input(samples=samples), 256))
    assert gain(model, net.data, {"dtype": "int4"}, rounding="gptq", sequential=sequential) > -0.5


@pytest.mark.parametrize("mode", ["weight_only", "dynamic", "static"])
@pytest.mark.parametrize("has_bias", [True, False])
def test_bias_correction_takes_out_the_mean_error(mode, has_bias):
    net = Net()
    model = net.bytes(
        y=net.dense(net.input(samples=3 + 0.3 * net.normal(32, 4, 64)), bias=has_bias)
    )
    plain, corrected = (
        snr_of(model, net.data, mode=mode, weights={"dtype": "int4", "bias_correction": corrects})
        for corrects in (False, True)
    )
    assert corrected > plain + 15.5


@pytest.mark.parametrize(("method", "least"), [("percentile", 11.5), ("mse", 2), ("entropy", 10)])
def test_activation_range_leaves_out_a_rare_spike(method, least):
    net = Net(count=64)
    samples = net.normal(64, 64, 256)
    samples[0, 0, 0] = 40
    model = net.bytes(y=net.reshape(net.input(samples=samples), 256, 64))
    plain, chosen = (snr_of(model, net.data, activations={"range": r}) for r in ("minmax", method))
    assert chosen > plain + least


@pytest.mark.parametrize("method", ["percentile", "mse", "entropy"])
def test_activation_range_keeps_an_even_spread_whole(method):
    net = Net()
    pixels = net.rng.integers(0, 256, (32, 1024)).astype(np.float32)
    model = net.bytes(y=net.reshape(net.input(samples=pixels), 32, 32))
    assert snr_of(model, net.data, activations={"range": method}) > 120


def test_headroom_holds_values_beyond_the_samples():
    net = Net()
    samples = net.normal(32, 64)
    samples[1::2] *= 1.5
    model = net.bytes(y=net.reshape(net.input(samples=samples), 8, 8))
    tight, wide = (
        snr_of(model, net.data, activations={"dtype": "int16", "headroom": h}) for h in (1, 2)
    )
    assert wide > tight + 59


def test_int8_weights_stay_above_the_least_integer():
    net = Net()
    model = net.bytes(
        y=net.dense(net.input(1, 4096), weights=net.const(net.rng.laplace(size=(8, 4096))))
    )
    recipe = {"rules": [{"mode": "dynamic", "weights": {"range": "mse"}}]}
    assert operators(quantized(model, recipe))[0].inputs[1].stored().min() == -127


def test_scales_of_faint_blocks_do_not_underflow():
    net = Net()
    weights = net.normal(8, 128) * np.repeat([1, 1e-7, 0, 1], 32)
    model = net.bytes(y=net.dense(net.input(1, 128), weights=net.const(weights)))
    [layer] = read_model(quantized(model, "int4-dynamic").to_bytes()).operators
    assert layer.inputs[1].form.scale.min() >= np.finfo(np.float16).tiny


def test_layer_whose_inputs_cannot_be_measured_is_reported():
    net = Net()
    options = Options("BatchMatMulOptions")
    model = net.bytes(
        y=net.op("BATCH_MATMUL", [net.input(2, 4, 64), net.weights(2, 64, 8)], (2, 4, 8), options)
    )
    assert "nearest" in quantized(model, "int8-static-accurate", net.data).report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("width", [16_384, 9_001])
def test_gptq_works_in_blocks_on_a_very_wide_layer(width):
    net = Net()
    rows = net.normal(8, 16, 12) @ net.normal(12, width)
    model = net.bytes(y=net.dense(net.input(samples=rows), 8))
    plain, rounded = (
        quantized(model, {"rules": [{"weights": {"dtype": "int4", "rounding": how}}]}, net.data)
        for how in ("nearest", "gptq")
    )
    assert "in blocks of 2,048" in rounded.report.notes[-1]
    before, after = (worst_snr(model, each.to_bytes(), net.data) for each in (plain, rounded))
    assert after > before + 6
