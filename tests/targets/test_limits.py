"""The notation for limits, and its reference page."""

import re
from pathlib import Path

import pytest

import ptq.targets
from ptq.errors import RecipeError
from ptq.graph import DType
from ptq.ops import Precision
from ptq.ops.recurrent import LSTM_FEATURES
from ptq.recipe.fields import read_built_in_yaml, read_yaml
from ptq.recipe.loading import built_in
from ptq.targets import Status, load_target
from ptq.targets.keys import OnnxKeys, TargetKeys
from ptq.targets.limits import COMPARISONS, PROPERTY_NAMES, KernelEntry, Limit
from tests.builder import Net
from tests.recurrent_layers import svdf
from tests.targets.shapes import conv

PAGE = (Path(__file__).parents[2] / "docs" / "target-files.md").read_text()


def target_of(tmp_path, text):
    (path := tmp_path / "chip.yaml").write_text(text)
    return load_target(path)


def operator_of(build, *arguments):
    """The operator whose output `build` returns when it is given a new Net."""
    net = Net()
    return build(net, *arguments).producer or net.operators[-1]


def strided_convolution():
    return operator_of(lambda n: conv(n, n.input(1, 9, 9, 3), stride=(2, 4), activation="RELU"))


@pytest.mark.parametrize(
    ("met", "unmet"),
    [
        ("{stride: 2}", "{stride: 3}"),
        ("{stride: [3, 4]}", "{stride: [1, 3]}"),
        ("{stride: {not: 2}}", "{stride: {not: [2, 4]}}"),
        ("{stride: {above: 3}}", "{stride: {above: 4}}"),
        ("{stride: {below: 3}}", "{stride: {below: 2}}"),
        ("{stride: {at_least: 4}}", "{stride: {at_least: 5}}"),
        ("{stride: {at_most: 2}}", "{stride: {at_most: 1}}"),
        ("{stride: {not_multiple_of: 4}}", "{stride: {not_multiple_of: 2}}"),
        ("[{stride: {above: 2}}, {stride: {below: 4}}]", "{stride: {above: 2, below: 4}}"),
        ("{activation: RELU, biased: true}", "{activation: RELU, biased: false}"),
        ("{option.stride_w: {above: 3}}", "{option.alpha: {below: 3}}"),
        ("{}", "{block_size: {above: 0}}"),
    ],
)
def test_a_limit_applies_if_its_conditions_are_met(tmp_path, met, unmet):
    op = strided_convolution()
    assert not target_of(tmp_path, f"extends: litert\nlimits: [{{when: {met}}}]").check(op).runs
    assert target_of(tmp_path, f"extends: litert\nlimits: [{{when: {unmet}}}]").check(op).runs


@pytest.mark.parametrize(
    ("why", "said"),
    [
        ("", "its stride of 4 is above 3, chip's limit with padding SAME"),
        ("{target}: {stride} of {rank}, {ops: X} {x}", "chip: 4 of 4, {ops: X} {x}"),
    ],
)
def test_the_reason_holds_the_values(tmp_path, why, said):
    entry = f"{{when: {{option.padding: SAME, stride: {{above: 3}}}}, why: '{why}'}}"
    target = target_of(tmp_path, f"extends: litert\nrisks: [{entry}]")
    assert target.check(strided_convolution()) == (Status.RISKY, said)


def test_an_inherited_limit_can_be_waived(tmp_path):
    static = Precision("static", DType.INT8, "tensor", DType.INT8)
    op = operator_of(lambda n: svdf(n, n.input(1, 8), activation="NONE"))
    assert "only with the activation RELU" in load_target("litert").check(op, static).why
    assert target_of(tmp_path, "extends: litert\nwaive: svdf_needs_relu").check(op, static).runs
    with pytest.raises(RecipeError, match="'svdf_needs_relu'"):
        target_of(tmp_path, "extends: litert\nwaive: svdf_need_relu")


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("{rnak: 4}", "'rank'"),
        ("{rank: {abov: 4}}", "'above'"),
        ("{rank: '> 4'}", "should be a number"),
        ("{rank: {above: [4]}}", "give a number"),
        ("{rank: {not_multiple_of: 0}}", "give a number"),
        ("{rank: {}}", "should be a number"),
        ("{dtype: int644}", "'int64'"),
        ("{dtype: {above: 1}}", "not a number"),
        ("{biased: 1}", "true or false"),
        ("{option.padding: SAM}", "'SAME'"),
        ("rank", "should map properties"),
    ],
)
def test_a_wrong_condition_is_an_error(tmp_path, when, words):
    with pytest.raises(RecipeError, match=rf"limits\[0\]\.when: .*{words}"):
        target_of(tmp_path, f"extends: litert\nlimits: [{{when: {when}}}]")


def test_built_in_files_pass_the_strict_reader_that_they_skip():
    common = Path(ptq.targets.__file__).with_name("common.yaml")
    for path in (common, *built_in("target").values(), *built_in("recipe").values()):
        assert read_yaml(path) == read_built_in_yaml(path), path


def test_the_reference_names_every_key_and_property():
    groups = (TargetKeys, OnnxKeys, KernelEntry, Limit)
    keys = {key for group in groups for key in group.model_fields}
    words = {*keys, *PROPERTY_NAMES, *COMPARISONS, *LSTM_FEATURES}
    code = " ".join(re.findall(r"`([^`\n]+)`", PAGE))
    assert not words - set(re.findall(r"\w+", code))


def test_the_example_of_the_reference_opens(tmp_path):
    [example] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert "stride of 4 is above 3" in target_of(tmp_path, example).check(strided_convolution()).why
