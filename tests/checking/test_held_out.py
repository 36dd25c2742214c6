"""The figures come from samples that nothing was fitted to."""

import numpy as np
import pytest

from tests.builder import Net, small_cnn
from tests.checking.models import applied, untouched
from tests.judges import outputs, snr
from tests.shortcuts import extended, quantized


def test_a_recipe_that_overfits_prints_the_figure_of_unseen_samples():
    net = Net()
    x = net.input(samples=net.normal(224, 1, 64) @ net.normal(64, 256))
    model = net.bytes(y=net.dense(x, 64))
    given, unseen = ({"x": part} for part in np.split(net.data["x"], [32]))
    result = applied(model, extended("int8-weight-only", {"weights": {"rounding": "gptq"}}), given)
    fitted, true = (
        snr(outputs(model, data)["y"], outputs(result.to_bytes(), data)["y"])
        for data in (given, unseen)
    )
    assert fitted > true + 4
    assert result.report.error[0].snr_db == pytest.approx(true, abs=1.5)
    assert result.report.checked_on == "held-out" and "held out" in str(result.report)


def test_where_nothing_is_fitted_all_samples_judge_the_result_itself():
    model, data = small_cnn()
    result = untouched(model, "int8-dynamic", data)
    assert (result.report.checked_on, result.report.checked_samples) == ("given", 32)
    measured = snr(outputs(model, data)["y"], outputs(result.to_bytes(), data)["y"])
    assert result.report.error[0].snr_db == pytest.approx(measured, abs=0.01)


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_neither_the_check_nor_the_order_of_samples_changes_the_result(rounding):
    model, data = small_cnn()
    recipe = extended("int8-static", {"weights": {"rounding": rounding}})
    first, again = (untouched(model, recipe, x) for x in (data["x"], data["x"][::-1]))
    assert first.to_bytes() == again.to_bytes() == quantized(model, recipe, data).to_bytes()
    assert first.report.error[0].snr_db == pytest.approx(again.report.error[0].snr_db)
