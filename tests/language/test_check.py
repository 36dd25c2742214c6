"""A bundle is checked on text, and repaired or refused."""

import numpy as np
import pytest

from ptq.errors import ModelError
from ptq.formats.litertlm import read_bundle
from ptq.language import corpus
from tests.checking.models import advice, applied, refusal, untouched
from tests.evaluation.pairs import command
from tests.language.runtime import scores
from tests.language.tiny import TEXT, WORDS, Tiny
from tests.shortcuts import extended, quantized

COARSE = extended("int8-static", {"activations": {"headroom": 128}})
"""Ruins the tiny model, which has no outliers of its own."""


@pytest.fixture(autouse=True)
def little_made_up_text(monkeypatch):
    monkeypatch.setattr(corpus, "MADE_UP_BYTES", 1)


@pytest.mark.slow
def test_without_data_it_is_checked_on_made_up_text(any_bundle):
    result = applied(any_bundle, "int8-dynamic")
    assert result.report.checked_on == "made-up" and 0 < result.report.kl < 0.01
    assert not result.report.repairs and "ptq's own text" in str(result.report)
    assert result.to_bytes() == quantized(any_bundle, "int8-dynamic").to_bytes()


def test_a_damaged_tokenizer_is_found(tmp_path):
    path = Tiny(is_sentencepiece=True).save(tmp_path)
    untouched(path, "int8-dynamic")
    tokenizer = (tmp_path / "tokenizer.model").read_bytes()
    path.write_bytes(path.read_bytes().replace(tokenizer, b"\xff" * len(tokenizer)))
    with pytest.raises(ModelError, match="tokenizer"):
        applied(path, "int8-dynamic")
    assert read_bundle(quantized(path, "int8-dynamic").to_bytes()).main


@pytest.mark.slow
def test_max_kl_is_met_by_a_repair(bundle):
    plain = untouched(bundle, "int4-dynamic", TEXT).report
    result = applied(bundle, "int4-dynamic", TEXT, max_kl=plain.kl / 10)
    assert result.report.repairs and result.validate(TEXT).kl < plain.kl / 10


@pytest.mark.slow
def test_a_static_recipe_that_fails_is_repaired(bundle, tmp_path):
    quantized(bundle, COARSE, TEXT).save(plain := tmp_path / "plain.litertlm")
    (result := applied(bundle, COARSE, TEXT)).save(repaired := tmp_path / "repaired.litertlm")
    assert "logits" in result.report.repaired_because
    want, poor, good = map(np.array, scores(bundle, plain, repaired))
    assert np.abs(want - good).mean() < 0.1 < 0.5 < np.abs(want - poor).mean()
    result.save_recipe(saved := tmp_path / "saved.yaml")
    assert untouched(bundle, saved, TEXT).to_bytes() == result.to_bytes()


def test_under_strict_it_is_refused_with_the_limit_that_accepts_it(bundle, text, tmp_path):
    output = tmp_path / "out.litertlm"
    arguments = ["apply", "int4-dynamic", bundle, "--data", text, "--strict", "-o", output]
    done = command(*arguments, "--max-kl", 0.001)
    assert done.exit_code == 1 and not output.exists()
    assert "a KL of 0.001 is allowed" in done.stderr and "`strict`" in done.stderr
    assert advice(done.stderr)[0] == "--max-kl"
    assert command(*arguments, *advice(done.stderr)).exit_code == 0 and output.exists()


def test_the_default_limit_is_half_a_nat(bundle):
    recipe = {"rules": [{"mode": "weight_only", "weights": {"dtype": "int2"}}], "strict": True}
    assert "a KL of 0.5 is allowed" in refusal(bundle, recipe, TEXT)


@pytest.mark.slow
def test_text_that_calibrated_does_not_judge(bundle, monkeypatch):
    monkeypatch.setattr(corpus, "CALIBRATION_TOKENS", 128)
    long = [" ".join(np.random.default_rng(0).choice(WORDS, 800))]
    result = untouched(bundle, "int8-static", long)
    assert result.report.checked_on == "held-out"
    assert result.to_bytes() == quantized(bundle, "int8-static", long).to_bytes()
    assert untouched(bundle, "int8-static", TEXT).report.checked_on == "made-up"
    assert untouched(bundle, "int8-dynamic", TEXT).report.checked_on == "given"
