import pytest

from ptq import Quantizer
from tests.builder import Net
from tests.evaluation.pairs import command, quantize, strict_json


@pytest.fixture
def net():
    net = Net()
    shared = net.weights(64, 64)
    x = net.dense(net.input(1, 64), weights=shared, bias=None, name="first\x1b[2J")
    net.content = net.bytes(y=net.dense(x, weights=shared, bias=None))
    return net


def inspect(folder, model, *flags):
    (folder / "model.tflite").write_bytes(model)
    return command("inspect", folder / "model.tflite", *flags)


def test_storage_is_apart_from_quantization(tmp_path, net):
    model = quantize(net.content, net.data, io="uint8")
    found = strict_json(inspect(tmp_path, model, "--json").stdout)
    x = found["signatures"][0]["inputs"]["x"]
    assert x["storage"] == {"dtype": "uint8", "bits": 8, "signed": False}
    assert (len(x["quantization"]["scale"]), x["quantization"]["axis"]) == (1, None)
    dense = next(op for op in found["operators"] if op["type"] == "FULLY_CONNECTED")
    weights = found["tensors"][dense["inputs"][1]]
    assert (len(weights["quantization"]["scale"]), weights["quantization"]["axis"]) == (64, 0)
    assert dense["precision"] == "static int8, int8 weights per channel"


def test_blocks_and_shared_weights(tmp_path, net):
    model = Quantizer(net.content).quantize("int4-dynamic").to_bytes()
    found = strict_json(inspect(tmp_path, model, "--json").stdout)
    weights = found["tensors"][found["operators"][0]["inputs"][1]]
    assert weights["storage"] == {"dtype": "int4", "bits": 4, "signed": True}
    assert weights["quantization"]["block_size"] == 32
    assert [op["bytes"] for op in found["operators"]] == [64 * 64 // 2 + 128 * 2, 0]


def test_text_cannot_drive_the_terminal(tmp_path, net):
    text = inspect(tmp_path, net.content).stdout
    assert "first\\x1b[2J" in text
    assert "Signature 'serving_default'" in text


def test_long_names_are_shortened_in_text_and_whole_in_json(tmp_path):
    net, fused = Net(), ";model/dense/BiasAdd/ReadVariableOp" * 12
    names = [
        f"model/first/Relu{fused}",
        f"{'scope/' * 40}second/Relu{fused}",
        "scope/" * 40 + "end",
    ]
    x = net.input(1, 64)
    for name in names:
        x = net.dense(x, name=name)
    model = net.bytes(**{names[-1]: x})
    text = inspect(tmp_path, model).stdout
    assert max(map(len, text.splitlines())) <= 110
    ends = ["  model/first/Relu;...", "/scope/second/Relu;...", "/scope/end"]
    rows = [line for line in text.splitlines() if "  FULLY_CONNECTED" in line]
    assert all(row.endswith(end) for row, end in zip(rows, ends, strict=True))
    assert fused not in inspect(tmp_path, model, "--target", "ethos-u").stdout
    found = strict_json(inspect(tmp_path, model, "--json").stdout)
    assert [op["name"] for op in found["operators"]] == names


def test_a_target_lists_what_will_not_run(tmp_path, net):
    model = Quantizer(net.content).quantize("int8-dynamic").to_bytes()
    assert inspect(tmp_path, model, "--target", "litert").exit_code == 0
    (chip := tmp_path / "chip.yaml").write_text("kernels: [{mode: static}]")
    result = inspect(tmp_path, model, "--target", chip, "--json")
    assert result.exit_code == 1
    assert {problem["operator"] for problem in strict_json(result.stdout)["problems"]} == {0, 1}


def test_a_file_that_is_no_model(tmp_path):
    result = inspect(tmp_path, b"not a model")
    assert (result.exit_code, "not a TFLite file" in result.stderr) == (2, True)
