import json
import zipfile

import numpy as np
import pytest

import ptq
from ptq import Quantizer, Statistics
from ptq.calibration import calibrator
from ptq_algorithms.passes.channels import ChannelGroup
from tests.algorithms.test_prepare import outlier_channels
from tests.builder import small_cnn
from tests.judges import outputs, snr
from tests.shortcuts import quantized
from tests.transform.test_graph_shapes import built

MODEL, DATA = small_cnn()
HALVES = DATA["x"][:10], DATA["x"][10:]


def from_statistics(recipe, statistics, model=MODEL):
    return quantized(model, recipe, statistics=statistics).to_bytes()


@pytest.mark.parametrize("recipe", ["int8-static", "int8-static-accurate"])
def test_saved_statistics_give_the_bytes_that_the_data_gives(tmp_path, recipe):
    Quantizer(MODEL).calibrate(recipe, DATA).save(tmp_path / "s")
    assert from_statistics(recipe, tmp_path / "s") == quantized(MODEL, recipe, DATA).to_bytes()


def test_merged_extremes_are_exact_and_serve_other_recipes():
    first, second = (Quantizer(MODEL).calibrate("int8-static", half) for half in HALVES)
    before = from_statistics("int8-static", first)
    assert first.merge(second).samples == 32
    for recipe in ("int8-static", "int16x8"):
        assert from_statistics(recipe, [second, first]) == quantized(MODEL, recipe, DATA).to_bytes()
    assert from_statistics("int8-static", first) == before


def test_signatures_can_be_calibrated_apart():
    model, data = built("two_signatures")
    parts = [Quantizer(model).calibrate("int8-static", {key: data[key]}) for key in data]
    whole = quantized(model, "int8-static", data).to_bytes()
    assert from_statistics("int8-static", parts, model) == whole


def test_merged_sums_agree_to_rounding():
    recipe = "int16x8-accurate"
    merged = from_statistics(recipe, [Quantizer(MODEL).calibrate(recipe, half) for half in HALVES])
    whole = quantized(MODEL, recipe, DATA).to_bytes()
    assert snr(outputs(whole, DATA)["y"], outputs(merged, DATA)["y"]) > 50


def test_sweeps_in_little_memory_give_the_same_bytes(monkeypatch):
    whole = quantized(MODEL, "int4-static", DATA).to_bytes()
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", 10_000)
    assert quantized(MODEL, "int4-static", DATA).to_bytes() == whole


def test_statistics_of_another_model_are_refused():
    other = Quantizer(small_cnn(seed=1)[0]).calibrate("int8-static", DATA)
    with pytest.raises(ptq.Error, match="another model"):
        from_statistics("int8-static", other)
    with pytest.raises(ptq.Error, match="different models"):
        other.merge(Quantizer(MODEL).calibrate("int8-static", DATA))


def test_statistics_that_lack_what_a_recipe_needs_are_refused():
    with pytest.raises(ptq.Error, match="calibrate` with this recipe"):
        from_statistics("int4-static", Quantizer(MODEL).calibrate("int8-static", DATA))


def test_statistics_of_differently_smoothed_models_do_not_merge():
    model, data = outlier_channels()
    parts = [Quantizer(model).calibrate("int8-static-accurate", data["x"][i::2]) for i in (0, 1)]
    with pytest.raises(ptq.Error, match="in one run"):
        parts[0].merge(parts[1])


def test_newer_and_damaged_files_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "ptq-statistics", "version": 3}))
    np.savez(tmp_path / "data.npz", **DATA)
    Quantizer(MODEL).calibrate("int8-static", DATA).save(tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-30])
    for name, cause in {"newer": "upgrade", "data.npz": "no statistics", "cut": "damaged"}.items():
        with pytest.raises(ptq.Error, match=cause):
            Statistics.load(tmp_path / name)


@pytest.mark.parametrize("name", ["model.tflite", "data.npz", "data.npy"])
def test_statistics_never_replace_their_model_or_data(tmp_path, name):
    (tmp_path / "model.tflite").write_bytes(MODEL)
    np.savez(tmp_path / "data.npz", **DATA)
    np.save(tmp_path / "data.npy", DATA["x"])
    quantizer, before = Quantizer(tmp_path / "model.tflite"), (tmp_path / name).read_bytes()
    a, b = (quantizer.calibrate("int8-static", tmp_path / f"data.np{end}") for end in "yz")
    a.save(tmp_path / "s")
    loaded = Statistics.load(tmp_path / "s")
    for statistics in (a.merge(b), loaded, loaded.merge(loaded)):
        with pytest.raises(ptq.Error, match="would be replaced"):
            statistics.save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
    loaded.merge(b).save(tmp_path / "s")


def on_another_cpu(monkeypatch, error):
    """Makes the factors of the passes differ by this much, as another CPU's powers would."""
    divide = ChannelGroup.divide
    monkeypatch.setattr(ChannelGroup, "divide", lambda group, by: divide(group, by * (1 + error)))


@pytest.mark.parametrize("passes", [["smooth"], ["equalize", "smooth"], ["equalize_activations"]])
def test_statistics_serve_a_cpu_that_rounds_a_pass_otherwise(tmp_path, monkeypatch, passes):
    model, data = outlier_channels()
    recipe, path = {"extends": "int8-static", "prepare": passes}, tmp_path / "s"
    Quantizer(model).calibrate(recipe, data).save(path)
    here = quantized(model, recipe, statistics=path)
    assert any(note.startswith(f"{passes[-1]}: evened") for note in here.report.notes)

    on_another_cpu(monkeypatch, 2e-6)
    own = Quantizer(model).calibrate(recipe, data)
    assert own._store.checksums.keys().isdisjoint(Statistics.load(path)._store.checksums)
    there = quantized(model, recipe, statistics=path)
    assert there.report.notes == here.report.notes
    assert snr(*(outputs(each.to_bytes(), data)["y"] for each in (here, there))) > 40


def test_parts_from_cpus_that_round_a_pass_otherwise_merge(monkeypatch):
    model, data = outlier_channels()
    recipe = {"extends": "int8-static", "prepare": ["equalize", "balance"]}
    whole = quantized(model, recipe, data)
    first = Quantizer(model).calibrate(recipe, data["x"][:16])
    on_another_cpu(monkeypatch, 2e-7)
    second = Quantizer(model).calibrate(recipe, data["x"][16:])
    assert first._store.checksums.keys().isdisjoint(second._store.checksums)
    for parts in ([first, second], [second, first]):
        merged = quantized(model, recipe, statistics=parts)
        assert snr(*(outputs(each.to_bytes(), data)["y"] for each in (whole, merged))) > 40


def test_statistics_do_not_serve_other_constants(monkeypatch):
    model, data = outlier_channels()
    recipe = {"extends": "int8-static", "prepare": ["smooth"]}
    statistics = Quantizer(model).calibrate(recipe, data)
    on_another_cpu(monkeypatch, 1e-3)
    with pytest.raises(ptq.Error, match="the statistics lack the range"):
        quantized(model, recipe, statistics=statistics)
