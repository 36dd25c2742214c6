"""A model that takes ids and a mask gets texts through its tokenizer."""

import json

import numpy as np
import pytest

import ptq
from ptq.data import Texts, load_samples
from ptq.data.encoders import is_encoder
from ptq.errors import DataError
from ptq.formats import read_model
from ptq.graph import Options
from tests.builder import Net
from tests.data.models import stack
from tests.evaluation.pairs import command
from tests.language.tiny import VOCABULARY, WORDS, Tiny, hugging_face

TEXTS = [" ".join(WORDS[:2]), " ".join(WORDS[:9])]
IDS = [[1, 3, 4, 2, 7, 7], [1, 3, 4, 5, 6, 2]]
MASKS = [[1, 1, 1, 1, 0, 0], [1] * 6]


def encoder(names=("input_ids", "attention_mask", "token_type_ids"), tokens=VOCABULARY):
    net = Net()
    mask, types, ids = (
        net.input(name=names[at], samples=np.zeros((1, 1, 6), np.int32)) for at in (1, 2, 0)
    )
    words, segments = (
        net.op("GATHER", [net.weights(rows, 16), each], (1, 6, 16), Options("GatherOptions"))
        for rows, each in ((tokens, ids), (2, types))
    )
    seen = net.reshape(net.op("CAST", [mask]), 1, 6, 1)
    return net.bytes(states=net.dense(net.binary("MUL", net.binary("ADD", words, segments), seen)))


@pytest.fixture
def tokenizer(tmp_path):
    content = json.loads(hugging_face())
    frame = content["post_processor"]
    frame["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    frame["special_tokens"]["</s>"] = {"id": "</s>", "ids": [2], "tokens": ["</s>"]}
    content["padding"] = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_id": 7}
    content["padding"] |= {"pad_type_id": 0, "pad_token": WORDS[4]}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(content))
    return path


FILES = {
    "lines.txt": "\ufeff{}\r\n\r\n{}\r\n",
    "records.jsonl": '{{"sentence": "{}", "label": 1}}\n{{"label": 0, "sentence": "{}"}}',
    "table.csv": 'Reviews\n,Text,label\n0,"{}",1\n1,{},0',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("inputs", [("input_ids", "mask", "segment_ids"), ("a", "b", "c")])
def test_texts_are_framed_and_cut_or_padded(name, inputs, tokenizer, tmp_path):
    (tmp_path / name).write_text(FILES[name].format(*TEXTS), "utf-8")
    samples = load_samples(Texts(tmp_path / name, tokenizer), read_model(encoder(inputs)))
    assert [stack(samples, each).tolist() for each in inputs] == [IDS, MASKS, [[0] * 6] * 2]
    assert samples.origin.labels == (() if name == "lines.txt" else (1, 0))
    assert samples.origin.text.endswith("; 1 long text cut to the input's length")


def test_a_language_model_is_no_encoder():
    assert is_encoder(read_model(encoder()))
    assert not any(is_encoder(read_model(each)) for each in (Tiny().main(), Tiny().uncached()))


def test_another_models_tokenizer_is_refused(tokenizer):
    for tokens, cause in ((5, "gives the token 11"), (9000, f"has {VOCABULARY} tokens")):
        with pytest.raises(DataError, match=f"{cause}, and the model knows"):
            load_samples(Texts(TEXTS[::-1], tokenizer), read_model(encoder(tokens=tokens)))


@pytest.mark.slow
def test_an_encoder_calibrates_on_text_as_on_its_tokens(tokenizer, tmp_path):
    (model := tmp_path / "m.tflite").write_bytes(encoder())
    texts = [" ".join(WORDS[at : at + 3]) for at in range(10)]
    (path := tmp_path / "texts.txt").write_text("\n".join(texts))
    done = command("apply", "int8-static", model, "--data", path, "--tokenizer", tokenizer)
    assert f"10 samples from {path}" in done.stdout
    tokens = [each.inputs for each in load_samples(Texts(texts, tokenizer), read_model(model))]
    want = ptq.Quantizer(model).quantize("int8-static", tokens, check=False)
    assert want.to_bytes() == (tmp_path / "m.int8-static.tflite").read_bytes()
    result = ptq.Quantizer(model, tokenizer=tokenizer).quantize("int8-dynamic", check=False)
    assert result.validate(texts).samples == 10
    assert len(ptq.run(model, path, tokenizer=tokenizer)["states"]) == 10
