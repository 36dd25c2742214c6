"""MediaPipe's .task archives: each model is quantized by itself, and all else is kept."""

import io
import json
import zipfile

import numpy as np
import pytest

import ptq
from ptq import Quantizer
from ptq.errors import DataError, ModelError
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import extended, quantized


def network(width, seed):
    net = Net(seed, count=16)
    return net.bytes(y=net.dense(net.dense(net.input(1, width), 96, "RELU"))), net.data


def zipped(members, prefix=b"", comment=b""):
    file = io.BytesIO(prefix)
    file.seek(len(prefix))
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name, (2023, 4, 5, 6, 7, 8)), content)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


(WIDE, WIDE_DATA), (NARROW, NARROW_DATA) = network(128, 0), network(48, 1)
INNER = zipped({"Größe.txt": b"kept", "hand.tflite": NARROW}, prefix=b"\0\0")
MEMBERS = {"face.tflite": WIDE, "geometry.binarypb": b"\1\2\3", "hands.task": INNER}
TASK = zipped(MEMBERS, prefix=b"\0\0", comment=b"mine")


def precisions(report):
    return {op.section: op.got.split(",")[0] for op in report.operators}


def test_every_model_shrinks_and_all_else_is_kept():
    result = quantized(TASK, "int8-dynamic")
    content = result.to_bytes()
    outer = unzipped(content)
    inner = unzipped(outer["hands.task"])
    assert list(outer) == list(MEMBERS)
    assert (outer["geometry.binarypb"], inner["Größe.txt"]) == (b"\1\2\3", b"kept")
    assert outer["face.tflite"] == quantized(WIDE, "int8-dynamic").to_bytes()
    assert worst_snr(NARROW, inner["hand.tflite"], NARROW_DATA) > 36
    assert len(content) == result.report.bytes_after < 0.4 * len(TASK)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert archive.comment == b"mine"
        assert {(m.date_time[0], m.compress_type) for m in archive.infolist()} == {(2023, 0)}
    assert content.index(outer["face.tflite"]) % 64 == content.index(inner["hand.tflite"]) % 64 == 0


@pytest.mark.slow
def test_a_model_that_the_samples_do_not_fit_is_quantized_and_checked_without_them():
    samples = iter(NARROW_DATA["x"])
    result = Quantizer(TASK).quantize("int8-static-accurate", samples)
    report = result.report
    assert precisions(report) == {"face": "dynamic", "hands/hand": "static int8"}
    assert [(s.name, s.checked_on) for s in report.sections if s.name] == [
        ("face", "made-up"),
        ("hands/hand", "held-out"),
    ]
    assert "face: quantized without data" in str(report)
    assert [error.name for error in report.error] == ["face: y", "hands/hand: y"]
    found = result.validate(NARROW_DATA)
    assert [(output.name, output.snr_db > 30) for output in found.outputs] == [
        ("hands/hand: y", True)
    ]
    assert "face was not compared" in found.warnings[0]


@pytest.mark.slow
def test_a_model_that_fails_the_check_is_repaired(tmp_path):
    result = Quantizer(TASK).quantize("int8-static", WIDE_DATA, min_snr=50)
    assert {repair.reason.split(":")[0] for repair in result.report.repairs} == {
        "face",
        "hands/hand",
    }
    assert worst_snr(WIDE, unzipped(result.to_bytes())["face.tflite"], WIDE_DATA) > 50
    assert "static" not in precisions(result.report)["hands/hand"]


@pytest.mark.slow
def test_a_detector_is_held_to_more_beside_other_models():
    net = Net()
    x = net.dense(net.dense(net.input(1, 128, 16), activation="RELU"), activation="RELU")
    detector = net.bytes(boxes=net.dense(x, 4), scores=net.dense(x, 1))
    alone = Quantizer(detector).quantize("int8-static", net.data).to_bytes()
    task = zipped({"detector.tflite": detector, "face.tflite": WIDE})
    result = Quantizer(task).quantize("int8-static", net.data)
    beside = unzipped(result.to_bytes())["detector.tflite"]
    assert worst_snr(detector, alone, net.data) < 38 < worst_snr(detector, beside, net.data)
    assert "crops for other models" in result.report.repaired_because


def test_rules_select_models_by_name():
    recipe = extended("int8-dynamic", {"select": {"section": "hands/hand"}, "mode": "float"})
    assert precisions(Quantizer(TASK).plan(recipe)) == {"face": "dynamic", "hands/hand": "float"}
    assert unzipped(unzipped(quantized(TASK, recipe).to_bytes())["hands.task"]) == unzipped(INNER)


def test_weights_keep_the_eight_bits_that_mediapipe_needs():
    report = Quantizer(TASK).plan("int4-weight-only")
    assert {op.precision.weights for op in report.operators} == {"int8"}


def test_an_integer_model_is_kept():
    integers = quantized(WIDE, "int8-static", WIDE_DATA, io="int8").to_bytes()
    result = quantized(zipped({"a.tflite": integers, "b.tflite": NARROW}), "int8-dynamic")
    assert unzipped(result.to_bytes())["a.tflite"] == integers
    assert precisions(result.report) == {"b": "dynamic"}
    with pytest.raises(ModelError, match="already quantized"):
        Quantizer(zipped({"a.tflite": integers}))


def test_inspect_describes_every_member():
    found = json.loads(ptq.inspect(TASK).model_dump_json())
    assert [each["name"] or each["type"] for each in found["sections"]] == [
        "face",
        "geometry.binarypb",
        "hands/Größe.txt",
        "hands/hand",
    ]
    assert len(found["operators"]) == len(found["sections"][3]["model"]["operators"]) == 2


def test_only_a_task_is_replaced(tmp_path):
    result = quantized(TASK, "fp16")
    for _ in range(2):
        result.save(tmp_path / "out.task")
    np.savez(tmp_path / "data.npz", x=[1])
    with pytest.raises(ptq.Error, match=r"not a \.task archive"):
        result.save(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TASK[: len(TASK) // 2], "truncated or damaged"),
        (TASK.replace(WIDE[-8:], bytes(8)), "truncated or damaged: Bad CRC"),
        (zipped({"notes.txt": b"nothing"}), "holds none"),
        (zipped({"face.tflite": WIDE[:900]}), "the model face in .* is truncated"),
    ],
)
def test_a_damaged_archive_is_named(content, message, tmp_path):
    (path := tmp_path / "face.task").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        Quantizer(path)


def test_what_cannot_work_is_refused():
    with pytest.raises(DataError, match="fits none of the models"):
        quantized(TASK, "int8-static", np.zeros((8, 5), np.float32))
    with pytest.raises(DataError, match="needs calibration samples"):
        quantized(TASK, "int8-static")
    with pytest.raises(ptq.Error, match="MediaPipe feeds these models float32"):
        quantized(TASK, "int8-static", WIDE_DATA, io="int8")
    with pytest.raises(ptq.Error, match="unzip it"):
        Quantizer(TASK).tune(WIDE_DATA, min_snr=20)
