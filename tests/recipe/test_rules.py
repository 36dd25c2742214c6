import numpy as np
import pytest

from ptq import Quantizer, Recipe
from ptq.formats import read_model
from ptq.recipe.loading import built_in
from tests.builder import small_cnn
from tests.judges import worst_snr
from tests.shortcuts import extended, operators, quantized

MODEL, DATA = small_cnn()
INT8 = "static int8, int8 weights per channel"
LEAST_SNR = {
    **{"fp16": 73, "int8-weight-only": 42, "int8-dynamic": 40.5},
    **{"int8-static": 34, "int8-static-accurate": 35, "int16x8": 42, "int16x8-accurate": 49.5},
    **{
        "int8-dynamic-accurate": 40.5,
        "int4-weight-only": 20.5,
        "int4-dynamic": 20,
        "int4-dynamic-accurate": 26,
        "int4-channel-accurate": 24,
        "int4-static": 30,
    },
}


def plan(recipe):
    return [op.got for op in Quantizer(MODEL).plan(recipe).operators]


@pytest.mark.parametrize("name", built_in("recipe"))
def test_built_in_recipe_shrinks_and_follows_float(name):
    content = quantized(MODEL, name, DATA).to_bytes()
    assert len(content) < 0.7 * len(MODEL)
    assert worst_snr(MODEL, content, DATA) > LEAST_SNR[name]


def test_later_rule_overrides_only_what_it_names():
    got = plan(
        extended(
            "int8-static",
            {"select": {"ops": "CONV_2D"}, "weights": {"dtype": "int4"}},
            {"select": {"index": 0}, "activations": {"dtype": "int16"}},
            {"select": {"name": "^logits$"}, "weights": {"granularity": "tensor"}},
            {"select": {"index": -1}, "mode": "float"},
        )
    )
    assert got[:3] == [
        "static int16, int4 weights per channel",
        INT8,
        INT8.replace(" int8 w", " int4 w"),
    ]
    assert got[-2:] == ["static int8, int8 weights per tensor", "float"]


def test_one_operator_can_leave_static_mode_for_float16():
    rule = {"select": {"index": 7}, "mode": "weight_only", "weights": {"dtype": "float16"}}
    assert plan(extended("int8-static", rule))[7] == "weight-only, float16 weights"


@pytest.mark.parametrize(
    ("rule", "got"),
    [
        ({"weights": {"dtype": "float16"}}, "weight-only, float16 weights"),
        ({"activations": {"dtype": "int8"}}, INT8),
        ({"mode": "dynamic"}, "dynamic, int8 weights per channel"),
    ],
)
def test_what_is_left_out_follows_from_the_rest(rule, got):
    assert plan({"rules": [rule]})[0] == got


def test_an_operator_type_that_the_model_lacks_is_no_error():
    assert plan(extended("int8-static", {"select": {"ops": "TANH"}, "mode": "float"}))[0] == INT8


def test_paths_are_relative_to_the_file_that_names_them(tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    np.savez(tmp_path / "team" / "samples.npz", **DATA)
    (tmp_path / "team" / "base.yaml").write_text(
        "extends: int8-static\ndata: samples.npz\nio: int8"
    )
    (tmp_path / "mine.yaml").write_text("extends: team/base.yaml\nio: {outputs: float32}")
    monkeypatch.chdir("/")
    [entry] = read_model(quantized(MODEL, tmp_path / "mine.yaml").to_bytes()).entries
    assert (entry.inputs["x"].dtype, entry.outputs["y"].dtype) == ("int8", "float32")


def test_byte_order_mark_crlf_and_lower_case_are_fine(tmp_path):
    text = "extends: int8-static\r\nrules:\r\n  - select: {ops: [softmax]}\r\n    mode: float\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode("utf-8-sig"))
    rule = {"select": {"ops": ["SOFTMAX"]}, "mode": "float"}
    assert plan(tmp_path / "r.yaml") == plan(Recipe(extends="int8-static", rules=[rule]))
    assert plan(tmp_path / "r.yaml")[-1] == "float"


def test_ranges_replace_calibrated_ones():
    ranges = {"x": [0, 255], "reshape6": [0, 5.1], "logits": [-12.8, 12.7]}
    result = quantized(MODEL, extended("int8-static", ranges=ranges), DATA)
    [layer] = operators(result, "FULLY_CONNECTED")
    forms = operators(result)[0].outputs[0].form, layer.inputs[0].form, layer.outputs[0].form
    assert [form.step for form in forms] == pytest.approx([1, 0.02, 0.1])
    assert [form.zero for form in forms] == [-128, -128, 0]


def test_with_every_range_stated_no_data_is_needed():
    names = ["x", *(op.name for op in read_model(MODEL).operators)]
    recipe = extended("int8-static", ranges={name: [-8, 8] for name in names})
    assert worst_snr(MODEL, quantized(MODEL, recipe).to_bytes(), DATA) > 28
