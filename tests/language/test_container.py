"""Sections pass through, and a broken bundle is refused."""

import io
import struct

import numpy as np
import pytest
from litert_lm_builder import litertlm_peek

from ptq import Error, Quantizer
from ptq.errors import ModelError
from ptq.formats import writer
from ptq.formats.container import MODEL
from ptq.formats.litertlm import read_bundle
from tests.builder import small_cnn
from tests.language.runtime import scores
from tests.language.tiny import TEXT, Tiny
from tests.shortcuts import quantized


def contents(source):
    bundle = read_bundle(source)
    return {(s.kind, s.name): bytes(bundle.content(s).memory()) for s in bundle.sections}


def test_what_is_no_float_model_passes_through(tmp_path):
    cnn, _ = small_cnn()
    done = quantized(cnn, "int8-dynamic", target="litert-lm").to_bytes()
    parts = {"vision_encoder": cnn, "vision_adapter": done, "aux": cnn, "weights": "aux"}
    path = Tiny().save(tmp_path, blob=b"anything", **parts)
    result = quantized(path, "int8-dynamic")
    before, after = contents(path), contents(result.to_bytes())
    assert list(before) == list(after)
    changed = {key for key in before if before[key] != after[key]}
    assert changed == {(MODEL, "prefill_decode"), (MODEL, "vision_encoder")}
    assert after[MODEL, "vision_encoder"] == done
    assert len(result.report.notes) == 2
    assert result.report.bytes_after == len(result.to_bytes())


def test_a_section_of_an_unknown_type_passes_through(tmp_path):
    content = bytearray(Tiny().save(tmp_path, blob=b"anything").read_bytes())
    blob = read_bundle(bytes(content)).sections[-1]
    entry = litertlm_peek.read_litertlm_header(str(tmp_path / "tiny.litertlm"), io.StringIO())
    table = entry.SectionMetadata().Objects(entry.SectionMetadata().ObjectsLength() - 1)._tab
    content[32 + table.Pos + table.Offset(10)] = 99
    result = quantized(bytes(content), "int8-dynamic").to_bytes()
    assert contents(result)["type 99", blob.name] == b"anything"


def test_the_same_weights_give_the_same_file_and_others_another_identity(bundle):
    first, again, other = (
        quantized(bundle, recipe).to_bytes() for recipe in ("fp16", "fp16", "int8-dynamic")
    )
    assert first == again
    assert len({read_bundle(each).uuid for each in (bundle, first, other)}) == 3


def test_sections_that_keep_their_buffers_outside_the_flatbuffer_run(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "INLINE_LIMIT", 1000)  # As for sections over 2 GB.
    path = Tiny(has_embedder=True).save(tmp_path)
    quantized(path, "int8-dynamic").save(result := tmp_path / "result.litertlm")
    assert b"outside flatbuffers" in result.read_bytes()
    np.testing.assert_allclose(*scores(path, result), atol=0.1)


def patched(at, form, value):
    def change(content, bundle):
        struct.pack_into(form, content, at(bundle), value)
        return content

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content, _: content[:0], "is empty"),
        (lambda content, _: content[:20], "header is incomplete"),
        (lambda content, _: content[:-1], "truncated"),
        (lambda content, _: content[1:], "not a LiteRT-LM bundle"),
        (patched(lambda _: 8, "<I", 2), "format version 2"),
        (patched(lambda _: 32, "<I", 1 << 30), "header cannot be read"),
        (patched(lambda b: b.offset_fields[b.sections.index(b.main)][0], "<Q", 16384), "overlap"),
        (patched(lambda b: b.main.begin, "<I", 1 << 30), "section prefill_decode .* damaged"),
    ],
)
def test_damage_is_named(bundle, tmp_path, damage, message):
    path = tmp_path / "broken.litertlm"
    path.write_bytes(damage(bytearray(bundle.read_bytes()), read_bundle(bundle)))
    with pytest.raises(ModelError, match=message):
        Quantizer(path)


def test_any_change_to_the_header_is_read_or_refused(bundle):
    content, random = bundle.read_bytes(), np.random.default_rng(0)
    for at in range(8, len(read_bundle(bundle).header)):
        try:
            read_bundle(content[:at] + random.bytes(1) + content[at + 1 :])
        except Error as error:
            assert "the bundle" in str(error)


@pytest.mark.parametrize("kind", ["HF_Tokenizer_Zlib", "LlmMetadataProto"])
def test_a_damaged_section_is_named_when_text_needs_it(bundle, kind):
    content, section = bytearray(bundle.read_bytes()), read_bundle(bundle).find(kind)
    content[section.begin : section.end] = b"\xff" * section.nbytes
    with pytest.raises(ModelError, match=f"section {kind} of the bundle is damaged"):
        quantized(content, "int8-dynamic", TEXT)


def test_outside_weights_and_a_quantized_model_are_refused(bundle, tmp_path):
    with pytest.raises(ModelError, match="TFLiteWeights"):
        Quantizer(Tiny().save(tmp_path, weights="prefill_decode"))
    with pytest.raises(ModelError, match="already quantized"):
        Quantizer(quantized(bundle, "int8-dynamic").to_bytes()).plan("int8-dynamic")
