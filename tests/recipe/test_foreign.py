import json

import pytest
import yaml

from ptq.errors import RecipeError
from ptq.formats import read_model
from ptq.recipe.names import named_recipes
from tests.builder import small_cnn
from tests.evaluation.pairs import command
from tests.judges import worst_snr
from tests.shortcuts import quantized

MODEL, DATA = small_cnn(count=4)


def entry(operation="*", regex=".*", key="min_max_uniform_quantize", bits=8, static=0, **config):
    weights = {"num_bits": bits, "granularity": "CHANNELWISE"} | config.pop("weights", {})
    config = {"weight_tensor_config": weights, "compute_precision": "INTEGER"} | config
    if static:
        config["activation_tensor_config"] = {"num_bits": static, "symmetric": static == 16}
    return {"regex": regex, "operation": operation, "algorithm_key": key, "op_config": config}


def layers(*entries):
    """The weights' types: CONV_2D, DEPTHWISE_CONV_2D, two more CONV_2D, FULLY_CONNECTED."""
    operators = quantized(MODEL, list(entries), DATA).report.operators
    got = [op.got for op in operators if op.type.endswith(("CONV_2D", "CONNECTED"))]
    return " ".join(text.split(", ")[-1].split()[0] for text in got)


def test_a_star_skips_operators_that_lack_the_config():
    assert layers(entry(), entry(regex=".+", bits=4)) == "int4 int8 int4 int4 int4"


def test_a_star_clears_the_entries_of_its_regex():
    assert layers(entry(), entry(bits=4)) == "int4 float int4 int4 int4"


def test_a_regex_ranks_where_it_first_stands():
    last = entry(regex="^logits;$", key="no_quantize")
    assert layers(entry(), last, entry("FULLY_CONNECTED", bits=4)) == "int8 int8 int8 int8 float"


def test_small_weights_stay_float():
    assert layers(entry(min_weight_elements=640)) == "float float float int8 int8"


def test_float_casting():
    half = entry(key="float_casting", bits=16, weights={"dtype": "FLOAT"})
    half["op_config"] |= {"compute_precision": "FLOAT", "explicit_dequantize": True}
    assert set(layers(half).split()) == {"float16"}


def test_inputs_and_outputs_are_operators_there():
    report = quantized(MODEL, [entry(static=16), entry("OUTPUT", key="no_quantize")], DATA).report
    assert (report.inputs, report.outputs) == ("int16", "float32")


def zero_points(recipe):
    model = read_model(quantized(MODEL, recipe, DATA).to_bytes())
    return {op.outputs[0].form.zero for op in model.operators if op.kind == "CONV_2D"}


def test_symmetric_activations():
    symmetric = entry(static=8)
    symmetric["op_config"]["activation_tensor_config"]["symmetric"] = True
    assert zero_points([symmetric]) == {0}
    assert -128 in zero_points([symmetric, entry(regex=".+", static=8)])
    assert not quantized(MODEL, [symmetric], DATA).report.warnings


def test_uint8_is_only_for_inputs_and_outputs(tmp_path):
    def unsigned(operation):
        found = entry(operation, static=8)
        found["op_config"]["activation_tensor_config"]["dtype"] = "UINT"
        return found

    recipe = [entry(static=8), unsigned("INPUT"), unsigned("OUTPUT")]
    (path := tmp_path / "theirs.json").write_text(json.dumps(recipe))
    ours = yaml.safe_load(command("recipes", "--convert", path).stdout)
    assert ours["io"] == {"inputs": "uint8", "outputs": "uint8"}
    assert quantized(MODEL, path, DATA).to_bytes() == quantized(MODEL, ours, DATA).to_bytes()
    assert worst_snr(MODEL, quantized(MODEL, path, DATA).to_bytes(), DATA) > 20
    with pytest.raises(RecipeError, match="does not apply"):
        quantized(MODEL, [unsigned("CONV_2D")], DATA)


def test_differences_are_warnings():
    recipe = [entry(weights={"symmetric": False}), entry(regex="absent")]
    symmetry, unmatched = quantized(MODEL, recipe).report.warnings
    assert "symmetric" in symmetry
    assert "rules[1]" in unmatched


def test_all_errors_are_listed():
    recipe = [entry(key="OCTAV"), entry("CONV2D"), entry("SOFTMAX"), entry(regex="("), 3]
    with pytest.raises(RecipeError) as error:
        quantized(MODEL, recipe)
    for words in ("range: mse", "'CONV_2D'?", "does not apply", "regular expression", "rules[4]"):
        assert words in str(error.value)


def test_the_printed_yaml_gives_the_same_model(tmp_path):
    recipe = [
        entry(static=8),
        entry("FULLY_CONNECTED", "logits;", "GPTQ", 4, min_weight_elements=9),
    ]
    (path := tmp_path / "theirs.json").write_text(json.dumps(recipe, indent="\t"))
    (parts := tmp_path / "parts.json").write_text('{"default": "theirs.json"}')
    ours = yaml.safe_load(command("recipes", "--convert", path).stdout)
    assert len({quantized(MODEL, each, DATA).to_bytes() for each in (path, parts, ours)}) == 1


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("dynamic_wi8_afp32", "int8 int8 int8 int8 int8"),
        ("dynamic_wi4b32_afp32", "float float float float int4"),
        ("weight_only_wi4_afp32", "int4 float int4 int4 int4"),
        ("dynamic_legacy_wi8_afp32", "float float float int8 float"),
    ],
)
def test_their_recipes_go_by_name(name, types):
    printed = yaml.safe_load(command("recipes", name).stdout)
    spellings = name, {"extends": name}, {"default": name}, printed
    assert len({quantized(MODEL, each).to_bytes() for each in spellings}) == 1
    assert layers(*named_recipes()[name]) == types


def test_only_their_recipes_convert(tmp_path):
    (path := tmp_path / "ours.yaml").write_text("extends: fp16")
    assert command("recipes", "--convert", path).exit_code == 2
