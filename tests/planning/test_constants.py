"""Large constants that are no weights shrink, unless that would show in the result."""

import numpy as np
import pytest

from ptq.formats import read_model
from ptq.graph import Options
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import extended, quantized

SHAPE = 64, 64
POSITIONS = np.sin(np.arange(64)[:, None] * np.geomspace(1, 0.01, 64) + 1)
FUTURE = np.triu(np.ones(SHAPE), 1) > 0
DISTANCES = -np.abs(np.arange(64) - np.arange(64)[:, None]) * 0.7


def case(values, kind="ADD", then=lambda net, x: x):
    net = Net(count=8)
    x = net.dense(net.input(*SHAPE), 64)
    return net.bytes(y=then(net, net.binary(kind, x, net.const(values)))), net.data


def stored_as(result):
    """The type in which the file holds the constant."""
    tensors = read_model(result.to_bytes()).tensors
    [dtype] = {t.dtype for t in tensors if t.is_constant and t.name.startswith("const1")}
    return dtype


def normalized(net, x):
    keep = Options("ReducerOptions", keep_dims=True)
    power = net.op("MEAN", [net.binary("MUL", x, x), net.ints([1])], (64, 1), keep)
    return net.binary("MUL", x, net.op("RSQRT", [power]))


def floor(net, x):
    return net.op("FLOOR", [x])


@pytest.mark.parametrize(
    ("recipe", "dtype", "least"),
    [
        ("int8-dynamic", "int8", 38),
        ("int8-static", "int8", 34),
        ("int4-weight-only", "int8", 18),
        ("int16x8", "float16", 43),
        ("fp16", "float16", 70),
        (extended("int8-dynamic", target="gpu"), "float16", 38),
        (extended("int8-dynamic", target="tflite-micro"), "float32", 35),
        (extended("int8-dynamic", {"select": {"ops": "ADD"}, "mode": "float"}), "float32", 38),
    ],
)
def test_a_table_of_positions_shrinks_beside_float_operators(recipe, dtype, least):
    model, data = case(POSITIONS, then=normalized)
    result = quantized(model, recipe, data)
    assert stored_as(result) == dtype
    assert worst_snr(model, result.to_bytes(), data) > least


@pytest.mark.parametrize(
    ("values", "kind", "then", "dtype"),
    [
        (POSITIONS * np.geomspace(1, 100, 64), "MUL", None, "int8"),
        (np.exp(4 * POSITIONS), "DIV", None, "float16"),
        (1000 + POSITIONS, "SUB", None, "float32"),
        (POSITIONS, "ADD", floor, "float32"),
        (np.where(FUTURE, -1e9, 0), "ADD", Net.softmax, "int8"),
        (DISTANCES, "ADD", Net.softmax, "float16"),
        (np.where(FUTURE, -1e9, DISTANCES), "ADD", Net.softmax, "float32"),
        (np.where(FUTURE, -np.inf, 0), "ADD", Net.softmax, "float16"),
    ],
)
def test_a_constant_gets_the_narrowest_type_that_does_no_harm(values, kind, then, dtype):
    model, data = case(values, kind, then or (lambda net, x: x))
    result = quantized(model, "int8-weight-only")
    assert stored_as(result) == dtype
    assert ("stays float32" in str(result.report.notes)) == (dtype == "float32")
    only_layers = {"rules": [{"select": {"ops": "FULLY_CONNECTED"}, "mode": "weight_only"}]}
    before = worst_snr(model, quantized(model, only_layers).to_bytes(), data)
    assert worst_snr(model, result.to_bytes(), data) > before - 3


def test_a_constant_that_is_compared_shrinks_if_it_loses_nothing():
    thresholds = np.rint(3 * POSITIONS)

    def above(net, x):
        return net.op("CAST", [net.op("GREATER", [x, net.const([0])], dtype="bool")])

    model, data = case(thresholds, "SUB", above)
    result = quantized(model, extended("int8-dynamic", {"select": {"layer": 0}, "mode": "float"}))
    assert stored_as(result) == "int8"
    assert worst_snr(model, result.to_bytes(), data) > 200


@pytest.mark.parametrize("recipe", ["fp16", "int8-dynamic", "int8-static"])
def test_a_codebook_shrinks_for_its_lookup_and_its_distances(recipe):
    net = Net(count=8)
    codes = net.const(net.normal(128, 32))
    ids = net.input(samples=net.rng.integers(0, 128, (8, 4), np.int32), name="ids")
    rows = net.op("GATHER", [codes, ids], (4, 32), Options("GatherOptions"))
    gaps = net.op("SQUARED_DIFFERENCE", [net.input(1, 32), codes], (128, 32))
    model = net.bytes(rows=rows, gaps=gaps)
    result = quantized(model, recipe, net.data)
    assert len(result.to_bytes()) < (0.6 if recipe == "fp16" else 0.9) * len(model)
    assert worst_snr(model, result.to_bytes(), net.data) > 28


@pytest.mark.parametrize(
    ("recipe", "dtype", "least"), [("int8-dynamic", "int16", 36), ("fp16", "float32", 70)]
)
def test_a_table_far_from_zero_keeps_its_differences(recipe, dtype, least):
    net = Net(count=8)
    x = net.input(samples=1000 + net.normal(8, *SHAPE))
    model = net.bytes(
        y=net.dense(net.binary("ADD", net.op("NEG", [x]), net.const(1000 + net.normal(*SHAPE))))
    )
    result = quantized(model, recipe)
    assert stored_as(result) == dtype
    assert worst_snr(model, result.to_bytes(), net.data) > least
