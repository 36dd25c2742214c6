"""Recipes of litert-quantizer, and tokenizers, that are meant for one model of a bundle."""

import json

import pytest
import yaml

from ptq.errors import ModelError, RecipeError
from ptq.formats.litertlm import read_bundle
from ptq.language.text import Tokenizer
from ptq.ops import weights_of
from tests.evaluation.pairs import command
from tests.language.tiny import WORDS, Tiny
from tests.recipe.test_foreign import entry
from tests.shortcuts import quantized

INT8, INT4 = [entry()], [entry(bits=4)]
MAIN, EMBEDDER = "tf_lite_prefill_decode", "tf_lite_embedder"


def weight_types(result):
    """Those of the main model's layers, and those of the embedder's table."""
    bundle = read_bundle(result.to_bytes())
    return tuple(
        " ".join(sorted({w.tensor.dtype for op in ops if op.kind == kind for w in weights_of(op)}))
        for ops, kind in zip(
            (bundle.model(section).operators for section in bundle.models),
            ("FULLY_CONNECTED", "EMBEDDING_LOOKUP"),
            strict=True,
        )
    )


@pytest.mark.parametrize(
    ("recipe", "types"),
    [
        ({"default": INT8, EMBEDDER: INT4}, ("int8", "int4")),
        ({MAIN: INT4, "default": INT8}, ("int4", "int8")),
        ({MAIN: INT8, EMBEDDER: INT4}, ("int8", "int4")),
        ({MAIN: INT4}, ("int4", "float32")),
        ({"default": INT8, EMBEDDER: []}, ("int8", "float32")),
        ({"default": INT8, MAIN: [entry("EMBEDDING_LOOKUP")], EMBEDDER: INT4}, ("float32", "int4")),
    ],
)
def test_each_section_gets_its_own_entry_alone(bundles, recipe, types):
    result = quantized(bundles["embedder"], recipe)
    assert weight_types(result) == types
    assert result.report.warnings == []


def test_entries_may_be_files_and_convert_to_the_same_rules(bundles, tmp_path):
    (tmp_path / "narrow.json").write_text(json.dumps(INT4))
    (path := tmp_path / "all.json").write_text(json.dumps({"default": INT8, MAIN: "narrow.json"}))
    ours = yaml.safe_load(command("recipes", "--convert", path).stdout)
    theirs = quantized(bundles["embedder"], path)
    assert weight_types(theirs) == ("int4", "int8")
    assert quantized(bundles["embedder"], ours).to_bytes() == theirs.to_bytes()


def test_an_entry_for_an_absent_section_is_a_warning_and_a_wrong_one_an_error(bundles):
    result = quantized(bundles["embedder"], {"default": INT8, "tf_lite_embeder": INT4})
    [warning] = result.report.warnings
    assert "'embeder'" in warning and "'embedder'" in warning
    assert weight_types(result) == ("int8", "int8")
    with pytest.raises(RecipeError, match=f"under {EMBEDDER}"):
        quantized(bundles["embedder"], {"default": INT8, EMBEDDER: [entry(key="OCTAV")]})


@pytest.mark.parametrize(
    "tokenizers",
    [
        {"embedder": True, "prefill_decode": False},
        {"embedder": True, None: False},
        {"prefill_decode": False, "embedder": True},
    ],
)
def test_text_goes_through_the_tokenizer_of_the_main_model(tokenizers, tmp_path):
    tokenizer = Tokenizer(read_bundle(Tiny().save(tmp_path, tokenizers)))
    assert tokenizer.encode(" ".join(WORDS[:3])) == [3, 4, 5]


def test_the_tokenizer_of_another_model_is_not_used(tmp_path):
    with pytest.raises(ModelError, match="no tokenizer for prefill_decode"):
        Tokenizer(read_bundle(Tiny().save(tmp_path, {"embedder": False})))
