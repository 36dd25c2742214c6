import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from ptq.recipe.loading import built_in
from tests.evaluation.pairs import command


def validator(noun):
    schema = json.loads(command("recipes", "--schema", noun).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("noun", ["recipe", "target"])
def test_built_in_files_are_valid(noun):
    check = validator(noun)
    for path in built_in(noun).values():
        check.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("noun", "text", "is_valid"),
    [
        ("recipe", "{io: int8, prepare: balance, rules: [{select: {ops: CONV_2D, index: -1}}]}", 1),
        ("recipe", "{io: {inputs: uint8}, data: {images: a, mean: 0, std: [1, 2, 3]}}", 1),
        ("recipe", "{data: a.npz, ranges: {x: [0, 1]}, rules: [{weights: {granularity: 32}}]}", 1),
        ("recipe", "{rule: []}", 0),
        ("recipe", "{rules: [{weights: {type: int8}}]}", 0),
        ("recipe", "{rules: [{select: {ops: CONV}}]}", 0),
        ("target", "{io: int8, kernels: [{ops: CONV_2D, mode: static}]}", 1),
        ("target", "{kernels: [{run: false}]}", 0),
    ],
)
def test_short_forms_pass_and_unknown_words_do_not(noun, text, is_valid):
    assert validator(noun).is_valid(yaml.safe_load(text)) == is_valid
