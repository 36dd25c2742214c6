"""`smooth` holds on samples that it has not seen, and the hazards of transformers are avoided."""

import numpy as np
import pytest

from ptq.graph import Options
from tests.builder import Net
from tests.judges import worst_snr
from tests.passes.spellings import keras_layer_norm
from tests.shortcuts import extended, quantized

SMOOTHED = extended("int8-static", prepare=["smooth"])


def on_unseen(model, data, recipe, **settings):
    """The result of the first 32 samples, and its SNR on the others."""
    seen, unseen = ({k: v[part] for k, v in data.items()} for part in (slice(32), slice(32, None)))
    result = quantized(model, recipe, seen, **settings)
    return result, worst_snr(model, result.to_bytes(), unseen)


def got(result, kind):
    return [op.got.split(",")[0] for op in result.report.operators if op.type == kind]


def test_channels_that_were_quiet_keep_room_to_be_loud():
    net = Net(count=96)
    fires = net.rng.random((96, 1, 256)) < 0.02
    samples = np.abs(net.normal(96, 4, 256)) * np.where(fires, 3, 0.1).astype(np.float32)
    samples[..., 0] = 60 + net.normal(96, 4)
    weights = net.normal(64, 256) / np.float32([600] + [4] * 255)
    model = net.bytes(y=net.dense(net.input(samples=samples), weights=net.const(weights)))
    plain, smoothed = (on_unseen(model, net.data, each)[1] for each in ("int8-static", SMOOTHED))
    assert smoothed > 25 > plain + 3


def test_convolutions_are_smoothed_beside_a_normalization():
    net, sizes = Net(count=48), np.float32([40] + [1] * 31)
    x = net.binary("MUL", keras_layer_norm(net, net.input(1, 4, 4, 32)), net.const(sizes))
    x = net.op("GELU", [net.conv(x, weights=net.const(net.normal(32, 1, 1, 32) / sizes / 6))])
    model = net.bytes(y=x)
    plain, smoothed = (on_unseen(model, net.data, each)[1] for each in ("int8-static", SMOOTHED))
    assert smoothed > 29 > plain + 10


@pytest.mark.parametrize(("loud", "mode"), [(3000, "dynamic"), (4, "static int8")])
def test_a_layer_with_massive_tokens_does_not_round_its_output(loud, mode):
    net = Net(count=48)
    samples = net.normal(48, 1, 16, 32)
    samples[..., 0] = np.arange(16) == 0
    weights = net.normal(32, 32) / 6
    weights[0, 0] = loud
    x = net.dense(net.input(samples=samples), weights=net.const(weights))
    model = net.bytes(y=keras_layer_norm(net, net.binary("ADD", net.inputs["x"], x)))
    result, snr = on_unseen(model, net.data, SMOOTHED)
    assert got(result, "FULLY_CONNECTED") == [mode]
    assert snr > 12


def test_a_cheap_patch_embedding_computes_in_float():
    net = Net(count=40)
    x = net.reshape(net.conv(net.input(1, 8, 8, 3), 32, size=2, stride=2), 1, 16, 32)
    x = keras_layer_norm(net, net.binary("ADD", x, net.const(net.normal(16, 32))))
    result, snr = on_unseen(net.bytes(y=net.dense(x, 512)), net.data, "int8-static")
    assert got(result, "CONV_2D") + got(result, "FULLY_CONNECTED") == ["weight-only", "static int8"]
    assert snr > 33


@pytest.mark.parametrize(
    ("length", "settings", "product", "least"),
    [
        (400, {}, "float", 33),
        (400, {"target": "ethos-u85"}, "static int16", 26),
        (400, {"target": "ethos-u55"}, "static int8", 10),
        (400, {"strict": True}, "static int8", 10),
        (32, {}, "static int8", 28),
    ],
)
def test_long_attention_does_not_round_its_weights_to_int8(length, settings, product, least):
    net = Net(count=40)
    scores = net.normal(40, 1, 8, length)
    scores[:, :, 0, 0] = 12
    shares = net.reshape(net.softmax(net.input(samples=scores)), 1, 1, 8, length)
    values = net.input(1, 1, length, 8, name="values")
    y = net.op("BATCH_MATMUL", [shares, values], (1, 1, 8, 8), Options("BatchMatMulOptions"))
    result, snr = on_unseen(net.bytes(y=y), net.data, "int8-static", **settings)
    assert got(result, "BATCH_MATMUL") == [product]
    assert snr > least
    assert ("attention over" in str(result.report.warnings)) == (
        settings.get("target") == "ethos-u55"
    )
