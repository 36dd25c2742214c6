"""Without data, a result is checked on samples that ptq makes up."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.evaluation import made_up
from ptq.graph import Options
from tests.builder import Net, small_cnn
from tests.checking.models import applied, bottleneck, refusal, untouched
from tests.judges import worst_snr
from tests.shortcuts import operators, quantized
from tests.state.models import Program

MODEL, DATA = small_cnn()


def test_a_sound_result_is_written_and_says_what_it_was_checked_on():
    result = untouched(MODEL, "int8-dynamic")
    assert result.report.checked_on == "made-up" and "that ptq made up" in str(result.report)
    assert result.to_bytes() == quantized(MODEL, "int8-dynamic").to_bytes()
    assert 30 < result.report.error[0].snr_db < worst_snr(MODEL, result.to_bytes(), DATA) + 3


def test_a_poor_result_is_repaired_or_refused():
    recipe = {"rules": [{"mode": "weight_only", "weights": {"dtype": "int2"}}]}
    assert worst_snr(MODEL, quantized(MODEL, recipe).to_bytes(), DATA) < 12
    message = refusal(MODEL, recipe, strict=True)
    assert "on made-up samples" in message and "--data" in message
    result = applied(MODEL, recipe)
    assert result.report.repairs and worst_snr(MODEL, result.to_bytes(), DATA) > 15


def test_statistics_alone_are_checked_too():
    statistics = Quantizer(MODEL).calibrate("int8-static", DATA)
    result = untouched(MODEL, "int8-static", statistics=statistics)
    assert result.report.checked_on == "made-up"
    assert result.to_bytes() == quantized(MODEL, "int8-static", DATA).to_bytes()

    model, data = bottleneck()
    statistics = Quantizer(model).calibrate("int8-static", data)
    assert "made-up" in refusal(model, "int8-static", statistics=statistics, strict=True)
    result = applied(model, "int8-static", statistics=statistics)
    assert worst_snr(model, result.to_bytes(), data) > 20


def test_ids_stay_within_their_table():
    net = Net()
    ids = net.input(samples=net.rng.integers(0, 40, (32, 6), np.int32))
    rows = net.op("GATHER", [net.weights(40, 32), ids], (6, 32), Options("GatherOptions"))
    assert untouched(net.bytes(y=net.dense(rows)), "int8-dynamic").report.error[0].snr_db > 30


def is_written_unchecked(model, reason, data=None):
    result = applied(model, "int8-dynamic", data)
    [warning] = result.report.warnings
    assert "not checked" in warning and reason in warning and not result.report.error
    return result.to_bytes() == quantized(model, "int8-dynamic").to_bytes()


def test_a_float_model_that_needs_real_samples_is_written_with_a_warning():
    net = Net()
    x = net.input(samples=1000 + np.abs(net.normal(32, 1, 32)))
    model = net.bytes(y=net.dense(net.op("SQRT", [net.binary("SUB", x, net.const(1000))])))
    assert is_written_unchecked(model, "--data")
    untouched(model, "int8-dynamic", net.data)


@pytest.mark.slow
def test_a_loop_that_never_ends_on_made_up_samples_is_stopped(monkeypatch):
    def counting_to(limit):
        """Counts from its input in steps of 2, so from 1 it never reaches an even limit."""
        net = Program()
        start = net.input(name="start", samples=np.zeros((24, 1), np.int32))
        _, x = net.loop(
            lambda net, i, x: net.op("NOT_EQUAL", [i, net.ints([limit])], dtype="bool"),
            lambda net, i, x: [
                net.op("ADD", [i, net.ints([2])], None, Options("AddOptions"), "int32"),
                net.op("TANH", [net.dense(x)]),
            ],
            start,
            net.input(1, 32),
        )
        return net.done(y=x)[0]

    untouched(counting_to(5), "int8-dynamic")
    monkeypatch.setattr(made_up, "_MOST_SECONDS", 0.1)
    assert is_written_unchecked(counting_to(4), "does not run on made-up samples")


def noisy(loudness):
    net = Net()
    noise = net.op("RANDOM_STANDARD_NORMAL", [net.ints([1, 32])], (1, 32), Options("RandomOptions"))
    noise = net.binary("MUL", noise, net.const(loudness))
    return net.bytes(y=net.binary("ADD", net.dense(net.input(1, 32)), noise)), net.data


@pytest.mark.parametrize(("recipe", "has_data"), [("int8-dynamic", False), ("int8-static", True)])
def test_a_random_operator_draws_the_same_values_in_both_models(recipe, has_data):
    model, data = noisy(3)
    result = Quantizer(model).quantize(recipe, data if has_data else None)
    [error] = result.report.error
    assert 33 < error.snr_db < 70
    assert not (result.report.repairs or result.report.warnings)
    assert result.validate(data).snr_db > 33
    [random] = operators(result, "RANDOM_STANDARD_NORMAL")
    assert random.option("seed") == random.option("seed2") == 0
