"""A poor result repairs itself."""

import json

import numpy as np
import pytest
import yaml

from ptq import Quantizer
from ptq.errors import CheckError
from ptq.formats import model_bytes
from ptq.graph import Options
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command
from tests.judges import outputs, snr, worst_snr
from tests.ops.cases import CASES
from tests.shortcuts import extended, kinds, quantized

MEANS = np.float32([0.002, 0.45, 3.3, 21, 55, 410, 2900, 101325])


def standardized(net):
    x = net.input(samples=MEANS * (1 + 0.2 * net.normal(32, 4, 8)))
    return net.binary("MUL", net.binary("SUB", x, net.const(MEANS)), net.const(5 / MEANS))


def sensors():
    net = Net()
    return net.bytes(y=net.dense(net.dense(standardized(net), 64, "RELU"))), net.data


MODEL, DATA = sensors()


def applied(recipe="int8-static", model=MODEL, data=DATA, **settings):
    return Quantizer(model).quantize(recipe, data, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "least"),
    [("int8-static", 32), ("int16x8", 38), ("int4-static", 17)],
)
def test_only_what_does_the_harm_is_widened(recipe, least):
    result = applied(recipe)
    assert worst_snr(MODEL, result.to_bytes(), DATA) > least
    assert {(each.type, each.got) for each in result.report.repairs} == {
        ("SUB", "float"),
        ("MUL", "float"),
    }
    assert result.report.warnings == []
    assert result.report.recipe == recipe


def test_the_command_says_why_and_saves_a_recipe_for_the_same_bytes(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(MODEL)
    np.savez(data := tmp_path / "data.npz", **DATA)
    first, second, saved = (tmp_path / name for name in ("1.tflite", "2.tflite", "saved.yaml"))
    said = command(
        "apply", "int8-static", model, "--data", data, "-o", first, "--save-recipe", saved
    )
    assert "8 features of its constant span 0.002 to 101325" in said.stdout
    again = command("apply", saved, model, "--data", data, "-o", second, "--json")
    assert json.loads(again.stdout)["repairs"] == []
    assert first.read_bytes() == second.read_bytes()


def test_a_good_result_is_left_alone_and_its_recipe_can_be_saved(tmp_path):
    model, data = small_cnn()
    recipe = extended("int8-static", io="int8", prepare=[{"smooth": {"strength": 0.5}}])
    result = applied(recipe, model, data)
    result.save_recipe(tmp_path / "saved.yaml")
    for each in (recipe, tmp_path / "saved.yaml"):
        assert quantized(model, each, data).to_bytes() == result.to_bytes()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("int8-static", {"check": False}),
        (yaml.safe_load("{extends: int8-static, min_snr: null}"), {}),
    ],
)
def test_repair_gives_way_to_the_user(recipe, settings):
    result = applied(recipe, **settings)
    assert result.to_bytes() == quantized(MODEL, "int8-static", DATA).to_bytes()
    assert any("dB" in warning for warning in result.report.warnings) == settings.get("check", True)


@pytest.mark.parametrize(
    ("keys", "obstacle"),
    [
        ({"strict": True}, "`strict` allows no repair"),
        ({"rules": [{"select": {"index": [0, 1]}, "mode": "static"}]}, "what your rules select"),
    ],
)
def test_what_the_user_keeps_from_repair_is_refused(keys, obstacle):
    with pytest.raises(CheckError, match=f"(?s)#1 MUL, #0 SUB.*{obstacle}"):
        applied({"extends": "int8-static"} | keys)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"io": "int8"}, {"strict": True}])
def test_a_stated_floor_that_is_out_of_reach_fails(settings):
    with pytest.raises(CheckError, match="below the required 20 dB"):
        applied(min_snr=20, **settings)


def test_a_floor_needs_no_data_but_the_check():
    model, data = small_cnn()
    result = applied("int8-dynamic", model, None, min_snr=50)
    assert result.report.checked_on == "made-up" and result.report.repairs
    assert worst_snr(model, result.to_bytes(), data) > 49
    [warning] = applied("int8-dynamic", model, None, min_snr=50, check=False).report.warnings
    assert "not checked" in warning


def test_a_higher_floor_widens_weights_too():
    model, data = small_cnn()
    result = applied("int8-dynamic", model, data, min_snr=58)
    assert worst_snr(model, result.to_bytes(), data) > 57
    assert "weights lose too much" in str(result.report)


ON_A_MICROCONTROLLER = {"target": "tflite-micro", "io": "int8"}


def inner_outliers():
    """Two channels of a hidden tensor are a thousand times the others."""
    net, sizes = Net(), np.float32([1000] * 2 + [1] * 30)
    loud = net.binary("MUL", net.dense(net.input(4, 32)), net.const(sizes, np.float32))
    return net.bytes(y=net.dense(net.binary("MUL", loud, net.const(1 / sizes)))), net.data


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"target": "ethos-u"}, ON_A_MICROCONTROLLER])
def test_an_all_integer_model_gets_int16(settings):
    model, data = inner_outliers()
    result = applied("int8-static", model, data, **settings)
    assert {each.got for each in result.report.repairs} == {"static int16"}
    assert "DEQUANTIZE" not in kinds(result)
    assert worst_snr(model, result.to_bytes(), data) > 20


@pytest.mark.parametrize("settings", [{"io": "int8"}, ON_A_MICROCONTROLLER | {"min_snr": 25}])
def test_a_cpu_or_a_stated_floor_lets_an_integer_model_use_float(settings):
    result = applied("int8-static", *inner_outliers(), **settings)
    assert "float" in {each.got for each in result.report.repairs}


def test_a_small_column_beside_large_ones_counts():
    net, sizes = Net(), np.float32([1000, 700, 900, 0.5])
    weights = net.const(net.normal(4, 32) * sizes[:, None])
    model = net.bytes(y=net.dense(net.dense(net.input(1, 32)), weights=weights, bias=False))
    result = applied("int8-static", model, net.data)
    want, got = (outputs(each, net.data)["y"][..., 3] for each in (model, result.to_bytes()))
    assert snr(want, got) > 30
    assert [each.index for each in result.report.repairs] == [1]


def test_a_model_with_state_is_checked_and_repaired_as_a_stream():
    net = Net()
    handle = net.op("VAR_HANDLE", [], (), Options("VarHandleOptions", shared_name="v"), "resource")
    hidden = net.dense(standardized(net))
    net.op_n("ASSIGN_VARIABLE", [handle, hidden], [])
    model = net.bytes(y=net.dense(net.op("READ_VARIABLE", [handle], hidden.shape)))
    result = applied("int8-static", model, net.data)
    assert worst_snr(model, result.to_bytes(), net.data) > 30
    assert {each.type for each in result.report.repairs} == {"SUB", "MUL"}


def test_the_check_carries_state_from_sample_to_sample():
    net = Net()
    model = model_bytes(CASES["SVDF"](net))
    result = applied("int8-dynamic", model, net.data)
    as_stream = min(
        snr(want, got)
        for want, got in zip(
            *(outputs(m, net.data).values() for m in (model, result.to_bytes())), strict=True
        )
    )
    assert result.report.error[0].snr_db == pytest.approx(as_stream, abs=0.01)


def test_weights_inside_a_loop_can_be_widened():
    net = Net()
    model = model_bytes(CASES["WHILE"](net))
    result = applied("int8-weight-only", model, net.data, min_snr=60)
    assert result.report.repairs and worst_snr(model, result.to_bytes(), net.data) > 60
