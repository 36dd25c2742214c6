"""`ptq export`: its interface, and what it refuses."""

import sys

import onnx
import pytest
from click.testing import CliRunner

from ptq.cli import ptq
from ptq.errors import ModelError
from ptq.formats import model_bytes
from ptq.graph import DType, Form, Model, Options
from tests.builder import Net, small_cnn
from tests.export.runtimes import exported, onnx_outputs
from tests.judges import outputs, snr


@pytest.fixture
def export(tmp_path):
    def run(model, output="out.onnx"):
        (tmp_path / "in.tflite").write_bytes(model)
        paths = [str(tmp_path / name) for name in ("in.tflite", output)]
        return CliRunner().invoke(ptq, ["export", paths[0], "-o", paths[1]])

    return run


def test_writes_a_valid_file(export, tmp_path):
    result = export(small_cnn()[0])
    assert (result.exit_code, result.stdout[:5]) == (0, "Wrote")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_never_replaces_the_input(export, tmp_path):
    model = small_cnn()[0]
    assert export(model, "in.tflite").exit_code == 2
    assert (tmp_path / "in.tflite").read_bytes() == model


def test_says_how_to_install_onnx(export, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    result = export(small_cnn()[0])
    assert result.exit_code == 2 and "pip install '.[onnx]'" in result.stderr


def test_lists_every_problem_and_writes_nothing(export, tmp_path):
    net = Net()
    x = net.op("SIGN", [net.op("ZEROS_LIKE", [net.op("SIGN", [net.input(4, 8)])])])
    first = net.signature("first", y=net.dense(x, activation="SIGN_BIT"))
    second = net.signature("second", y=x)
    result = export(model_bytes(Model([first.subgraph, second.subgraph], [first, second])))
    assert result.exit_code == 2
    for text in (
        "SIGN: this operator is not supported (#0, #2)",
        "ZEROS_LIKE",
        "SIGN_BIT",
        "'second'",
    ):
        assert text in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.tflite"]


def test_names_come_from_the_signature_and_order_from_the_subgraph():
    net = Net(count=2)
    b, a = net.input(2, 3, name="b"), net.input(2, 3, name="sub_0/Sub")
    y = net.binary("SUB", a, b)
    model = net.model(z=y, same=y, through=b, b=b, constant=net.const([1, 2]))
    model.signatures[0].inputs = dict(reversed(model.signatures[0].inputs.items()))
    graph = exported(content := model_bytes(model)).graph
    assert [value.name for value in graph.input] == ["b", "sub_0/Sub"]
    assert [value.name for value in graph.output] == ["z", "same", "through", "b", "constant"]
    got = onnx_outputs(content, net.data)
    assert all(snr(want, got[name]) > 100 for name, want in outputs(content, net.data).items())


def test_an_output_cannot_share_the_name_of_another_input():
    net = Net()
    with pytest.raises(ModelError, match="an input has the same name"):
        exported(net.bytes(x=net.dense(net.input(1, 8))))


@pytest.mark.parametrize("kind", ["NEG", "SQUEEZE"])
def test_kernels_that_ignore_scales_are_refused(kind):
    net = Net()
    x = net.input(4, 8)
    y = net.op(kind, [x])
    x.form, y.form = Form.per_tensor(DType.INT8, 0.1), Form.per_tensor(DType.INT8, 0.2)
    with pytest.raises(ModelError, match="ignores the scales"):
        exported(net.bytes(y=y))


def test_malformed_operators_are_refused():
    net = Net()
    y = net.op("CONV_2D", [net.input(4, 8)], options=Options("Conv2DOptions"))
    with pytest.raises(ModelError, match="CONV_2D: its operands or options are malformed"):
        exported(net.bytes(y=y))


def test_shapes_that_onnx_computes_differently_are_refused():
    net = Net()
    wrong = net.op("RELU", [net.input(4, 8)], (8, 4))
    with pytest.raises(ModelError, match="types or shapes"):
        exported(net.bytes(y=net.reshape(wrong, 32)))
