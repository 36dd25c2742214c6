"""What the reader makes of a file, and how it refuses a damaged one."""

import struct
import zipfile
from functools import reduce

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from ptq import Quantizer
from ptq.errors import ModelError
from ptq.formats import layouts, model_bytes, read_model
from ptq.formats.flat import Layout
from ptq.graph.options import slot_count
from tests.graph import native
from tests.graph.features import FEATURES, having
from tests.graph.native import TYPES, packed, rewritten


def changed(model, path, value):
    """The file of `model` with one field set, named as in "subgraphs.0.name"."""
    *steps, field = path.replace("graph.", "subgraphs.0.").split(".")
    owner = reduce(lambda o, s: getattr(o, s) if s.isalpha() else o[int(s)], steps, model)
    assert hasattr(owner, field)
    setattr(owner, field, value)
    return packed(model)


def test_objects_point_at_each_other():
    model = read_model(packed(having()))
    (op,), (entry,) = model.operators, model.entries
    x, weights, bias = op.inputs
    assert entry.inputs == {"in": x}
    assert entry.outputs["out"].producer is op
    assert weights.readers == [op]
    assert op.option("fused_activation_function") == "NONE"
    assert bias.real().tolist() == [0, 1, 2, 3]


def test_constants_are_views_of_the_file():
    content = packed(having())
    weights = read_model(content).operators[0].inputs[1]
    assert np.shares_memory(weights.stored(), np.frombuffer(content, np.uint8))


def test_quantized_constants_give_their_real_values():
    tensors = read_model(packed(having("quantization", "blockwise"))).subgraphs[0].tensors
    assert tensors[-3].real().tolist() == [[0, 4, 3], [3, 10, 12]]
    assert tensors[-1].real().tolist() == [[1, 2, 14, -2], [-4, 0, 4, 4]]


@pytest.mark.parametrize(
    "layout", [v for v in vars(layouts).values() if isinstance(v, Layout)], ids=lambda v: v.table
)
def test_layouts_have_the_fields_of_the_schema(layout):
    assert len(layout.codes) == slot_count(layout.table)


