import numpy as np
import pytest
import yaml

from ptq import Error, Quantizer
from ptq.errors import CheckError, DataError
from tests.builder import Net, small_cnn
from tests.judges import outputs, worst_snr
from tests.shortcuts import quantized
from tests.tuning.models import classifier

MODEL, DATA, UNSEEN = classifier()


def tune(data=DATA, **settings):
    return Quantizer(MODEL).tune(data, **settings)


def measure(result):
    return len(result.to_bytes()), worst_snr(MODEL, result.to_bytes(), UNSEEN)


def reapplied(result, model=MODEL, data=DATA):
    return quantized(model, yaml.safe_load(result.tuning.recipe), data).to_bytes()


@pytest.fixture(scope="module")
def accurate():
    return measure(quantized(MODEL, "int8-static-accurate", DATA))


@pytest.mark.slow
def test_a_size_is_met_and_the_room_is_used(accurate):
    smallest = measure(quantized(MODEL, "int4-static", DATA))
    limit = (smallest[0] + accurate[0]) // 2
    result = tune(max_size=limit)
    size, snr = measure(result)
    assert result.tuning.bytes == size <= limit
    assert snr > smallest[1]
    assert result.tuning.held_back_samples == 64
    assert reapplied(result) == result.to_bytes()
    assert tune({"x": DATA["x"][::-1]}, max_size=limit).to_bytes() == result.to_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("step", "growth"), [(-12, 1), (4, 1.3)])
def test_an_snr_holds_on_unseen_samples(accurate, step, growth):
    goal = accurate[1] + step
    result = tune(min_snr=goal)
    size, snr = measure(result)
    assert result.tuning.snr_db >= goal
    assert snr > goal - 1.5
    assert size < growth * accurate[0]
    assert reapplied(result) == result.to_bytes()


@pytest.mark.slow
def test_the_nearest_size_is_named_and_can_be_had():
    with pytest.raises(CheckError, match=r"the nearest has \d+ bytes") as error:
        tune(max_size="1kB")
    nearest = int(str(error.value).split("nearest has ")[1].split()[0])
    assert len(tune(max_size=nearest).to_bytes()) == nearest


@pytest.mark.slow
def test_an_snr_beyond_what_the_inputs_allow_fails():
    with pytest.raises(CheckError, match=r"an SNR of [2-4]\d\.\d dB"):
        tune(min_snr=70, io="int8")


@pytest.mark.slow
def test_labels_bound_the_drop():
    labels = outputs(MODEL, DATA)["y"].argmax(-1).ravel()
    result = tune(max_drop=1, labels=labels)
    assert result.tuning.drop <= 1 < result.tuning.points[0].drop
    assert any("only 64 samples" in warning for warning in result.report.warnings)


@pytest.mark.slow
def test_a_metric_gets_the_outputs_with_their_places():
    want = outputs(MODEL, DATA)["y"]

    def closeness(found, numbers):
        return -np.abs(np.stack([each["y"] for each in found]) - want[numbers]).mean()

    result = tune(max_drop=0.004, metric=closeness)
    error = outputs(result.to_bytes(), UNSEEN)["y"] - outputs(MODEL, UNSEEN)["y"]
    assert 0 < result.tuning.drop <= 0.004
    assert np.abs(error).mean() < 0.006
    with pytest.raises(Error, match="one finite number"):
        tune(max_drop=1, metric=lambda found, numbers: None)


def test_selected_rules_stay_and_the_recipe_stands_alone():
    start = {
        "extends": "int8-static",
        "io": {"inputs": "int8"},
        "ranges": {"x": [-5, 5]},
        "rules": [{"select": {"index": 1}, "mode": "weight_only", "weights": {"dtype": "float16"}}],
    }
    result = tune(min_snr=0, start=start)
    got = {op.index: op.got for op in result.report.operators}
    assert "int4" in got[0]
    assert got[1] == "weight-only, float16 weights"
    assert result.report.inputs == "int8"
    assert reapplied(result) == result.to_bytes()


def test_a_dynamic_start_keeps_float_activations():
    result = tune(min_snr=0, start="int8-dynamic")
    assert {op.got.split(",")[0] for op in result.report.operators} == {"dynamic", "float"}
    assert "int4" in result.report.operators[1].got


def test_shared_weights_are_stored_once():
    net = Net()
    weights = net.weights(48, 48)
    x = net.dense(net.dense(net.input(1, 48), weights=weights), weights=weights)
    model = net.bytes(y=net.dense(x, 48))
    result = Quantizer(model).tune(net.data, min_snr=18)
    first, second = (op.got for op in result.report.operators if op.index < 2)
    assert first == second


@pytest.mark.slow
def test_the_result_runs_on_tflite_micro():
    pytest.importorskip("tflite_micro")
    model, data = small_cnn(count=16)
    result = Quantizer(model).tune(data, min_snr=42, target="tflite-micro")
    assert result.tuning.points[0].bytes < result.tuning.bytes
    assert result.validate(data, backend="tflite-micro").snr_db > 38
    assert reapplied(result, model, data) == result.to_bytes()


def test_a_heavy_model_is_judged_on_one_fold(monkeypatch):
    monkeypatch.setattr("ptq.tuning.tuner.HEAVY_WORK", 0)
    result = tune(min_snr=0)
    assert (result.tuning.samples, result.tuning.held_back_samples) == (64, 16)
    assert reapplied(result) == result.to_bytes()


def test_few_samples_are_reported():
    result = tune({"x": DATA["x"][:3]}, min_snr=0, trust_data=True)
    assert any("only 3 samples could be held back" in text for text in result.report.warnings)
    with pytest.raises(DataError, match="too few"):
        tune({"x": DATA["x"][:1]}, min_snr=0, trust_data=True)
