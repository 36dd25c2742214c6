"""Tuning a bundle, and the sensitivity of its matrices."""

import json

import numpy as np
import pytest

import ptq
from ptq.evaluation import language
from ptq.tuning import matrices
from tests.checking.models import untouched
from tests.language.test_commands import run
from tests.language.tiny import TEXT, WORDS, Tiny
from tests.shortcuts import extended, quantized

SEEN, UNSEEN = ([" ".join(np.random.default_rng(seed).choice(WORDS, 520))] for seed in (0, 1))


@pytest.fixture(autouse=True)
def few_probed_tokens(monkeypatch):
    monkeypatch.setattr(matrices, "PROBED_TOKENS", 64)


@pytest.mark.slow
def test_a_size_is_spent_where_it_matters_and_the_recipe_repeats(bundle, text, tmp_path):
    output, saved, page = (tmp_path / name for name in ("out", "saved.yaml", "page.html"))
    wide = {"dtype": "int8", "granularity": "channel"}
    by_role = extended("int4-dynamic", {"select": {"role": "feed_forward"}, "weights": wide})
    rival = quantized(bundle, by_role, TEXT)
    size, files = rival.report.bytes_after, ["-o", output, "--save-recipe", saved, "--report", page]
    found = json.loads(run("tune", bundle, "--data", text, "--max-size", size, *files, "--json"))
    assert 0.98 * size < found["bytes"] == output.stat().st_size <= size
    assert ptq.validate(bundle, output, UNSEEN).kl < rival.validate(UNSEEN).kl / 4
    assert "sequential" not in saved.read_text() and "KL by size" in page.read_text()
    assert untouched(bundle, saved, text).to_bytes() == output.read_bytes()


@pytest.mark.slow
def test_a_divergence_holds_on_unseen_text_and_takes_in_the_embedder(bundles):
    quantizer = ptq.Quantizer(bundles["embedder"])
    result = quantizer.tune(SEEN, max_kl=0.01, start="int4-dynamic")
    assert 0.002 < result.validate(UNSEEN).kl <= 0.01
    assert result.report.checked_on == "held-out" and "section: embedder" in result.tuning.recipe
    assert any("int4" in op.got for op in result.report.operators)


@pytest.mark.slow
def test_goals_out_of_reach(bundle):
    with pytest.raises(ptq.CheckError, match="the smallest has"):
        ptq.Quantizer(bundle).tune(TEXT, max_size="100kB")
    with pytest.raises(ptq.CheckError, match="the widest has"):
        ptq.Quantizer(bundle).tune(SEEN, max_kl=1e-7, start="int4-dynamic")


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [[], ["rotate"]])
def test_layers_show_the_matrix_that_hurts(bundle, prepare):
    coarse = {"select": {"layer": 8}, "weights": {"dtype": "int2"}}
    result = quantized(bundle, extended("int8-dynamic", coarse, prepare=prepare))
    found = result.validate(SEEN, layers=True)
    worst, second, *others = found.layers.operators
    assert worst.indices == [op.index for op in result.report.operators if "int2" in op.got]
    assert worst.kl > 20 * second.kl > 0 and len(others) == 20 and not found.layers.unmatched
    assert found.kl / 2 < worst.kl < 2 * found.kl and f"{worst.kl:.5f}" in str(found)


def test_context_sets_the_length_of_passages(bundles, text):
    local = bundles["local"]
    found = json.loads(run("validate", local, local, "--data", text, "--context", 20, "--json"))
    assert (found["context"], found["samples"], found["tokens"]) == (20, 9, 9 * 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "longest"), [({}, 128), ({"kv_cache": "int8"}, 200), ({"extends": "int16x8"}, 200)]
)
def test_calibrated_ranges_are_checked_at_the_last_positions(keys, longest, tmp_path, monkeypatch):
    passages, samples = [], language._samples
    monkeypatch.setattr(
        language, "_samples", lambda given: passages.extend(given) or samples(given)
    )
    quantizer = ptq.Quantizer(Tiny(context=200).save(tmp_path))
    assert quantizer.quantize({"extends": "int8-dynamic"} | keys, TEXT).report.kl < 0.05
    assert max(len(prompt) + len(scored) for prompt, scored in passages) == longest
