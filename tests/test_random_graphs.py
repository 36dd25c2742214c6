"""Any graph, recipe and target give a result that is near float, or a ptq.Error.

`PTQ_SEEDS=500 pytest tests/test_random_graphs.py` searches further than the default.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from importlib.util import find_spec
from multiprocessing import get_context

import pytest

import ptq
from ptq.formats import read_model
from tests.judges import worst_snr
from tests.random_graphs import random_graph
from tests.shortcuts import quantized

SEEDS = range(max(25, int(os.environ.get("PTQ_SEEDS", 0))))
STEPS = ["balance", "equalize", "pool_as_mean", "smooth"]
TARGETS = ["tflite-micro", "ethos-u", "tvm"]

# By recipe and io: the least SNR of any graph, which finds a wrong result, and of the median
# graph, which finds a slightly worse one.
FLOORS = {
    ("fp16", None): (58, 68),
    ("int8-weight-only", None): (24, 38),
    ("int8-dynamic", None): (22, 35),
    ("int4-dynamic", None): (4, 16),
    ("int8-static", None): (17, 29),
    ("int8-static", "int8"): (17, 29),
    ("int16x8", None): (18, 38),
    ("int8-static-accurate", None): (18, 31),
    ("int16x8-accurate", "int16"): (23, 42),
    ("int4-static", "uint8"): (10, 21),
}
MODES = list(FLOORS)
STATIC_MODES = MODES[4:]


@cache
def _child():
    return ProcessPoolExecutor(1, get_context("spawn"))


@pytest.fixture(scope="module", autouse=True)
def _end_child():
    yield
    _child().shutdown()
    _child.cache_clear()


def snr_on_litert(seed, result):
    """Measured in a child process, which a bad model may abort. NaN passes no floor."""
    model, data = random_graph(seed)
    try:
        return _child().submit(worst_snr, model, result.to_bytes(), data).result()
    except BrokenProcessPool:
        _child.cache_clear()
        pytest.fail("LiteRT died on the result")


def result_of(seed, recipe, **settings):
    model, data = random_graph(seed)
    return quantized(model, recipe, data, **settings)


@cache
def measured(seed, recipe, io):
    return snr_on_litert(seed, result_of(seed, recipe, io=io))


@cache
def prepared(seed, step):
    return result_of(seed, {"prepare": [step]})


def kinds_in(seed):
    return {op.kind for op in read_model(random_graph(seed)[0]).operators}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "io"), MODES)
@pytest.mark.parametrize("seed", SEEDS)
def test_litert_takes_every_graph(seed, recipe, io):
    assert measured(seed, recipe, io) > FLOORS[recipe, io][0]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "io"), MODES)
def test_the_median_graph_loses_little(recipe, io):
    figures = sorted(measured(seed, recipe, io) for seed in SEEDS)
    assert figures[len(figures) // 2] > FLOORS[recipe, io][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "target", "recipe", "io"),
    [
        # The modes take turns, since all of them on all targets would take minutes.
        (seed, target, *mode)
        for seed in SEEDS
        for turn, target in enumerate(TARGETS, seed)
        for mode in dict.fromkeys(m[turn % len(m)] for m in (MODES, STATIC_MODES))
    ],
)
def test_other_targets_give_a_good_result_or_refuse(seed, target, recipe, io):
    try:
        result = result_of(seed, recipe, io=io, target=target)
    except ptq.Error as error:
        assert target in str(error)
        return
    least = FLOORS[recipe, io][0]
    if target == "ethos-u":  # It has no float, so what leaves activations alone gets int8.
        least = min(least, FLOORS["int8-static", None][0])
    assert snr_on_litert(seed, result) > least
    if target == "tflite-micro" and find_spec("tflite_micro"):
        on_micro = result.validate(random_graph(seed)[1], backend="tflite-micro")
        assert all(output.snr_db > least for output in on_micro.outputs)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_takes_most_graphs(target):
    def is_taken(seed):
        try:
            ptq.Quantizer(random_graph(seed)[0]).plan("int8-static", target=target)
        except ptq.Error:
            return False
        return True

    assert sum(map(is_taken, SEEDS)) > 0.7 * len(SEEDS)


def test_a_step_adds_no_operator_that_the_target_lacks(tmp_path):
    (target := tmp_path / "chip.yaml").write_text(
        "extends: litert\nkernels: [{ops: MEAN, runs: false}]"
    )
    seeds = [s for s in SEEDS if prepared(s, "pool_as_mean").report.notes]
    seeds = [s for s in seeds if "MEAN" not in kinds_in(s)]
    assert seeds
    for seed in seeds:
        result = result_of(seed, "int8-static-accurate", target=target)
        assert snr_on_litert(seed, result) > FLOORS["int8-static-accurate", None][0]


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_keeps_the_float_function(seed, step):
    assert snr_on_litert(seed, prepared(seed, step)) > 110


@pytest.mark.parametrize("step", STEPS)
def test_each_step_acts_on_some_graphs(step):
    notes = [note for seed in SEEDS for note in prepared(seed, step).report.notes]
    assert sum(note.startswith(step) for note in notes) >= 2


def test_the_graphs_have_the_hard_shapes():
    models = [read_model(random_graph(seed)[0]) for seed in SEEDS]
    operators = [op for model in models for op in model.operators]
    assert {op.kind for op in operators} >= {
        *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
        *("ADD", "MUL", "AVERAGE_POOL_2D", "MEAN", "TRANSPOSE", "CONCATENATION", "SPLIT"),
    }
    assert any(op.kind == "PRELU" and op.inputs[0] is op.inputs[1] for op in operators)
    weights = [op.inputs[1] for op in operators if op.kind == "FULLY_CONNECTED"]
    assert len(set(weights)) < len(weights)
    assert any(len(model.subgraphs[0].outputs) > 2 for model in models)
