"""Variables and subgraphs compute in integers, unless rounding would spoil them."""

import numpy as np
import pytest

from ptq import Error, Quantizer
from ptq.formats import read_model
from ptq.graph import Form
from ptq.runtime.backends import open_backend, run_real
from ptq.targets import load_target, violations
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, operators, quantized, reasons
from tests.state.models import (
    ALL_INTEGER,
    ROW,
    WIDTH,
    Program,
    branch_then_loop,
    composite_called_twice,
    dense,
    ring_buffer,
)


def floats(result):
    return [t.name for op in operators(result) for t in op.operands + op.outputs if t.is_float]


def layer_types(result):
    return [str(op.outputs[0].dtype) for op in operators(result, "FULLY_CONNECTED")]


@pytest.mark.parametrize(
    ("recipe", "io", "least"), [("int8-static", "int8", 22), ("int16x8", "int16", 35)]
)
@pytest.mark.parametrize("build", ALL_INTEGER)
def test_no_float_is_left(build, recipe, io, least):
    model, data = build(Program())
    result = quantized(model, recipe, data, io=io, strict=True)
    assert floats(result) == []
    assert worst_snr(model, result.to_bytes(), data) > least
    planned = Quantizer(model).plan(recipe, io=io, strict=True)
    assert planned.operators == result.report.operators


