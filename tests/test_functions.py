"""`ptq.inspect`, `ptq.run` and `ptq.validate` give what their commands give."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ptq
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command, quantize
from tests.language.tiny import TEXT, Tiny

FORMS = {"str": str, "path": lambda path: path, "bytes": lambda path: path.read_bytes()}


@pytest.fixture(params=FORMS)
def given(request):
    return FORMS[request.param]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, (model, data) = tmp_path_factory.mktemp("pair"), small_cnn(count=4)
    original, quantized, samples = (folder / n for n in ("a.tflite", "b.tflite", "data.npz"))
    original.write_bytes(model)
    quantized.write_bytes(quantize(model, data, io="int8"))
    np.savez(samples, **data)
    return original, quantized, samples


def test_inspect(files, given):
    printed = command("inspect", files[1], "--target", "tflite-micro", "--json").stdout
    found = ptq.inspect(given(files[1]), target="tflite-micro")
    assert json.loads(found.model_dump_json()) == json.loads(printed)
    assert found.operators and not found.problems


def test_inspect_returns_problems_without_raising(files):
    assert ptq.inspect(files[0], target="ethos-u55").problems


@pytest.mark.slow
def test_validate(files, given):
    original, quantized, samples = files
    printed = json.loads(command("validate", *files[:2], "--data", samples, "--json").stdout)
    found = ptq.validate(given(original), given(quantized), samples, min_snr=150)
    assert found.model_dump(mode="json")["outputs"] == printed["outputs"]
    assert found.quantized_bytes == quantized.stat().st_size and 20 < found.snr_db < 100
    with pytest.raises(ptq.CheckError):
        found.check()


def test_run(files, given, tmp_path):
    _, quantized, samples = files
    command("run", quantized, "--data", samples, "-o", tmp_path / "cli.npz", "--intermediates")
    wanted = dict(np.load(tmp_path / "cli.npz"))
    assert len(wanted) > 2
    np.testing.assert_equal(ptq.run(given(quantized), samples, intermediates=True), wanted)
    record = ptq.run(given(quantized), samples, str(output := tmp_path / "python.npz"))
    assert (record.path, record.samples, list(record.arrays)) == (output, 4, ["y"])
    np.testing.assert_equal(dict(np.load(output)), {"y": wanted["y"]})


def test_run_returns_outputs_of_varying_size():
    net = Net()
    x = net.input(samples=np.array([[True, False], [False, False], [True, True]]))
    found = ptq.run(net.bytes(y=net.op("WHERE", [x], (1, 1), dtype="int64")), net.data)
    assert [found[f"y/sample{n}"].tolist() for n in range(3)] == [[[0]], [], [[0], [1]]]


def test_bundles_as_bytes(tmp_path):
    original = Tiny().save(tmp_path).read_bytes()
    quantized = ptq.Quantizer(original).quantize("int8-dynamic", check=False).to_bytes()
    assert ptq.inspect(quantized).section == "prefill_decode"
    assert 0 < ptq.validate(original, quantized, TEXT[:2]).kl < 0.01
    assert "the float model comes first" in ptq.validate(quantized, original, TEXT[:2]).warnings[0]
    with pytest.raises(ptq.Error, match="is a LiteRT-LM bundle"):
        ptq.run(original, TEXT)


@pytest.mark.parametrize(
    "call", [ptq.inspect, lambda m: ptq.run(m, []), lambda m: ptq.validate(m, m, [])]
)
def test_bad_models_are_named(call):
    for model, message in {3: "a path or bytes", "absent.tflite": "cannot read"}.items():
        with pytest.raises(ptq.Error, match=message):
            call(model)


def test_importing_ptq_loads_none_of_them():
    code = "import sys, ptq; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
