"""Tensors without values, as constants, inputs, outputs and inside loops."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Options
from tests.evaluation.pairs import command, written
from tests.graph.native import unpacked
from tests.judges import outputs, snr
from tests.shortcuts import extended, quantized
from tests.state.models import Program

STEPS, WIDTH = 4, 32


def _joined(net, *parts, rows=None):
    shape = (rows or sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    options = Options("ConcatenationOptions")
    return net.op("CONCATENATION", parts, shape, options, dtype=parts[0].dtype)


def _no_rows(net, x):
    return net.op("SLICE", [x, net.ints([0, 0]), net.ints([0, WIDTH])], (0, WIDTH))


def scalar_shape(net, x):
    total = net.op("MEAN", [x, net.ints([0, 1])], (1, 1), Options("ReducerOptions", keep_dims=True))
    return {"y": net.dense(net.binary("ADD", x, net.reshape(total)))}


def constant(net, x):
    return {"y": net.dense(_joined(net, net.const(np.zeros((0, WIDTH))), x))}


def computed(net, x):
    nothing = net.binary("MUL", net.op("TANH", [_no_rows(net, x)]), net.const([2]))
    return {"y": net.dense(_joined(net, nothing, x))}


def through_a_layer(net, x):
    return {"y": net.dense(_joined(net, net.dense(_no_rows(net, x)), x))}


def as_input(net, x):
    return {"y": net.dense(_joined(net, net.input(0, WIDTH, name="past"), x))}


def as_output(net, x):
    return {"y": net.dense(x), "rest": _no_rows(net, x)}


def _selected(net, x):
    """The rows that a mask picks, which for some samples are none."""
    picks = np.arange(STEPS) < np.resize([0, 3, 2], (net.count, 1))
    places = net.op("WHERE", [net.input(name="picks", samples=picks)], (1, 1), dtype="int64")
    rows = net.dense(net.op("GATHER_ND", [x, places], (1, WIDTH)))
    for op in net.operators[-3:]:
        op.outputs[0].shape_signature = (-1, op.outputs[0].shape[1])
    return rows


def in_some_samples(net, x):
    both = _joined(net, _selected(net, x), x)
    both.shape_signature = (-1, WIDTH)
    return {"y": net.op("MEAN", [both, net.ints([0])], (WIDTH,), Options("ReducerOptions"))}


def as_output_of_some_samples(net, x):
    return {"y": net.dense(x), "rest": _selected(net, x)}


def sequence_in_loop(net, x):
    """As TensorFlow's converter writes each step of an LSTM into its sequence of results."""

    def body(net, step, results):
        def rows(first, count):
            ends = _joined(net, first, net.ints([0])), _joined(net, count, net.ints([WIDTH]))
            part = net.op("SLICE", [results, *ends], (1, WIDTH))
            part.shape_signature = (-1, WIDTH)
            return part

        after = net.op("ADD", [step, net.ints([1])], options=Options("AddOptions"), dtype="int32")
        row = net.op("GATHER", [results, step], (1, WIDTH), Options("GatherOptions"))
        new = net.op("TANH", [net.dense(row)])
        parts = rows(net.ints([0]), step), new, rows(after, net.ints([-1]))
        return [after, _joined(net, *parts, rows=STEPS)]

    def condition(net, step, results):
        return net.op("LESS", [step, net.ints([STEPS])], dtype="bool")

    return {"y": net.dense(net.loop(condition, body, net.ints([0]), x)[1])}


CASES = [scalar_shape, constant, computed, through_a_layer, as_input, as_output, sequence_in_loop]
CASES += [in_some_samples, as_output_of_some_samples]


def built(case):
    net = Program(count=8)
    signature = net.signature(**case(net, net.dense(net.input(STEPS, WIDTH))))
    return model_bytes(Model([signature.subgraph, *net.graphs[1:]], [signature])), net.data


def first_output(model, data):
    """LiteRT's signature runner cannot return an empty output, so the model loses those."""
    graph = read_model(model)
    graph.signatures[0].outputs.pop("rest", None)
    return outputs(model_bytes(graph), data)["y"]


def empty_constants(content):
    """For each operand that nothing computes or feeds, whether runtimes see a constant."""
    model = unpacked(content)
    return [
        model.buffers[tensor.buffer].data is not None
        for graph in model.subgraphs
        for index, tensor in enumerate(graph.tensors)
        if 0 in tensor.shape
        if index not in [*graph.inputs, *(i for op in graph.operators for i in op.outputs)]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "recipe",
    [
        "int8-static",
        "int8-static-accurate",
        "int8-dynamic",
        extended("int16x8", {"activations": {"range": "percentile"}}),
        extended("int8-static", {"activations": {"range": "entropy"}}, io="int8"),
        extended("int8-dynamic", {"weights": {"rounding": "gptq", "sequential": True}}),
    ],
    ids=["static", "accurate", "dynamic", "int16", "integer_ends", "sequential"],
)
def test_a_model_with_an_empty_tensor_is_quantized_and_checked(case, recipe):
    model, data = built(case)
    result = Quantizer(model).quantize(recipe, data)
    layers = [op for op in result.report.operators if op.type == "FULLY_CONNECTED"]
    assert all(op.got.startswith(("static", "dynamic")) for op in layers)
    assert result.report.warnings == []
    assert snr(first_output(model, data), first_output(result.to_bytes(), data)) > 20
    assert empty_constants(result.to_bytes()) == [True] * len(empty_constants(model))


def test_a_tensor_that_no_sample_filled_is_not_given_a_scale():
    model, data = built(in_some_samples)
    result = quantized(model, "int8-static", data | {"picks": np.zeros_like(data["picks"])})
    assert "empty in every sample" in result.report.warnings[0]
    assert result.report.operators[0].got.startswith("static")
    assert snr(first_output(model, data), first_output(result.to_bytes(), data)) > 30


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_command_looks_inside_it(case, tmp_path):
    model, data = built(case)
    pair = written(tmp_path, model, quantized(model, "int8-static", data).to_bytes(), data)
    out, given = tmp_path / "out.npz", ("--data", pair.data)
    for arguments in (
        ("validate", pair.original, pair.quantized, *given, "--layers"),
        ("tune", pair.original, *given, "--min-snr", 45, "-o", tmp_path / "tuned.tflite"),
        ("run", pair.quantized, *given, "--intermediates", "--backend", "numpy", "-o", out),
        ("run", pair.quantized, *given, "--intermediates", "-o", out),
    ):
        done = command(*arguments)
        assert done.exit_code == 0, done.output
    want = first_output(model, data)
    assert snr(want, np.load(out)["y"].reshape(want.shape)) > 25
