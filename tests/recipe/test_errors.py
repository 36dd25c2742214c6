import pytest

import ptq
from ptq import Quantizer, Recipe
from tests.builder import small_cnn
from tests.shortcuts import extended

MODEL, DATA = small_cnn(count=4)


def error_of(recipe):
    with pytest.raises(ptq.Error) as raised:
        Quantizer(MODEL).plan(recipe)
    return str(raised.value)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"wieghts": {}}, ["rules[0]", "unknown key 'wieghts'", "did you mean 'weights'"]),
        ({"weights": {"dtpye": "int8"}}, ["rules[0].weights", "did you mean 'dtype'"]),
        ({"mode": "statik"}, ["rules[0].mode", "did you mean 'static'"]),
        ({"weights": {"granularity": "chanel"}}, ["did you mean 'channel'"]),
        ({"weights": {"granularity": 0}}, ["at least 2"]),
        ({"select": {"ops": ["CONV2D"]}}, ["did you mean 'CONV_2D'"]),
        ({"select": {"ops": []}}, ["selects nothing"]),
        ({"select": {"name": "("}}, ["not a regular expression"]),
        ({"select": {"name": "logitz"}}, ["matches no operator", "did you mean 'logits'"]),
        ({"select": {"index": 9}}, ["9 matches nothing", "0 to 8"]),
        ({"select": {"index": -10}}, ["-10 matches nothing"]),
        ({"select": {"index": True}}, ["integer"]),
        ({"select": {"index": 0, "ops": "ADD"}}, ["index and ops together match nothing"]),
        ({"weights": {"dtype": "float16"}}, ["float16", "static mode"]),
        ({"weights": {"dtype": "float16", "rounding": "gptq"}}, ["have no rounding"]),
        ({"mode": "dynamic", "activations": {"dtype": "int16"}}, ["stay float in dynamic mode"]),
        ({"select": {"ops": "SOFTMAX"}, "weights": {"dtype": "int4"}}, ["SOFTMAX has no weights"]),
        ({"algorithm": "unifrom"}, ["did you mean 'uniform'"]),
        ("static", ["rules[0]", "mapping"]),
    ],
)
def test_wrong_rule_is_named_with_its_fix(rule, words):
    message = error_of(extended("int8-static", rule))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({"activations": {"dtype": "int8"}}, "remove `activations`"),
        ({"algorithm": "float_casting", "weights": {"dtype": "int8"}}, "not int8"),
        ({"mode": "dynamic"}, "no kernel in dynamic mode"),
        ({"select": {"ops": "ADD"}, "weights": {"dtype": "float16"}}, "ADD has no weights"),
        ({"select": {"ops": "TANH"}, "weights": {"dtype": "float16"}}, "TANH has no weights"),
    ],
)
def test_float_casting_refuses_with_the_reason(rule, reason):
    message = error_of(extended("fp16", rule))
    assert "float_casting" in message
    assert reason in message


def test_all_errors_are_listed_at_once():
    rules = {"mode": "flaot"}, {"select": {"name": "nowhere"}}, {"weights": {"dtype": "float16"}}
    keys = {"strikt": True, "io": "int9", "ranges": {"xx": [0, 1]}, "prepare": ["equalise"]}
    message = error_of(extended("int8-static", *rules, target="micro", **keys))
    for word in ["flaot", "rules[1].select.name", "rules[2]", "strikt", "int9", "'xx'", "equalise"]:
        assert word in message
    assert "target: 'micro'" in message


def test_recipe_object_raises_our_error():
    with pytest.raises(ptq.Error, match="did you mean 'extends'"):
        Recipe(extend="int8-static")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "should hold keys"),
        ("just words", "should hold keys"),
        ("io: int8\nio: uint8\n", "line 2: duplicate key 'io'"),
        ("rules:\n  - mode: [\n", "line 3"),
        ("extends: recipe.yaml", "cycle: recipe.yaml -> recipe.yaml"),
        ("extends: int8-statik", "did you mean 'int8-static'"),
        ("data: samples.py:make", "never runs code"),
        ("rules: !!python/object/apply:os.getcwd []", "constructor"),
        ("ranges: {x: [1, 0]}", "min below max"),
        ("ranges: {x: [0, .inf]}", "finite"),
        ("rules: &r [*r]", "aliases"),
        pytest.param(BOMB, "aliases", id="runaway aliases"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        pytest.param("#" * 2_000_000, "limit", id="long"),
        pytest.param("io: \udcff", "UTF-8", id="not text"),
    ],
)
def test_wrong_file(tmp_path, text, cause):
    (path := tmp_path / "recipe.yaml").write_bytes(text.encode(errors="surrogateescape"))
    assert cause in error_of(path)
