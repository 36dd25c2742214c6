"""A poor result gets better methods before wider types, and a step that does harm is left out."""

import pytest

from ptq import Quantizer
from ptq.errors import CheckError
from ptq.graph import Options
from tests.algorithms.gated import block
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import extended, quantized

MODEL, DATA, UNSEEN = block()
pytestmark = pytest.mark.slow


def repeats(result, model, data, folder):
    result.save_recipe(path := folder / "saved.yaml")
    again = Quantizer(model).quantize(path, data)
    return again.to_bytes() == result.to_bytes() and not again.report.repaired_because


@pytest.mark.parametrize("settings", [{"target": "ethos-u55"}, {"io": "int8"}])
def test_plain_int8_reaches_the_accurate_methods_and_widens_nothing(settings, tmp_path):
    plain = quantized(MODEL, "int8-static", DATA, **settings)
    assert worst_snr(MODEL, plain.to_bytes(), UNSEEN) < 15
    result = Quantizer(MODEL).quantize("int8-static", DATA, **settings)
    assert worst_snr(MODEL, result.to_bytes(), UNSEEN) > 25
    assert result.report.has_better_methods
    assert all("int8" in op.got for op in result.report.operators)
    assert "Recipe     int8-static," in str(result.report)
    assert "took the methods of the accurate recipes" in str(result.report)
    assert repeats(result, MODEL, DATA, tmp_path)


def test_the_accurate_recipe_is_no_worse_than_a_repair_of_the_plain_one():
    plain, accurate = (
        Quantizer(MODEL).quantize(recipe, DATA, min_snr=29.5)
        for recipe in ("int8-static", "int8-static-accurate")
    )
    assert accurate.report.repaired_because.startswith("the result passes by only")
    assert plain.report.repairs
    assert accurate.to_bytes() == plain.to_bytes()


def test_a_method_that_the_user_states_stays():
    recipe = extended("int8-static", {"weights": {"rounding": "nearest"}}, prepare=[])
    report = Quantizer(MODEL).quantize(recipe, DATA).report
    assert report.repairs
    assert not any("equalize" in note for note in report.notes)


def test_strict_gets_no_other_methods():
    with pytest.raises(CheckError, match="`strict` allows no repair"):
        Quantizer(MODEL).quantize("int8-static", DATA, strict=True)


def rare_peaks():
    """Its output follows the largest input, which a range for the least squared error cuts off."""
    net = Net()
    samples = net.normal(32, 1, 128, 128, 1)
    samples[:, 0, 0, 0, 0] = net.rng.uniform(10, 40, 32)
    x = net.input(samples=samples)
    peak = net.op("REDUCE_MAX", [x, net.ints([1, 2])], (1, 1), Options("ReducerOptions"))
    return net.bytes(y=peak), net.data


def test_a_step_that_does_harm_on_held_out_samples_is_left_out(tmp_path):
    model, data = rare_peaks()
    plain, unchecked = (
        worst_snr(model, quantized(model, recipe, data, io="int8").to_bytes(), data)
        for recipe in ("int8-static", "int8-static-accurate")
    )
    assert unchecked < plain - 2
    result = Quantizer(model).quantize("int8-static-accurate", data, io="int8")
    assert worst_snr(model, result.to_bytes(), data) > plain - 0.3
    assert result.report.notes[-1].endswith("better without: the method for ranges.")
    assert repeats(result, model, data, tmp_path)
