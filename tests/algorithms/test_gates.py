"""Equalization through gates, ranges with room, and the bias of rounded activations."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.formats import read_model
from tests.algorithms.gated import CHANNELS, GATES, block
from tests.builder import Net
from tests.judges import outputs, worst_snr
from tests.shortcuts import extended, kinds, operators, quantized

EQUALIZED = extended("int8-static", prepare=["equalize_activations"])
INTEGERS = {"io": "int8", "strict": True}


def snr_of(recipe, model, data, unseen):
    return worst_snr(model, quantized(model, recipe, data, **INTEGERS).to_bytes(), unseen)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("excites", [False, True])
def test_uneven_channels_are_evened_out_through_any_spelling_of_a_gate(gate, excites):
    case = block(gate, excites=excites)
    assert snr_of(EQUALIZED, *case) > max(snr_of("int8-static", *case) + 8, 22)


@pytest.mark.parametrize("gate", GATES)
def test_the_rewritten_float_model_computes_the_same(gate):
    model, data, unseen = block(gate, excites=True)
    result = quantized(model, {"prepare": ["equalize_activations"]}, data)
    assert any("evened out" in note for note in result.report.notes)
    assert worst_snr(model, result.to_bytes(), unseen) > 60


@pytest.mark.parametrize(("gate", "is_equalized"), [("hard_swish", True), ("relu", False)])
def test_for_narrow_weights_only_a_network_with_gates_is_equalized(gate, is_equalized, monkeypatch):
    monkeypatch.setitem(GATES, "relu", lambda net, x: net.op("RELU", [x]))
    model, data, _ = block(gate)

    def equalizes(bits):
        recipe = extended("int8-static", prepare=[{"equalize_activations": {"weight_bits": bits}}])
        return any("evened out" in note for note in quantized(model, recipe, data).report.notes)

    assert equalizes(8)
    assert equalizes(4) == is_equalized


def test_even_channels_get_no_further_operator():
    model, data, _ = block(sizes=np.ones(CHANNELS, np.float32))
    plain, equalized = (quantized(model, r, data, **INTEGERS) for r in ("int8-static", EQUALIZED))
    assert "HARD_SWISH" in kinds(equalized)
    assert kinds(equalized) == kinds(plain)


@pytest.mark.parametrize(("gate", "shut"), [("hard_swish", -3), ("swish", -8), ("gelu", -3.5)])
def test_a_range_ends_where_the_gate_is_shut(gate, shut):
    model, data, _ = block(gate)
    form = (
        operators(quantized(model, "int8-static", data, **INTEGERS), "CONV_2D")[1].outputs[0].form
    )
    assert (-128 - form.zero) * form.step == pytest.approx(shut, abs=1.5 * form.step)


def test_a_gate_whose_input_is_also_an_output_keeps_its_range_and_its_values():
    net = Net()
    x = net.dense(net.input(1, 16), weights=net.const(5 * net.normal(32, 16)))
    model = net.bytes(hidden=x, y=net.dense(net.op("HARD_SWISH", [x])))
    result = quantized(model, "int8-static-accurate", net.data, **INTEGERS)
    assert worst_snr(model, result.to_bytes(), net.data) > 28


def test_ranges_leave_room_for_what_few_samples_did_not_show():
    net = Net(count=8)
    x = net.input(samples=net.rng.standard_t(3, (8, 1, 4, 256)).astype(np.float32))
    model = net.bytes(y=net.binary("MUL", x, net.const(2)))
    unseen = {"x": net.rng.standard_t(3, (64, 1, 4, 256)).astype(np.float32)}
    tails = extended("int8-static", {"activations": {"range": "tails"}})
    assert snr_of(tails, model, net.data, unseen) >= snr_of("int8-static", model, net.data, unseen)


def test_the_mean_error_of_a_rounded_input_leaves_the_bias():
    net = Net()
    # One loud channel sets a step of 1, so that the others, at 0.4, are always rounded down.
    samples = np.full((32, 1, 16), 0.4, np.float32)
    samples[:, 0, 0] = np.linspace(0, 255, 32)
    weights = net.const([[0.01] + [1] * 15] * 4)
    model = net.bytes(y=net.dense(net.input(samples=samples), weights=weights))
    want = outputs(model, net.data)["y"]

    def mean_error(corrects):
        recipe = extended("int8-static", {"weights": {"bias_correction": corrects}})
        got = outputs(quantized(model, recipe, net.data).to_bytes(), net.data)["y"]
        return abs(np.mean(got - want))

    assert mean_error(False) > 1
    assert mean_error(True) < 0.1


def test_saved_statistics_give_the_same_bytes():
    model, data, _ = block(excites=True)
    statistics = Quantizer(model).calibrate("int8-static-accurate", data, io="int8")
    saved = quantized(model, "int8-static-accurate", statistics=statistics, io="int8")
    assert saved.to_bytes() == quantized(model, "int8-static-accurate", data, io="int8").to_bytes()
    assert len(kinds(saved)) > len(read_model(model).operators)


def test_merged_statistics_of_parts_are_no_worse_than_plain_int8():
    model, data, unseen = block(excites=True)
    halves = ({"x": data["x"][:16]}, {"x": data["x"][16:]})
    parts = [Quantizer(model).calibrate("int8-static-accurate", half) for half in halves]
    merged = quantized(model, "int8-static-accurate", statistics=parts)
    plain = quantized(model, "int8-static", data)
    assert worst_snr(model, merged.to_bytes(), unseen) > worst_snr(model, plain.to_bytes(), unseen)
