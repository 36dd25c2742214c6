"""Nothing is rounded where a root, a LOG or a sine would magnify the error."""

import numpy as np
import pytest

from tests.builder import Net
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, quantized

RECIPES = {"int8-weight-only": 36, "int8-dynamic": 34, "int8-static": 28, "int16x8": 35}


def sound(net):
    """Tones over a faint noise, from loud to quiet."""
    tones = np.sin(np.arange(32) * net.rng.uniform(0.2, 3, (net.count, 8, 1)))
    levels = 10 ** net.rng.uniform(-3, 0, (net.count, 8, 1))
    return net.input(samples=np.float32(levels * (tones + 1e-3 * net.normal(net.count, 8, 32))))


def transform(net, x, part):
    basis = part(np.fft.rfft(np.diag(np.hanning(32))).T[1:])
    return net.dense(x, weights=net.const(basis), bias=None)


def cube_root_of_magnitudes(net):
    magnitudes = net.op("ABS", [transform(net, sound(net), np.real)])
    return net.op("POW", [magnitudes, net.const([1 / 3])])


def root_of_filter_bank(net):
    x = sound(net)
    real, imaginary = (net.op("SQUARE", [transform(net, x, part)]) for part in (np.real, np.imag))
    filters = net.const(np.eye(16) + np.eye(16, k=1) / 3)
    bank = net.dense(net.binary("ADD", real, imaginary), weights=filters, bias=None)
    return net.op("SQRT", [net.op("SQRT", [bank])])


def fourier_features(net):
    place = net.input(samples=net.rng.uniform(0, 100, (net.count, 8, 2)).astype(np.float32))
    return net.op("COS", [net.dense(place, 16)])


def shifted_time(net):
    time = net.input(samples=net.rng.random((net.count, 8, 1), np.float32))
    late = net.binary("ADD", time, net.const([0.01]))
    phases = net.binary("MUL", late, net.const(np.geomspace(1, 3000, 16)))
    return net.op("SIN", [net.reshape(phases, 8, 16)])


def learned_time(net):
    time = net.dense(net.dense(net.input(8, 16), 16, "RELU"), 1)
    return net.op("SIN", [net.binary("MUL", time, net.const(np.geomspace(1, 30, 16)))])


def table_of_angles(net):
    ids = net.input(samples=net.rng.integers(0, 64, (net.count, 8), np.int32))
    angles = net.const(np.arange(64)[:, None] * np.geomspace(10, 0.01, 16))
    return net.op("SIN", [net.op("EMBEDDING_LOOKUP", [ids, angles], (8, 16))])


def case(front_end):
    net = Net(count=16)
    return net.bytes(y=net.dense(net.dense(front_end(net), 128, "RELU"))), net.data


def network(result):
    return [op.got == op.asked for op in result.report.operators[-2:]]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "front_end",
    [
        cube_root_of_magnitudes,
        root_of_filter_bank,
        fourier_features,
        shifted_time,
        learned_time,
        table_of_angles,
    ],
)
def test_a_front_end_stays_exact_and_the_network_behind_it_is_quantized(front_end, recipe):
    model, data = case(front_end)
    result = quantized(model, recipe, data)
    assert network(result) == [True, True]
    assert worst_snr(model, result.to_bytes(), data) > RECIPES[recipe]


def test_a_rule_can_insist_on_a_front_end():
    model, _ = case(fourier_features)
    result = quantized(model, extended("int8-dynamic", {"select": {"layer": 0}, "mode": "dynamic"}))
    assert result.report.operators[0].got.startswith("dynamic")
    assert "would magnify" in result.report.warnings[0]


@pytest.mark.parametrize("kind", ["SIN", "SQRT"])
def test_layers_inside_a_network_stay_dynamic(kind):
    def inner(net):
        x = net.dense(net.dense(net.input(8, 32), 128, "RELU"))
        return net.op(kind, [net.op("ABS", [x])])

    result = quantized(case(inner)[0], "int8-dynamic")
    assert not any(op.reasons for op in result.report.operators)


@pytest.mark.parametrize("is_apart", [False, True])
def test_an_output_keeps_its_variation_beside_an_offset(is_apart):
    net = Net(count=16)
    hidden, offset = net.dense(net.input(4, 64), 96, "RELU"), net.const([-300, -290])
    y = net.dense(hidden, 2, bias=None if is_apart else offset)
    model = net.bytes(y=net.reshape(net.binary("ADD", y, offset) if is_apart else y, 8))
    result = quantized(model, "int8-static", net.data)
    want, got = (outputs(each, net.data)["y"] for each in (model, result.to_bytes()))
    assert snr(want - want.mean(0), got - want.mean(0)) > 30
    assert result.report.operators[0].got.startswith("static")
