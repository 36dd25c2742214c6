"""State that the caller feeds back, and the commands that follow streams, branches and loops."""

import json

import numpy as np
import pytest

from ptq import Error, Quantizer
from ptq.formats import model_bytes, read_model
from ptq.runtime.backends import open_backend, run_real
from tests.builder import Net
from tests.evaluation.pairs import command
from tests.judges import outputs, snr
from tests.runtime.segment_cases import state_tensor
from tests.shortcuts import extended, quantized, reasons
from tests.state.models import (
    ROW,
    Program,
    composite_with_weights,
    dense,
    recurrence,
    ring_buffer,
    weights_as_operands,
)

LOOPED = extended("int8-static", state={"last": "next"})


def looped(content, rows):
    """As firmware would: the output's bytes are copied to the input."""
    backend = open_backend("litert", model := read_model(content))
    [entry], found = model.entries, []
    last = entry.inputs["last"].form.encode(np.zeros(ROW, np.float32))
    for x in rows:
        results = backend.run(0, {"x": entry.inputs["x"].form.encode(x), "last": last})
        last = results["next"]
        found.append(entry.outputs["y"].form.decode(results["y"]))
    return np.stack(found)


@pytest.mark.parametrize("io", ["int8", "uint8", {"inputs": "int8"}, "float32"])
def test_named_state_has_one_form_and_is_checked_in_its_loop(io):
    model, data = recurrence(Program(), keeps=0.8)
    result = Quantizer(model).quantize(LOOPED | {"io": io}, {"x": data["x"]})
    [entry] = read_model(result.to_bytes()).entries
    assert entry.inputs["last"].form == entry.outputs["next"].form
    in_use = snr(looped(model, data["x"]), looped(result.to_bytes(), data["x"]))
    assert in_use > 28
    whole, held_out = (
        {e.name: e.snr_db for e in errors}["y"]
        for errors in (result.validate({"x": data["x"]}).outputs, result.report.error)
    )
    assert whole == pytest.approx(in_use, abs=0.1)
    assert result.report.checked_on == "held-out" and 25 < held_out < in_use + 0.1


def test_the_loop_replaces_the_state_in_the_data_and_is_saved(tmp_path):
    model, data = recurrence(Program())
    result = quantized(model, LOOPED, {"x": data["x"]}, io="int8")
    result.save_recipe(tmp_path / "saved.yaml")
    assert quantized(model, tmp_path / "saved.yaml", data).to_bytes() == result.to_bytes()


def test_state_that_adds_up_stays_float():
    model, data = recurrence(Program(), keeps=1)
    assert "adds up" in reasons(quantized(model, LOOPED, data))["ADD"]


def test_a_likely_pair_is_pointed_out():
    model, data = recurrence(Program())
    notes = " ".join(quantized(model, "int8-static", data, io="int8").report.notes)
    assert "state: {last: next}" in notes.replace("'", "")


@pytest.mark.parametrize(
    ("state", "message"),
    [({"lats": "next"}, "no input 'lats'.*last"), ({"last": "nxt"}, "no output 'nxt'")],
)
def test_wrong_names_are_refused_without_data(state, message):
    with pytest.raises(Error, match=message):
        Quantizer(recurrence(Program())[0]).plan(extended("int8-static", state=state))


def files(folder, model, result, data):
    (folder / "float.tflite").write_bytes(model)
    (folder / "result.tflite").write_bytes(result)
    np.savez(folder / "data.npz", **data)
    return folder / "float.tflite", folder / "result.tflite", "--data", folder / "data.npz"


def saved(folder, model, *arguments):
    assert command("run", model, *arguments, "-o", folder / "out.npz").exit_code == 0
    return dict(np.load(folder / "out.npz"))


def test_validate_and_run_close_the_loop(tmp_path):
    model, data = recurrence(Program())
    result = quantized(model, LOOPED, data, io="int8").to_bytes()
    paths = *files(tmp_path, model, result, {"x": data["x"]}), "--state", "last=next"
    want, got = (looped(each, data["x"]) for each in (model, result))
    np.testing.assert_allclose(saved(tmp_path, *paths[1:])["y"], got[:, 0], atol=1e-6)
    report = json.loads(command("validate", *paths, "--layers", "--json").stdout)
    [last] = [op for op in report["layers"]["operators"] if op["index"] == 3]
    assert last["accumulated_snr_db"] == pytest.approx(snr(want, got), abs=0.5)


def test_run_streams_unless_it_is_told_to_reset(tmp_path):
    model = model_bytes(state_tensor(net := Net(count=4)))
    _, *paths = files(tmp_path, model, model, net.data)
    alone = [
        run_real(open_backend("litert", read_model(model)), 0, {"x": x}) for x in net.data["x"]
    ]
    assert snr(outputs(model, net.data)["y"][:, 0], saved(tmp_path, *paths)["y"]) > 100
    assert snr([each["y"][0] for each in alone], saved(tmp_path, *paths, "--reset")["y"]) > 100


def test_run_saves_every_iteration_and_no_branch_that_is_not_taken(tmp_path):
    net = Program(count=4)
    flag = net.input(name="flag", samples=np.array([[True], [False], [True], [True]]))
    [x] = net.branch(flag, dense, dense, net.input(*ROW))
    model, data = net.done(y=net.repeat(3, lambda inner, x: [dense(inner, x)], x)[0])
    result = quantized(model, "int8-static", data, io="int8").to_bytes()
    found = saved(tmp_path, *files(tmp_path, model, result, data)[1:], "--intermediates")
    then, _, body = (op for op in read_model(result).operators if op.kind == "FULLY_CONNECTED")
    assert [len(found[f"op{then.number}/0/sample{n}"][0]) for n in range(4)] == [1, 0, 1, 1]
    assert (runs := found[f"op{body.number}/0"]).shape == (4, 3, *ROW)
    assert snr(found["y"], body.outputs[0].form.decode(runs[:, -1, 0])) > 35


@pytest.mark.parametrize("build", [ring_buffer, weights_as_operands, composite_with_weights])
def test_every_layer_is_measured_wherever_it_lies(build):
    model, data = build(Program(count=8))
    layers = quantized(model, "int8-static", data).validate(data, layers=True).layers
    wanted = {op.number for op in read_model(model).operators if op.kind == "FULLY_CONNECTED"}
    found = [op for op in layers.operators if op.type == "FULLY_CONNECTED"]
    assert {op.index for op in found} == wanted
    assert all(30 < op.own_snr_db < 50 and op.accumulated_snr_db > 22 for op in found)


def test_a_fault_inside_a_loop_is_found_there():
    net = Program(count=8)

    def body(inner, x):
        return [dense(inner, inner.dense(x, name="narrow"))]

    model, data = net.done(y=net.repeat(2, body, net.input(*ROW))[0])
    rule = {"select": {"name": "narrow"}, "weights": {"dtype": "int2"}}
    layers = (
        quantized(model, extended("int8-static", rule), data).validate(data, layers=True).layers
    )
    assert layers.operators[0].name == "narrow"
    assert layers.worst == [layers.operators[0].index]
