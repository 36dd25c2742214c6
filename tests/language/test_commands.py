"""The commands on a bundle."""

import json
import shutil
import sys

import pytest
from click.testing import CliRunner

from ptq.cli import ptq
from tests.language.tiny import BLOCKS


def run(*arguments, status=0):
    result = CliRunner().invoke(ptq, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def test_apply_then_validate_and_inspect(bundles, text, tmp_path):
    path = shutil.copy(bundles["embedder"], tmp_path / "model.litertlm")
    summary = run("apply", "int8-dynamic", path, "--data", text)
    assert "KL 0.0" in summary and "perplexity" in summary and "kv_cache" not in summary
    result = tmp_path / "model.int8-dynamic.litertlm"

    found = json.loads(run("validate", path, result, "--data", text, "--json"))
    assert f"KL {found['kl']:.4f}" in summary
    assert found["perplexity"] != found["float_perplexity"]
    assert "'logits' has an SNR" in run(
        "validate", path, result, "--data", text, "--min-snr", 90, status=1
    )

    described = json.loads(run("inspect", result, "--target", "litert-lm", "--json"))
    assert described["bytes"] == result.stat().st_size
    assert [each["name"] for each in described["sections"]][-2:] == ["prefill_decode", "embedder"]
    assert "A bundle of 5 sections" in run("inspect", result)


def test_a_stated_floor_fails_and_a_saved_recipe_gives_the_same_bytes(bundle, text, tmp_path):
    first, again, saved = (tmp_path / name for name in ("first", "again", "saved.yaml"))
    failed = run("apply", "fp16", bundle, "--data", text, "--min-snr", 150, "-o", first, status=1)
    assert "nothing was written" in failed and not first.exists()
    (recipe := tmp_path / "recipe.yaml").write_text(
        "{extends: fp16, kv_cache: float16, rules: [{select: {role: head}, mode: float}]}"
    )
    run("apply", recipe, bundle, "-o", first, "--save-recipe", saved)
    assert "for litert-lm" in run("apply", saved, bundle, "-o", again)
    assert first.read_bytes() == again.read_bytes()


def test_a_bundle_agrees_with_itself(bundle, text):
    found = json.loads(run("validate", bundle, bundle, "--data", text, "--json"))
    assert found["kl"] < 1e-9 and found["top1_agreement"] == 100
    assert found["perplexity"] == pytest.approx(found["float_perplexity"], rel=1e-4)


def test_plan_folds_blocks_and_says_what_is_slow(bundle):
    shown = run("plan", "int4-weight-only", bundle)
    assert f"+ {BLOCKS - 1} more times" in shown and shown.count("feed_forward") == 6
    assert "Slow on litert-lm" in shown


def test_bad_input(bundle, text, tmp_path):
    (binary := tmp_path / "data.npz").write_bytes(b"PK\xff\xfe")
    for arguments, message in {
        ("apply", "fp16", bundle, "-o", bundle): "is an input",
        ("apply", "fp16", bundle, "--data", text, "-o", text, "--no-check"): "is an input",
        ("apply", "fp16", bundle, "--data", binary): "not UTF-8 text",
        ("validate", bundle, bundle, "--data", text, "--labels", text): "do not work on text",
        ("validate", bundle, bundle, "--data", text, "--context", 65): "room for only 64 tokens",
        ("validate", bundle, bundle, "--data", text, "--context", 1): "at least 2",
        ("validate", bundle, text, "--data", text): "not a LiteRT-LM bundle",
        ("export", bundle, "-o", tmp_path / "model.onnx"): "is a LiteRT-LM bundle",
        ("tune", bundle, "--data", text, "--min-snr", 20): "--max-size or --max-kl",
        ("tune", bundle, "--data", text): "exactly one goal",
        ("tune", bundle, "--data", text, "--max-kl", 0): "a positive number",
        ("tune", bundle, "--data", text, "--max-kl", 0.1): "too few to hold some back",
    }.items():
        assert message in run(*arguments, status=2)


def test_a_missing_extra_is_named(bundle, text, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install '.[litert-lm]'" in run("apply", "fp16", bundle, "--data", text, status=2)
