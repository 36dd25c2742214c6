"""Reading a file and writing it again keeps everything that matters."""

import io
import zipfile

import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as schema

from ptq.errors import Error
from ptq.formats import model_bytes, model_size, read_model, save_model, writer
from ptq.graph import DType
from ptq.graph.options import UNIONS
from tests.builder import small_cnn
from tests.graph import native
from tests.graph.features import FEATURES, having
from tests.graph.native import meaning, packed, rewritten, unpacked
from tests.judges import SHARED, needs_zoo, outputs

FILES = {"labels.txt": b"cat\ndog\n", "vocabulary/größe": bytes(1000)}
ZOO = sorted([*SHARED.glob("zoo/models/*.tflite"), *SHARED.glob("zoo/graphs/*.tflite")])


def everything():
    return native.with_archive(packed(having(*list(FEATURES)[1:])), FILES)


def buffer_starts(content):
    """Where the inline buffers lie, according to the independent reader."""
    model, origin = tflite.Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    buffers = [model.Buffers(i) for i in range(model.BuffersLength())]
    return [buffer.DataAsNumpy().ctypes.data - origin for buffer in buffers if buffer.DataLength()]


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_survives(name):
    content = packed(having(name))
    assert meaning(rewritten(content)) == meaning(content)
    assert read_model(content).unknown_tables == ()


def test_the_judge_sees_each_feature():
    plain = meaning(packed(having()))
    unseen = [name for name in FEATURES if meaning(packed(having(name))) == plain]
    assert unseen == ["old_opcode_field_only"]


def test_all_features_survive_together_and_writing_is_stable():
    once = rewritten(content := everything())
    assert meaning(once) == meaning(content)
    assert rewritten(once) == once
    assert model_size(read_model(content)) == len(once)


def test_a_copy_writes_the_same_file_and_shares_no_tensor():
    model = read_model(everything())
    copy = model.copy()
    assert model_bytes(copy) == model_bytes(model)
    assert not {*copy.subgraphs[0].tensors} & {*model.subgraphs[0].tensors}


@pytest.mark.parametrize("kind", [k for union in UNIONS for k in union.values() if k != "NONE"])
def test_every_options_table_survives(kind):
    defaults = vars(native.table(kind))
    changed = {
        k: not v if isinstance(v, bool) else v + 1 for k, v in defaults.items() if v is not None
    }
    model = having("control_flow")
    op = model.subgraphs[0].operators[0]
    op.builtinOptionsType, op.builtinOptions = 0, None
    vars(op).update(native.options(kind, **changed))
    assert meaning(rewritten(packed(model))) == meaning(packed(model))


def test_types_have_the_codes_of_the_schema():
    codes = {name: code for name, code in vars(schema.TensorType).items() if name.isupper()}
    assert codes == {dtype.name: dtype.code for dtype in DType}


def test_both_opcode_fields_are_written():
    content = packed(having("old_opcode_field_only", "second_options_union"))
    assert [op.kind for op in read_model(content).operators] == [
        "FULLY_CONNECTED",
        "STABLEHLO_COMPOSITE",
    ]
    codes = unpacked(rewritten(content)).operatorCodes
    assert [(c.deprecatedBuiltinCode, c.builtinCode) for c in codes] == [(9, 9), (127, 206)]


def test_a_model_without_a_signature_is_called_by_tensor_names():
    (entry,) = read_model(packed(having("no_signature"))).entries
    assert (entry.key, list(entry.inputs), list(entry.outputs)) == (None, ["x"], ["y"])


def test_shared_buffers_are_written_once():
    content = rewritten(packed(having("second_signature_with_shared_weights")))
    assert content.count(native.dense_model().buffers[1].data.tobytes()) == 1


def test_buffers_are_inline_and_aligned():
    content = rewritten(everything())
    buffers, starts = unpacked(content).buffers, buffer_starts(content)
    assert buffers[0].data is None
    assert len(starts) == sum(buffer.data.size > 0 for buffer in buffers[1:])
    assert {buffer.offset for buffer in buffers} == {start % 16 for start in starts} == {0}