@pytest.mark.parametrize("build", [ring_buffer, branch_then_loop, composite_called_twice])
def test_tflite_micro_runs_them_as_a_stream(build):
    pytest.importorskip("tflite_micro")
    model, data = build(Program())
    result = quantized(model, "int8-static", data, io="int8", target="tflite-micro")
    micro = open_backend("tflite-micro", read_model(result.to_bytes()))
    rows = (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
    found = np.stack([run_real(micro, 0, row)["y"] for row in rows])
    assert floats(result) == []
    assert snr(outputs(model, data)["y"], found) > 22


@pytest.mark.parametrize(
    "update",
    [
        lambda net, old, x: net.binary("ADD", old, x),
        lambda net, old, x: net.binary("SUB", net.binary("MUL", old, net.const([0.99])), x),
        lambda net, old, x: net.binary(
            "ADD", old, net.binary("DIV", net.binary("SUB", x, old), net.const([200]))
        ),
        lambda net, old, x: net.repeat(1, lambda n, a, b: [n.binary("ADD", a, b), b], old, x)[0],
    ],
    ids=["sum", "leaky sum", "average", "sum in a loop"],
)
def test_a_variable_that_adds_up_stays_float_between_integer_layers(update):
    net = Program(count=8)
    handle = net.variable("total", np.zeros(ROW))
    total = update(net, net.read(handle, *ROW), dense(net, net.input(*ROW)))
    net.assign(handle, total)
    model, data = net.done(y=dense(net, total), total=total)
    result = quantized(model, "int8-static", data)
    assert "adds up" in reasons(result)["READ_VARIABLE"]
    assert layer_types(result) == ["int8", "int8"]
    longer = {"x": np.tile(data["x"], (20, 1, 1))}
    assert snr(*(outputs(m, longer)["total"] for m in (model, result.to_bytes()))) > 25


def test_a_variable_that_soon_forgets_is_an_integer():
    net = Program()
    handle = net.variable("mean", np.zeros(ROW))
    old, x = net.read(handle, *ROW), dense(net, net.input(*ROW))
    new = net.binary("ADD", old, net.binary("MUL", net.binary("SUB", x, old), net.const([0.5])))
    net.assign(handle, new)
    model, data = net.done(y=dense(net, new))
    assert floats(result := quantized(model, "int8-static", data, io="int8")) == []
    assert worst_snr(model, result.to_bytes(), data) > 28


def test_a_variable_is_not_rounded_for_a_float_reader():
    net = Program()
    rows = net.window(net.variable("rows", np.zeros((2, WIDTH))), net.input(*ROW), 2)
    model, data = net.done(y=dense(net, rows), exact=net.op("SIN", [rows]))
    result = quantized(model, "int8-static", data)
    assert snr(*(outputs(m, data)["exact"] for m in (model, result.to_bytes()))) > 100


def test_a_branch_that_no_sample_takes_is_reported_and_stays_right():
    net = Program()
    [y] = net.branch(net.flag(share=1), dense, dense, net.input(*ROW))
    model, data = net.done(y=dense(net, y))
    result = quantized(model, "int8-static-accurate", data)
    assert [w for w in result.report.warnings if "never saw #0 IF" in w and "'graph2'" in w]
    assert layer_types(result) == ["int8", "int8", "float32"]
    assert worst_snr(model, result.to_bytes(), data | {"flag": ~data["flag"]}) > 15
    with pytest.raises(Error, match="never saw its subgraph run"):
        quantized(model, "int8-static", data, strict=True)


def test_a_slot_spends_no_levels_on_what_a_clamp_inside_discards():
    def clamped(net, x):
        return dense(net, net.op("RELU6", [x]))

    net = Program()
    x = net.dense(net.input(*ROW), weights=net.const(100 * np.eye(WIDTH)), bias=False)
    model, data = net.done(y=net.branch(net.flag(), clamped, clamped, x)[0])
    result = quantized(model, "int8-static", data, io="int8", target="tflite-micro")
    assert operators(result, "IF")[0].inputs[1].form.span == pytest.approx((0, 6), abs=0.01)


def test_a_branch_for_quiet_signals_gets_them_unrounded():
    def amplified(net, x):
        return net.dense(x, weights=net.const(200 * net.normal(WIDTH, WIDTH)))

    net = Program()
    flag = net.flag()
    levels = np.where(net.data["flag"], 1e-3, 1).astype(np.float32)[..., None]
    x = net.input(samples=levels * net.normal(net.count, *ROW))
    model, data = net.done(y=net.branch(flag, amplified, dense, x)[0])
    result = quantized(model, "int8-static", data)
    assert layer_types(result) == ["int8", "int8"]
    assert worst_snr(model, result.to_bytes(), data) > 30


def test_statistics_of_different_branches_merge():
    model, data = branch_then_loop(Program())
    halves = (data["flag"].ravel() == value for value in (True, False))
    parts = [
        Quantizer(model).calibrate("int8-static", {k: v[h] for k, v in data.items()})
        for h in halves
    ]
    merged = quantized(model, "int8-static", statistics=parts)
    assert merged.to_bytes() == quantized(model, "int8-static", data).to_bytes()


def test_what_ends_a_loop_is_not_rounded():
    def condition(net, time, x):
        return net.op("LESS", [time, net.const([1])], dtype="bool")

    def body(net, time, x):
        return [net.binary("ADD", time, net.const([0.33333])), net.op("TANH", [dense(net, x)])]

    net = Program()
    model, data = net.done(y=net.loop(condition, body, net.const([0]), net.input(*ROW))[1])
    result = quantized(model, "int8-static", data)
    assert "decides when #0 WHILE ends" in reasons(result)["ADD"]
    assert layer_types(result) == ["int8"]
    assert worst_snr(model, result.to_bytes(), data) > 25


def test_rules_reach_into_subgraphs_and_their_slots_follow():
    model, data = branch_then_loop(Program())
    rule = {"select": {"ops": "ADD"}, "mode": "float"}
    result = quantized(model, extended("int8-static", rule), data)
    assert operators(result, "WHILE")[0].outputs[1].is_float
    assert layer_types(result) == ["int8"] * 3
    assert worst_snr(model, result.to_bytes(), data) > 25


@pytest.mark.parametrize(
    ("build", "kind"), [(ring_buffer, "READ_VARIABLE"), (branch_then_loop, "WHILE")]
)
def test_the_oracle_refuses_bytes_that_change_their_meaning(build, kind):
    model, data = build(Program(count=4))
    result = read_model(quantized(model, "int8-static", data).to_bytes())
    tensor = next(op for op in result.operators if op.kind == kind).outputs[-1]
    tensor.form = Form.per_tensor(tensor.dtype, tensor.form.step, tensor.form.zero + 1)
    assert any("hold the same bytes" in each.why for each in violations(result, load_target(None)))
