import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from ptq.errors import RecipeError
from ptq.formats import read_model
from ptq.graph import Options
from tests.apps.models import selecting, ssd
from tests.builder import Net
from tests.shortcuts import extended, quantized


def outputs(model, data):
    """Real values by name, with the samples on axis 0."""
    entry = read_model(model).entries[0]
    runner = Interpreter(model_content=model).get_signature_runner()
    rows = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    runs = [runner(**entry.encoded(row)) for row in rows]
    return {k: np.array([t.form.decode(r[k]) for r in runs]) for k, t in entry.outputs.items()}


def forms(model, side="outputs"):
    ends = getattr(read_model(model).entries[0], side)
    return {k: (t.dtype, *t.form.scale.tolist()) for k, t in ends.items()}


def test_the_results_of_post_processing_stay_float():
    net, ends = ssd()
    model = net.bytes(**ends)
    result = quantized(model, "int8-static", net.data, io="uint8").to_bytes()
    assert set(forms(result).values()) == {("float32",)}
    assert forms(result, "inputs")["x"][0] == "uint8"
    exact = quantized(model, "int8-static", net.data).to_bytes()
    np.testing.assert_array_equal(*(outputs(m, net.data)["classes"] for m in (result, exact)))


@pytest.mark.parametrize(
    ("classes", "io", "form"),
    [
        (200, "uint8", ("uint8", 1)),
        (200, "int8", ("int8", 1)),
        (300, "uint8", ("float32",)),
        (300, "int16", ("int16", 1)),
    ],
)
def test_a_class_keeps_its_number_even_if_calibration_never_saw_it(classes, io, form):
    net = Net()
    x = net.input(samples=np.eye(classes, dtype=np.float32)[:, None])
    best = net.op("ARG_MAX", [x, net.ints(1)], (1,), Options("ArgMaxOptions", output_type=2))
    best.form = net.ints(0).form
    from_one = net.binary("ADD", net.reshape(net.op("CAST", [best]), 1, 1), net.const([1]))
    model = net.bytes(y=from_one)
    result = quantized(model, "int8-static", {"x": net.data["x"][:91]}, io=io).to_bytes()
    assert forms(result) == {"y": form}
    np.testing.assert_array_equal(outputs(result, net.data)["y"].ravel(), 1 + np.arange(classes))


@pytest.mark.parametrize("io", ["float32", "int8"])
@pytest.mark.parametrize("kind", ["TOPK_V2", "NON_MAX_SUPPRESSION_V5"])
def test_ids_beside_boxes_stay_whole(kind, io):
    net, ends = selecting(kind)
    result = quantized(net.bytes(**ends), "int8-static", net.data, io=io)
    ids = outputs(result.to_bytes(), net.data)["rows"][..., 5]
    assert ids.max() > 30
    np.testing.assert_array_equal(ids, np.rint(ids))
    assert result.report.warnings == []


def test_a_target_without_float_outputs_gives_ids_its_widest_type(tmp_path):
    (target := tmp_path / "integers.yaml").write_text("extends: litert\nio: [int8, int16]")
    net, ends = ssd(count=4)
    result = quantized(net.bytes(**ends), "int8-static", net.data, io="int8", target=target)
    assert forms(result.to_bytes())["classes"] == ("int16", 1)
    assert "from -32768 to 32767" in str(result.report) and result.report.warnings == []


def test_a_target_without_float_outputs_refuses_ids_that_it_would_change(tmp_path):
    (target := tmp_path / "integers.yaml").write_text("extends: litert\nio: [int8]")
    net = Net()
    options = Options("ArgMaxOptions", output_type=2)
    best = net.op("ARG_MAX", [net.input(1, 300), net.ints(1)], (1,), options, dtype="int32")
    too_many = net, {"rows": net.op("CAST", [best])}
    for net, ends in (too_many, selecting("TOPK_V2")):
        with pytest.raises(RecipeError, match="no type that keeps them"):
            quantized(net.bytes(**ends), "int8-static", net.data, target=target)
        recipe = extended("int8-static", ranges={"rows": [0, 300]})
        result = quantized(net.bytes(**ends), recipe, net.data, target=target)
        assert forms(result.to_bytes())["rows"][0] == "int8"


def test_an_input_of_ids_stays_float():
    net = Net()
    ids = net.input(samples=net.rng.integers(0, 700, (32, 1, 2)).astype(np.float32), name="ids")
    places = net.op("CAST", [net.reshape(ids, 2)], dtype="int32")
    rows = net.op("GATHER", [net.weights(700, 8), places], (2, 8), Options("GatherOptions"))
    model = net.bytes(y=net.dense(net.binary("ADD", rows, net.input(2, 8))))
    result = quantized(model, "int8-static", net.data, io="int8")
    assert {k: form[0] for k, form in forms(result.to_bytes(), "inputs").items()} == {
        "ids": "float32",
        "x": "int8",
    }
    want, got = (outputs(each, net.data)["y"] for each in (model, result.to_bytes()))
    assert np.abs(want - got).max() < 0.05 * np.abs(want).max()
    assert result.report.warnings == []
