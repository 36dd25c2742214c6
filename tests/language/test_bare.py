"""A language model in a .tflite file takes text through a tokenizer, as a bundle does."""

import json

import pytest

import ptq
from ptq.errors import DataError, ModelError
from ptq.formats.litertlm import read_bundle
from ptq.language.text import Tokenizer
from tests.builder import small_cnn
from tests.evaluation.pairs import command
from tests.language.tiny import TEXT, Tiny, hugging_face, sentencepiece_model
from tests.shortcuts import quantized


@pytest.fixture
def tokenizer(tmp_path):
    (path := tmp_path / "tokenizer.json").write_bytes(hugging_face())
    return path


@pytest.mark.slow
def test_a_bare_model_becomes_what_it_does_in_a_bundle(bundle, tokenizer):
    quantizer = ptq.Quantizer(Tiny().main(), tokenizer=tokenizer)
    result = quantizer.quantize("int8-static", TEXT[:1], target="litert-lm")
    assert result.to_bytes() in quantized(bundle, "int8-static", TEXT[:1]).to_bytes()
    assert 0 < result.report.kl < 0.1


@pytest.mark.slow
def test_a_model_without_caches_predicts_what_the_bundle_does(bundle, tokenizer, text, tmp_path):
    model, output = tmp_path / "float.tflite", tmp_path / "float.int8-dynamic.tflite"
    model.write_bytes(Tiny(mask=None, names=("args_0", "", "")).uncached())
    same = ptq.validate(model, bundle, text, tokenizer=tokenizer)
    assert same.kl < 1e-6 and same.tokens == 62
    given = "--data", text, "--tokenizer", tokenizer, "--json"
    report = json.loads(command("apply", "int8-dynamic", model, *given).stdout)
    assert 0 < report["kl"] < 0.01
    assert report["float_perplexity"] == pytest.approx(same.perplexity, rel=1e-4)
    assert command("apply", "int8-dynamic", model, *given, "-o", tokenizer).exit_code == 2
    assert output.read_bytes()[4:8] == b"TFL3"


def test_the_start_token_is_the_tokenizers_own(tokenizer):
    assert Tokenizer(read_bundle(Tiny().main(), tokenizer)).start == [1]
    tokenizer.write_text(json.dumps(json.loads(hugging_face()) | {"post_processor": None}))
    assert Tokenizer(read_bundle(Tiny().main(), tokenizer)).start == []
    tokenizer.write_bytes(sentencepiece_model())
    assert Tokenizer(read_bundle(Tiny().main(), tokenizer)).start == [1]


def test_what_cannot_run_on_text_is_refused(tokenizer):
    with pytest.raises(ModelError, match=r"takes tokens.*leave out --tokenizer"):
        ptq.Quantizer(small_cnn()[0], tokenizer=tokenizer).quantize("int8-dynamic")
    with pytest.raises(DataError, match="too slow to write its own"):
        ptq.Quantizer(Tiny().uncached(), tokenizer=tokenizer).quantize("int8-static")
    for content in (b"", b"{}", b"words"):
        tokenizer.write_bytes(content)
        with pytest.raises(ModelError, match="is no tokenizer"):
            ptq.Quantizer(Tiny().main(), tokenizer=tokenizer).quantize("int8-dynamic")


def test_a_tokenizer_that_the_library_does_not_know_is_not_called_damaged(tokenizer):
    tokenizer.write_text(json.dumps(json.loads(hugging_face()) | {"model": {"type": "Future"}}))
    with pytest.raises(ModelError, match=r"^tokenizers \S+ cannot load .* version that saved it"):
        Tokenizer(read_bundle(Tiny().main(), tokenizer))
