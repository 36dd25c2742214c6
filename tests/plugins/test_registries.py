"""Passes, algorithms, range methods and roundings can come from outside, and take options."""

import numpy as np
import pytest
import yaml

import ptq
from ptq import registry
from ptq.formats import read_model
from tests.algorithms.test_prepare import outlier_channels
from tests.builder import Net, small_cnn
from tests.judges import worst_snr
from tests.shortcuts import extended, kinds, operators, quantized
from tests.transform.test_graph_shapes import built

POINTS = {
    "ptq.prepare": "by_hand = tests.plugins.third_party:ByHand\ntable = tests.plugins.third_party\n"
    "square_as_mul = tests.plugins.test_manual:SquareAsMul",
    "ptq.algorithms": "coarse = tests.plugins.third_party:Coarse\nlost = no_such_module:Lost",
    "ptq.activation_ranges": "fixed = tests.plugins.third_party:Fixed",
    "ptq.weight_ranges": "unit = tests.plugins.third_party:Unit",
    "ptq.roundings": "down = tests.plugins.third_party:Down",
}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "third_party-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: third-party\nVersion: 1\n")
    (info / "entry_points.txt").write_text("".join(f"[{g}]\n{p}\n" for g, p in POINTS.items()))
    monkeypatch.syspath_prepend(tmp_path)
    registry.installed.cache_clear()
    registry._points.cache_clear()
    yield
    registry.installed.cache_clear()
    registry._points.cache_clear()


def test_a_pass_gets_its_statistics_and_may_edit_by_hand():
    model, data = small_cnn()
    result = quantized(model, extended("int8-static", prepare="by_hand"), data)
    assert result.report.notes[0] == "copied up to 3"
    assert kinds(result)[:2] == ["QUANTIZE", "RESHAPE"]


@pytest.mark.parametrize(("base", "kind"), [("int8-static", "MUL"), ("int8-dynamic", "SQUARE")])
def test_the_target_decides_whether_the_manual_s_pass_replaces_an_operator(base, kind):
    net = Net()
    model = net.bytes(y=net.op("SQUARE", [net.dense(net.input(1, 32))]))
    result = quantized(model, extended(base, prepare="square_as_mul"), net.data)
    assert {"MUL", "SQUARE"}.intersection(kinds(result)) == {kind}
    assert worst_snr(model, result.to_bytes(), net.data) > 25


def test_a_table_names_plug_ins():
    assert type(registry.load(registry.PASSES, "from_table")).__name__ == "ByHand"


def test_a_package_without_a_table_has_a_plug_in_for_each_module(tmp_path):
    (package := tmp_path / "their_passes").mkdir()
    for name in ("__init__", "_helper", "my_pass"):
        (package / f"{name}.py").write_text("class MyPass: ...")
    points = tmp_path / "third_party-1.dist-info/entry_points.txt"
    points.write_text("[ptq.prepare]\ntheirs = their_passes\n")
    assert type(registry.load(registry.PASSES, "my_pass")).__name__ == "MyPass"
    assert "_helper" not in registry.installed(registry.PASSES)


@pytest.mark.parametrize("base", ["int8-static", "int16x8"])
@pytest.mark.parametrize("name", ["dead_channels", "bias_shared_by_loud_and_quiet", "tiny_values"])
def test_a_static_algorithm_gets_its_data_and_bias_quantized(base, name):
    model, data = built(name)
    result = quantized(model, extended(base, {"algorithm": "coarse"}), data, strict=True)
    assert worst_snr(model, result.to_bytes(), data) > 33


def test_each_rule_has_its_own_options():
    net = Net()
    model = net.bytes(y=net.dense(net.dense(net.input(1, 32))))
    rules = [
        {"select": {"index": i}, "algorithm": {"coarse": {"levels": n}}}
        for i, n in enumerate((3, 9))
    ]
    result = quantized(model, extended("int8-static", *rules), net.data)
    assert [op.inputs[1].stored().max() for op in operators(result, "FULLY_CONNECTED")] == [3, 9]


def test_range_methods_and_roundings_combine_with_the_built_in_algorithm():
    net = Net()
    model = net.bytes(y=net.dense(net.input(1, 32)))
    rule = {
        "weights": {"range": "unit", "rounding": "down"},
        "activations": {"range": {"fixed": {"reach": 12.75}}},
    }
    [layer] = operators(
        quantized(model, extended("int8-static", rule), net.data), "FULLY_CONNECTED"
    )
    exact = read_model(model).operators[0].inputs[1].real()
    assert layer.inputs[0].form.step == pytest.approx(0.1)
    np.testing.assert_array_equal(layer.inputs[1].stored(), np.floor(exact * 64))


def test_a_built_in_step_takes_options():
    model, data = outlier_channels()
    results = [
        quantized(model, {"prepare": [{"smooth": {"strength": strength}}]}, data).to_bytes()
        for strength in (0.6, 0.9)
    ]
    assert results[0] != results[1]
    assert min(worst_snr(model, result, data) for result in results) > 110


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prepare: [smooth: {strenght: 0.5}]", r"prepare\[0\].*did you mean 'strength'"),
        ("prepare: [smooth: {strength: 2}]", "from 0 to 1"),
        ("prepare: [smooth: {strength: high}]", "smooth.strength.*number"),
        ("prepare: [balance: {strength: 1}]", "takes none"),
        ("prepare: [smooth: 0.5]", "should be a name, or"),
        ("rules: [activations: {range: fixed}]", "fixed.reach.*required"),
        ("rules: [weights: {rounding: dwon}]", "did you mean 'down'"),
        ("rules: [algorithm: lost]", "does not load"),
    ],
)
def test_options_are_checked_like_other_keys(text, words):
    with pytest.raises(ptq.Error, match=words):
        ptq.Quantizer(small_cnn()[0]).plan(yaml.safe_load(text))
