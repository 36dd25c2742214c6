"""Text becomes the calls that LiteRT-LM would make."""

import json
from itertools import groupby

import numpy as np
import pytest
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from ptq import Quantizer
from ptq.data import text as texts
from ptq.errors import DataError, ModelError
from ptq.formats.litertlm import read_bundle
from ptq.language.chat import ChatTemplate
from ptq.language.corpus import Corpus
from ptq.language.driver import Driver
from ptq.language.text import Tokenizer
from tests.builder import small_cnn
from tests.language.runtime import PROMPT, TARGET, prefilled, scores
from tests.language.tiny import TEXT, Tiny
from tests.shortcuts import extended, quantized


def test_the_driver_computes_what_the_runtime_does(any_bundle, tmp_path):
    bundle = read_bundle(any_bundle)
    tokenizer, driver = Tokenizer(bundle), Driver(bundle, tmp_path)
    prompt, target = tokenizer.start + tokenizer.encode(PROMPT), tokenizer.encode(TARGET)
    driver.prefill(driver.calls.prefills[0], prefilled(prompt))
    logits = np.array([driver.decode(token) for token in (prompt[-1], *target[:-1])])
    expected = logits[range(len(target)), target] - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose(scores(any_bundle)[0], expected, atol=1e-3)


@pytest.mark.parametrize("data", [TEXT, ["the cat"]], ids=["long", "short"])
def test_passages_are_whole_chunks_and_then_decoded_tokens(any_bundle, data):
    bundle = read_bundle(any_bundle)
    corpus = Corpus.read(bundle, model := bundle.model(bundle.main), data)
    samples = corpus.samples()
    assert samples.entries == set(range(len(model.entries)))
    for _, group in groupby(samples, lambda sample: sample.number):
        calls = list(group)
        positions = [v for each in calls for name, v in each.inputs.items() if "pos" in name]
        assert np.concatenate(positions).tolist() == list(range(sum(map(len, positions))))
        assert len(positions[0]) > len(positions[-1]) == 1
        assert not any(name.startswith("kv_cache") for each in calls for name in each.inputs)
        for name in calls[0].inputs.keys() & {"tokens", "token_ids"}:
            assert calls[0].inputs[name][0, 0] == 1


def test_decode_gets_text_where_one_chunk_fills_the_caches(tmp_path):
    bundle = read_bundle(Tiny(prefills=(64,)).save(tmp_path))
    assert Corpus.read(bundle, bundle.model(bundle.main), TEXT).samples().entries == {0, 1}


def test_every_form_gives_the_same_text(text, tmp_path):
    (script := tmp_path / "make.py").write_text(f"def passages(): yield from {TEXT}")
    forms = [text, TEXT, lambda: iter(TEXT), f"{script}:passages", [{"text": TEXT}]]
    for name, records in {
        "strings.jsonl": TEXT,
        "records.jsonl": [{"id": "a", "Text": each, "url": "b"} for each in TEXT],
        "chats.jsonl": [{"messages": [{"role": "user", "content": each}]} for each in TEXT],
    }.items():
        forms.append(tmp_path / name)
        forms[-1].write_text("\n".join(map(json.dumps, records)))
    assert {texts.read_text(form)[0] for form in forms} == {text.read_text()}


def test_a_long_text_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(texts, "MOST_BYTES", 1 << 12)
    text, origin = texts.read_text(f"{number:05}" for number in range(10_000))
    assert len(text) < 5000 and "00001" in text and "099" in text[-30:]
    assert origin == "excerpts of 10000 texts in the data"


JINJA = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("jinja", "want"),
    [("", "[Hi]{Yes}"), (JINJA, "<user>Hi<assistant>Yes"), ("{{ 1 / 0 }}", "[Hi]{Yes}")],
)
def test_a_chat_gets_the_template_of_the_bundle(jinja, want, tmp_path):
    class Chatty(Tiny):
        def _llm_metadata(self):
            user, model = {"prefix": "[", "suffix": "]"}, {"prefix": "{", "suffix": "}"}
            affixes = {"user": user, "model": model}
            more = LlmMetadata(prompt_templates=affixes, jinja_prompt_template=jinja)
            return super()._llm_metadata() + more.SerializeToString()

    template, parts = ChatTemplate(read_bundle(Chatty().save(tmp_path))), [{"text": "Yes"}]
    for chat in (
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": parts}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"instruction": "Hi", "input": "", "output": "Yes"},
    ):
        assert texts.read_text([chat], template)[0] == want


def test_the_summary_says_how_much_text_was_read(bundle):
    report = quantized(bundle, "int8-dynamic", ["the cat", "the"]).report
    assert "Data       3 tokens from 2 texts in the data" in str(report)


def test_without_data_the_model_writes_the_same_text_each_time(bundles):
    recipe = extended("int4-dynamic", {"weights": {"rounding": "gptq"}})
    first, again = (quantized(bundles["embedder"], recipe) for _ in range(2))
    assert first.to_bytes() == again.to_bytes()
    assert "wrote itself" in str(first.report)
    assert "wrote itself" not in str(quantized(bundles["embedder"], "int4-dynamic").report)


def test_saved_statistics_serve_as_the_text_does(bundle, tmp_path):
    Quantizer(bundle).calibrate("int8-static", TEXT[:1]).save(path := tmp_path / "statistics")
    saved = quantized(bundle, "int8-static", statistics=path)
    assert saved.to_bytes() == quantized(bundle, "int8-static", TEXT[:1]).to_bytes()


def test_parts_that_text_does_not_reach_need_no_data(tmp_path):
    path = Tiny().save(tmp_path, vision_encoder=small_cnn()[0])
    report = quantized(path, "int8-static", TEXT[:1]).report
    modes = {op.got.split()[0] for op in report.operators if op.section == "vision_encoder"}
    assert modes == {"dynamic,", "float"}
    assert any(note.startswith("vision_encoder: only the main") for note in report.notes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([" "], "holds no text"),
        (np.zeros((2, 3)), "takes text, not ndarray"),
        ({"tokens": [1]}, "has the keys 'tokens'; give a string under 'text'"),
        ("Once upon a time", "cannot read .* list of strings"),
    ],
)
def test_other_data_is_refused(bundle, data, message):
    with pytest.raises(DataError, match=message):
        quantized(bundle, "int8-dynamic", data)


def test_a_model_with_unknown_inputs_takes_no_text(tmp_path):
    path = Tiny(names=("tokens", "input_pos", "bias")).save(tmp_path)
    assert quantized(path, "int8-dynamic").to_bytes()
    with pytest.raises(ModelError, match=r"'bias' .* neither made from text nor a cache"):
        quantized(path, "int8-dynamic", TEXT)