@pytest.mark.parametrize("kind", ["Model", "Tensor", "Operator", "FullyConnectedOptions"])
def test_a_field_from_a_newer_schema_is_noted_and_not_quantized_away(kind, monkeypatch):
    known = slot_count(kind)

    def start_with_one_more(builder):
        builder.StartObject(known + 1)
        builder.PrependInt32Slot(known, 7, 0)

    plain = packed(having())
    with monkeypatch.context() as patch:
        patch.setattr(schema, f"{kind}Start", start_with_one_more)
        newer = packed(having())
    assert read_model(newer).unknown_tables == (kind,)
    assert rewritten(newer) == rewritten(plain)
    Quantizer(plain)
    with pytest.raises(ModelError, match=f"newer schema, in {kind}"):
        Quantizer(newer)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"TFL3", "not a TFLite file"), (b"<html>" * 9, "not a TFLite file")],
)
def test_another_kind_of_file_is_named(content, cause, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(ModelError, match=rf"model\.tflite .*{cause}"):
        read_model(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.tflite", tmp_path):
        with pytest.raises(ModelError, match="cannot read"):
            read_model(path)


@pytest.mark.parametrize(
    ("feature", "path", "value", "cause"),
    [
        ("shapes", "version", 4, "format version is 4"),
        ("shapes", "subgraphs", [], "no subgraph"),
        ("shapes", "graph.inputs", [-1], "tensor index -1"),
        ("shapes", "graph.operators.0.inputs", [0, 99], "tensor index 99"),
        ("shapes", "graph.operators.0.inputs", [0, -2], "tensor index -2"),
        ("shapes", "graph.operators.0.opcodeIndex", 1, "operator code index 1"),
        ("shapes", "graph.operators.0.builtinOptionsType", 250, "options of a newer kind"),
        ("shapes", "graph.operators.0.largeCustomOptionsOffset", 1 << 40, "ends after the file"),
        ("shapes", "graph.tensors.1.buffer", 3, "buffer index 3"),
        ("shapes", "graph.tensors.1.type", 100, "tensor type index 100"),
        ("shapes", "graph.tensors.1.shape", [5, 32], "needs 640 bytes and has 512"),
        ("shapes", "graph.tensors.0.shape", [-1, 32], "negative size"),
        ("shapes", "graph.tensors.0.shape", [1] * 17, "17 dimensions"),
        ("shapes", "graph.tensors.0.shape", [1 << 30] * 3, "values in a tensor"),
        ("shapes", "graph.tensors.1.externalBuffer", 1, "external file"),
        ("shapes", "buffers.1.offset", 1 << 20, "ends after the file"),
        ("shapes", "signatureDefs.0.subgraphIndex", 1, "subgraph index 1"),
        ("shapes", "signatureDefs.0.outputs.0.tensorIndex", 1, "no input or output"),
        ("metadata", "metadata.0.buffer", 99, "buffer index 99"),
        ("control_flow", "graph.operators.1.builtinOptions.bodySubgraphIndex", 3, "subgraph"),
        ("quantization", "graph.tensors.-1.quantization.quantizedDimension", 0, "do not fit"),
        ("quantization", "graph.tensors.-1.quantization.quantizedDimension", -1, "do not fit"),
        ("quantization", "graph.tensors.-1.quantization.zeroPoint", [0, 0], "do not fit"),
        ("blockwise", "graph.tensors.-1.quantization.details.blockSize", 4, "do not fit"),
        ("blockwise", "graph.tensors.-1.quantization.details.scales", 0, "do not fit"),
        ("blockwise", "graph.tensors.-1.shape", [8, 1], "do not fit"),
        ("blockwise", "graph.tensors.-2.type", TYPES.STRING, "do not fit"),
        ("blockwise", "graph.tensors.-1.quantization.details.zeroPoints", 2, "already quantized"),
        ("blockwise", "graph.tensors.-1.quantization.details.blockShape", [2, 1], "several rows"),
        ("blockwise", "graph.tensors.-1.quantization.detailsType", 3, "already quantized"),
    ],
)
def test_a_damaged_field_is_named(feature, path, value, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(changed(having(feature), path, value))


def test_every_truncation_is_refused():
    content = rewritten(packed(having()))
    for length in range(len(content)):
        with pytest.raises(ModelError):
            read_model(content[:length])


@pytest.mark.parametrize(
    ("good", "bad"),
    [(b"cat dog", b"cat cow"), (b"PK\1\2", b"PK\1\0"), (b"PK\1\2\x14\3\x14", b"PK\1\2\x14\3\xff")],
    ids=["content", "directory", "version"],
)
def test_a_damaged_attachment_is_refused(good, bad):
    content = native.with_archive(packed(having()), {"labels.txt": "cat dog"})
    with pytest.raises(ModelError, match="attached to the model are damaged"):
        read_model(content.replace(good, bad))


@pytest.mark.slow
def test_a_file_with_random_damage_is_refused_or_can_be_written():
    rng, refused, trials = np.random.default_rng(0), 0, 1000
    content = packed(having(*list(FEATURES)[1:]))
    content = native.with_archive(content, {"labels.txt": "cat dog"}, zipfile.ZIP_DEFLATED)
    for _ in range(trials):
        damaged = bytearray(content)
        for place in rng.integers(8, len(content) - 4, 2):
            if rng.random() < 0.7:
                damaged[place] = rng.integers(256)
            else:
                struct.pack_into("<i", damaged, place & ~3, rng.choice([0, -1, 1, 2**31 - 1]))
        try:
            model = read_model(bytes(damaged))
        except ModelError:
            refused += 1
        else:
            assert len(read_model(model_bytes(model)).operators) == len(model.operators)
    assert 0 < refused < trials
