import numpy as np
import pytest

from ptq.formats import model_bytes, read_model
from ptq.graph import Model
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command, quantize
from tests.judges import outputs


def run(folder, model, data, *flags):
    (folder / "model.tflite").write_bytes(model)
    np.savez(folder / "data.npz", **data)
    paths = folder / "model.tflite", "--data", folder / "data.npz", "-o", folder / "out.npz"
    result = command("run", *paths, *flags)
    return result, dict(np.load(folder / "out.npz")) if result.exit_code == 0 else None


@pytest.fixture(scope="module")
def integer_model():
    model, data = small_cnn(count=4)
    return quantize(model, data, io="int8"), data


def test_outputs_are_real_values(tmp_path, integer_model):
    _, saved = run(tmp_path, *integer_model)
    assert list(saved) == ["y"]
    np.testing.assert_array_equal(saved["y"], outputs(*integer_model)["y"][:, 0])


@pytest.mark.parametrize("backends", [("numpy", "litert-ref"), ("numpy-micro", "tflite-micro")])
def test_golden_vectors_equal_the_runtimes(tmp_path, integer_model, backends):
    if "tflite-micro" in backends:
        pytest.importorskip("tflite_micro")
    ours, theirs = (
        run(tmp_path, *integer_model, "--intermediates", "--backend", b)[1] for b in backends
    )
    operators = read_model(integer_model[0]).operators
    assert list(ours) == ["y", "input/x", *(f"op{op.number}/0" for op in operators)]
    assert (ours["op0/0"].dtype, ours["op0/0"].shape) == (np.int8, (4, 8, 8, 16))
    np.testing.assert_equal(ours, theirs)


def test_signatures_that_share_a_name(tmp_path):
    nets = Net(), Net()
    first = nets[0].signature("a", y=nets[0].op("NEG", [nets[0].input(1, 3)]))
    second = nets[1].signature("b", y=(x := nets[1].input(1, 3)), z=nets[1].op("ABS", [x]))
    model = model_bytes(Model([first.subgraph, second.subgraph], [first, second]))
    _, saved = run(tmp_path, model, nets[0].data)
    x = nets[0].data["x"][:, 0]
    np.testing.assert_equal(saved, {"a/y": -x, "b/y": x, "z": np.abs(x)})


def test_outputs_of_varying_size(tmp_path):
    net = Net()
    x = net.input(samples=np.array([[True, False], [True, True]]))
    result, saved = run(
        tmp_path, net.bytes(y=net.op("WHERE", [x], (1, 1), dtype="int64")), net.data
    )
    np.testing.assert_equal(saved, {"y/sample0": [[0]], "y/sample1": [[0], [1]]})
    assert "differs between samples" in result.stderr


def test_a_failure_gives_the_reason_and_no_file(tmp_path):
    net = Net()
    y = net.op("ABS", [net.input(1, 4)])
    net.operators[0].kind, net.operators[0].custom_code = "CUSTOM", "Mystery"
    result, _ = run(tmp_path, net.bytes(y=y), net.data)
    assert (result.exit_code, "Mystery" in result.stderr) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "model.tflite"]


def test_the_data_is_never_replaced(tmp_path, integer_model):
    result, _ = run(tmp_path, *integer_model, "-o", tmp_path / "data.npz")
    assert (result.exit_code, "is an input" in result.stderr) == (2, True)
