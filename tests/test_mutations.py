"""Whatever is done to a model or a recipe, the outcome is a result or a ptq.Error."""

import random
from collections import Counter

import pytest

import ptq
from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.recipe.loading import built_in
from tests.builder import Net, small_cnn
from tests.ops.cases import CASES
from tests.transform.test_folding import sparse_model

ROUNDS = 150
RECIPES = ["fp16", "int8-dynamic", "int4-dynamic", "int8-static", "int16x8", "int4-static"]
RECIPE = """\
extends: int8-static
io: {inputs: uint8, outputs: float32}
prepare: [equalize]
rules:
  - select: {ops: [CONV_2D], name: "conv_2d[02]"}
    weights: {dtype: int4, granularity: 32, range: mse}
  - &last {select: {index: -1}, activations: {dtype: int16, percentile: 99.9}}
  - {<<: *last, mode: static}
ranges: {x: [-4, 4.0]}
"""
WORDS = [*"[]{}:,-&*!|>'\"#?%\n\t\0", "null", "1e999", "-1", "true", "!!set", "!!int", "2020-13-45"]


def case(key):
    net = Net(count=2)
    return model_bytes(CASES[key](net)), net.data


def outcome(model, recipe, data):
    try:
        read_model(Quantizer(model).quantize(recipe, data, check=False).to_bytes())
    except ptq.Error:
        return "error"
    return "result"


def table_places(model):
    """Positions outside the weights, where a change does more than change a value."""
    stored = {t.buffer for graph in read_model(model).subgraphs for t in graph.tensors if t.buffer}
    return range(len(model) - sum(buffer.nbytes for buffer in stored))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["cnn", "sparse", "WHILE", "GATHER:table", "CONCATENATION", "LSTM"]
)
def test_mutated_models(name):
    makers = {"cnn": lambda: small_cnn(count=2), "sparse": lambda: sparse_model(0.01)}
    model, data = makers.get(name, lambda: case(name))()
    rng, places, outcomes = random.Random(name), table_places(model), Counter()
    for _ in range(ROUNDS):
        mutant = bytearray(model)
        for at in rng.sample(places, rng.choice([1, 1, 2, 4])):
            mutant[at] = rng.choice([0, 1, 2, 3, 127, 255, mutant[at] ^ 1 << rng.randrange(8)])
        cut = rng.randrange(len(model)) if rng.random() < 0.05 else None
        # Few are static: each failure of the runtime costs a new process.
        [recipe] = rng.choices(RECIPES, [4, 4, 4, 1, 1, 1])
        outcomes[outcome(bytes(mutant[:cut]), recipe, data if recipe in RECIPES[3:] else None)] += 1
    assert outcomes.keys() == {"error", "result"}


@pytest.mark.slow
def test_mutated_recipes(tmp_path):
    model, data = small_cnn(count=2)
    texts = [RECIPE] * 10 + [path.read_text() for path in built_in("recipe").values()]
    rng, path, outcomes = random.Random(0), tmp_path / "recipe.yaml", Counter()
    for _ in range(2 * ROUNDS):
        text = rng.choice(texts)
        for _ in range(rng.choice([1, 1, 3])):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(WORDS) + text[at + rng.choice([0, 1, 5]) :]
        path.write_text(text)
        outcomes[outcome(model, path, data)] += 1
    assert outcomes.keys() == {"error", "result"}