def test_large_custom_options_are_found_and_moved():
    model, blob = having("custom_operators"), bytes(range(256))
    op = model.subgraphs[0].operators[2]
    op.largeCustomOptionsOffset, op.largeCustomOptionsSize = 4096, len(blob)
    content = packed(model).ljust(4096, b"\0") + blob
    assert unpacked(rewritten(content)).subgraphs[0].operators[2].customOptions.tobytes() == blob
    assert meaning(rewritten(content)) == meaning(content)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_attached_files_are_stored_at_their_true_positions(compression, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(native.with_archive(packed(having()), FILES, compression))
    content = model_bytes(read_model(path))
    assert native.attached(content) == FILES
    assert all(text in content for text in FILES.values())
    # Python forgives a directory that counts from the archive's start; the runtimes do not.
    directory = int.from_bytes(content[-6:-2], "little")
    assert directory == zipfile.ZipFile(io.BytesIO(content)).start_dir


def test_weights_that_look_like_the_end_of_an_archive_are_none():
    model = having()
    model.buffers[1] = native.data(b"PK\x05\x06".ljust(512, b"\x01"))
    assert read_model(rewritten(packed(model))).archive == b""


def test_beyond_the_inline_limit_buffers_lie_outside(monkeypatch):
    inline, data = small_cnn(count=2)
    inline = rewritten(native.with_archive(inline, FILES))
    with monkeypatch.context() as patch:
        patch.setattr(writer, "INLINE_LIMIT", len(inline) // 2)
        outside = rewritten(inline)
        assert model_size(read_model(inline)) == len(outside)
    model = unpacked(outside)
    assert all(b.data is None and b.offset > 1 and b.offset % 16 == 0 for b in model.buffers[1:])
    assert [entry.name for entry in model.metadata] == [b"buffer_location"]
    assert meaning(outside) == meaning(inline)
    np.testing.assert_array_equal(outputs(outside, data)["y"], outputs(inline, data)["y"])
    assert rewritten(outside) == inline


def test_beyond_the_inline_limit_an_empty_constant_keeps_its_empty_vector(monkeypatch):
    monkeypatch.setattr(writer, "INLINE_LIMIT", 100)
    outside = rewritten(content := packed(having("constants_without_values")))
    model = unpacked(outside)
    assert model.buffers[model.subgraphs[0].tensors[-1].buffer].data.size == 0
    assert meaning(outside) == meaning(content)


def test_an_empty_vector_makes_no_constant_of_an_activation():
    model = having()
    model.buffers.append(native.data(b""))
    model.subgraphs[0].tensors[0].buffer = len(model.buffers) - 1
    assert rewritten(packed(model)) == rewritten(packed(having()))


def test_litert_computes_the_same_from_the_rewritten_file():
    content = packed(having("metadata", "shapes", "second_signature_with_shared_weights"))
    data = {"in": np.random.default_rng(0).standard_normal((3, 1, 32), np.float32)}
    np.testing.assert_array_equal(
        outputs(rewritten(content), data)["out"], outputs(content, data)["out"]
    )


def test_saving_never_replaces_the_source(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(content := packed(having()))
    with pytest.raises(Error, match="is an input"):
        save_model(read_model(path), path)
    save_model(read_model(path), tmp_path / "other.tflite")
    assert path.read_bytes() == content
    assert (tmp_path / "other.tflite").read_bytes() == rewritten(content)


@needs_zoo
@pytest.mark.parametrize("path", ZOO, ids=lambda path: path.stem)
def test_a_real_file_survives(path):
    content, again = path.read_bytes(), model_bytes(read_model(path))
    assert meaning(again) == meaning(content)
    assert all(start % 16 == 0 for start in buffer_starts(again))
    assert len(again) <= 1.02 * len(content) + 256
