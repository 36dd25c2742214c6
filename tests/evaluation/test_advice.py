"""The rules that `validate --layers` suggests, pasted into the recipe for each target."""

import pytest
import yaml

from ptq.formats import model_bytes, read_model
from tests.builder import small_cnn
from tests.checking.models import bottleneck, filtered
from tests.evaluation.pairs import command, strict_json, written
from tests.shortcuts import extended, quantized

CNN = small_cnn(count=16)
INT4 = {"select": {"index": 2}, "weights": {"dtype": "int4", "granularity": "tensor"}}
SPOILED = {
    "int4 weights": (CNN, extended("int8-static", INT4)),
    "wide range": (CNN, extended("int8-static", ranges={"conv_2d2": [-300, 300]})),
    "uneven features": (bottleneck(), extended("int8-static")),
}
CASES = [(fault, target) for fault in SPOILED for target in ("litert", "tflite-micro", "ethos-u55")]
CASES.remove(("int4 weights", "ethos-u55"))  # It has no int4.


def advised(folder, case, recipe, target):
    model, data = case
    result = quantized(model, recipe, data, target=target)
    return result, written(folder, model, result.to_bytes(), data).layers(target)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "target"), CASES)
def test_the_target_takes_the_rules_and_the_snr_rises(tmp_path, fault, target):
    (model, data), recipe = SPOILED[fault]
    before, layers = advised(tmp_path, (model, data), recipe, target)
    pasted = yaml.safe_load(f"rules:\n{layers.rules_yaml}")["rules"]
    assert pasted and pasted == layers.rules

    after = quantized(model, recipe | {"rules": recipe["rules"] + pasted}, data, target=target)
    selected = {number for rule in pasted for number in rule["select"]["index"]}
    assert all(op.got == op.asked for op in after.report.operators if op.index in selected)
    assert after.validate(data).snr_db > before.validate(data).snr_db + 6
    has_int16 = any("int16" in op.got for op in after.report.operators)
    assert has_int16 == (target != "litert" and fault != "int4 weights")


def test_no_rule_is_given_where_the_target_has_no_type_that_helps(tmp_path):
    recipe = extended("int8-static", ranges={"conv_2d2": [-0.3, 0.3]})
    _, layers = advised(tmp_path, CNN, recipe, "ethos-u55")
    assert layers.worst == [2] and not layers.rules
    assert "ethos-u55 has no type that would help" in layers.advice[0]


def test_a_coarse_integer_input_needs_a_wider_io_and_no_rule(tmp_path):
    recipe = extended("int8-static", ranges={"x": [-300, 300]}, io="int8")
    _, layers = advised(tmp_path, CNN, recipe, "tflite-micro")
    assert layers.worst == [0] and not layers.rules
    assert "`io` must be wider" in layers.advice[0]


def test_a_model_that_the_target_cannot_run_gets_its_causes_and_no_rule(tmp_path):
    model, data = filtered(loud=1000)
    result = quantized(model, "int4-weight-only", data)
    layers = written(tmp_path, model, result.to_bytes(), data).layers("ethos-u55")
    assert layers.worst and not layers.rules
    assert "its weights lose too much" in layers.advice[0]
    assert "ethos-u55" in layers.advice[-1]


def test_a_file_without_ptqs_names_gets_the_same_rules(tmp_path):
    (model, data), recipe = SPOILED["wide range"]
    result, own = advised(tmp_path, (model, data), recipe, "litert")
    foreign = read_model(result.to_bytes())
    for number, tensor in enumerate(foreign.subgraphs[0].tensors):
        tensor.name = f"t{number}"
    assert written(tmp_path, model, model_bytes(foreign), data).layers().rules == own.rules != []


@pytest.mark.slow
def test_a_result_advises_for_its_own_target_and_the_command_for_the_given_one(tmp_path):
    (model, data), recipe = SPOILED["wide range"]
    result = quantized(model, recipe, data, target="tflite-micro")
    own = result.validate(data, layers=True).layers
    assert "int16" in own.rules_yaml

    pair = written(tmp_path, model, result.to_bytes(), data)
    words = "validate", pair.original, pair.quantized, "--data", pair.data, "--layers", "--json"
    given = strict_json(command(*words, "--target", "tflite-micro").stdout)["layers"]
    default = strict_json(command(*words).stdout)["layers"]
    assert given["rules"] == own.rules
    assert default["rules"] and "int16" not in default["rules_yaml"]

    wrong = command(*words, "--target", "tflite-mikro")
    assert wrong.exit_code == 2 and "tflite-micro" in wrong.stderr
