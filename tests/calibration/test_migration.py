"""Statistics of format 1. The commits in their names saved them, so never make them again."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ptq import Quantizer, Statistics
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import quantized, reasons

SAVED = Path(__file__).parent / "saved"
ACCURATE = "int16x8-accurate"
HAS_AVX512 = {"X86_V4", "AVX512_SKX"} & {
    *np.show_config("dicts")["SIMD Extensions"].get("found", ())
}


def case(name):
    return (SAVED / f"{name}.tflite").read_bytes(), dict(np.load(SAVED / f"{name}.npz"))


def header(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("header.json"))


def test_every_built_in_measure_still_opens():
    model = (SAVED / "model.tflite").read_bytes()
    result = quantized(model, SAVED / "recipe.yaml", statistics=SAVED / "version1.statistics")
    assert worst_snr(model, result.to_bytes(), dict(np.load(SAVED / "samples.npz"))) > 25


@pytest.mark.parametrize(("commit", "count", "least"), [("687275a", 1, 23), ("3529072", 3, 45)])
def test_shared_weights_are_smoothed_as_they_were_when_measured(tmp_path, commit, count, least):
    """Two signatures share one layer, and the first has one more. Unsmoothed: 22 dB."""
    model, data = case("shared")
    old = SAVED / f"shared.{commit}.statistics"
    result = quantized(model, ACCURATE, statistics=old)
    assert any(f"tensors rescaled: {count}," in note for note in result.report.notes)
    assert worst_snr(model, result.to_bytes(), data) > least

    Statistics.load(old).save(new := tmp_path / "new")
    assert (header(old)["version"], header(new)["version"]) == (1, 2)
    assert len(header(new)["measures"]) == len(header(old)["measures"])
    assert quantized(model, ACCURATE, statistics=new).to_bytes() == result.to_bytes()
    merged = quantized(model, ACCURATE, statistics=[old, new])
    assert worst_snr(model, merged.to_bytes(), data) > least


@pytest.mark.parametrize(("commit", "mode"), [("687275a", "dynamic"), ("3529072", "static")])
def test_an_lstm_is_static_if_its_ranges_were_measured(commit, mode):
    model, data = case("lstm")
    result = quantized(model, "int8-static", statistics=SAVED / f"lstm.{commit}.statistics")
    assert result.report.operators[0].got.startswith(mode)
    assert ("`ptq calibrate` again" in str(reasons(result))) == (mode == "dynamic")
    assert snr(outputs(model, data)["y"], outputs(result.to_bytes(), data)["y"]) > 30


def test_a_measure_under_two_geometries_is_read_once(tmp_path):
    """A 1x1 convolution and a dense layer read one tensor."""
    model, data = case("geometries")
    old = SAVED / "geometries.687275a.statistics"
    Statistics.load(old).save(tmp_path / "migrated")
    Quantizer(model).calibrate(ACCURATE, data).save(tmp_path / "fresh")

    def counts(path):
        entries = header(path)["measures"]
        return [each["fields"]["count"] for each in entries if each["kind"] == "Moments"]

    assert counts(tmp_path / "migrated") == counts(tmp_path / "fresh") == [8 * 16]
    assert worst_snr(model, quantized(model, ACCURATE, statistics=old).to_bytes(), data) > 30


@pytest.mark.skipif(not HAS_AVX512, reason="the file has a digest of powers that AVX-512 rounded")
def test_statistics_from_before_folding_serve_a_model_with_computed_weights():
    model, data = case("computed")
    result = quantized(model, ACCURATE, statistics=SAVED / "computed.3529072.statistics")
    assert result.report.operators[-1].got.startswith("static")
    assert worst_snr(model, result.to_bytes(), data) > 38
    assert len(quantized(model, ACCURATE, data).report.operators) == 2
