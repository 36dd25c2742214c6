"""Static LSTM and SVDF, judged as streams on the real runtimes."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.errors import RecipeError
from ptq.formats import read_model
from ptq.graph import DType, Form
from ptq.ops.recurrent import CELL, SEQUENCE_LSTM
from ptq.runtime.backends import backend_for, open_backend, run_real
from ptq.targets import load_target, violations
from tests.builder import Net
from tests.judges import snr
from tests.recurrent_layers import lstm, svdf
from tests.reference.trials import needs_micro
from tests.shortcuts import operators, quantized, reasons

SEQUENCE, ROWS = (2, 3, 16), (2, 16)


def built(layer, after=lambda net, y: y, **options):
    net = Net(count=8)
    y = layer(net, net.input(*(ROWS if layer is svdf else SEQUENCE)), **options)
    return net.bytes(y=after(net, y)), net.data


def stream(model, data, backend="litert"):
    runner = open_backend(backend, read_model(model), 1)
    return np.array([run_real(runner, 0, {"x": x})["y"] for x in data["x"]])


def stream_snr(model, result, data, backend="litert"):
    return snr(stream(model, data), stream(result.to_bytes(), data, backend))


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (lstm, {"time_major": True, "cell_clip": 0.5}),
        (lstm, {"variants": "cifg peepholes norm"}),
        (lstm, {"variants": "projection", "proj_clip": 0.4}),
        # The next layer discards values that the LSTM itself reads again.
        (lstm, {"after": lambda net, y: net.op("RELU", [y])}),
        # One gate's bias would leave its weights no levels.
        (lstm, {"biases": (np.eye(12)[0] * -1e9, 0, 0, 0), "cell_clip": 10}),
        # The join has negative values, which the SVDF's RELU would let through.
        (svdf, {"after": lambda net, y: net.op("MAXIMUM", [y, net.dense(y, 8)]), "bias": False}),
        # Full-scale time weights would overflow the sum.
        (svdf, {"rank": 4, "over_time": np.ones((32, 40))}),
    ],
)
def test_a_strict_recipe_makes_it_integer(layer, options):
    model, data = built(layer, **options)
    result = quantized(model, "int8-static", data, strict=True)
    assert stream_snr(model, result, data) > 30


@pytest.mark.parametrize(
    ("layer", "options", "why"),
    [
        (lstm, {"fused_activation_function": "RELU6"}, "no activation but TANH"),
        (lstm, {"variants": "peepholes projection"}, "misreads peepholes"),
        (svdf, {"activation": "NONE"}, "only with the activation RELU"),
    ],
)
def test_without_a_right_kernel_it_keeps_narrow_weights(layer, options, why):
    model, data = built(layer, **options)
    result = quantized(model, "int8-static")
    assert result.report.operators[0].got.startswith("dynamic")
    assert why in "".join(reasons(result).values())
    assert stream_snr(model, result, data) > 30


def test_state_that_the_caller_reads_stays_float():
    net = Net()
    y = lstm(net, net.input(*SEQUENCE))
    result = quantized(net.bytes(y=y, cell=net.operators[0].inputs[CELL]), "int8-static")
    assert "its state is also an input or output" in reasons(result)[SEQUENCE_LSTM]


def test_the_cell_is_measured_within_a_call():
    """It counts up to 12 and back, so that no call ends on a large value."""
    net = Net()
    ramp = np.repeat(np.float32([1, -1]), 12).reshape(1, 1, 24, 1)
    y = lstm(net, net.input(samples=ramp), units=1, biases=(20, 20, 0, 20))
    net.operators[0].inputs[3] = net.const([[7]])
    [op] = operators(quantized(net.bytes(y=y), "int8-static", net.data), SEQUENCE_LSTM)
    assert op.inputs[CELL].form.span[1] > 12


def test_statistics_that_know_nothing_of_the_layer_still_serve():
    model, data = built(lstm)
    statistics = Quantizer(model).calibrate("int16x8", data)
    result = quantized(model, "int8-static", statistics=statistics)
    assert "the statistics lack its ranges" in reasons(result)[SEQUENCE_LSTM]

    model, data = built(lstm, after=lambda net, y: net.dense(y, 4))
    statistics = Quantizer(model).calibrate("int16x8", data)
    result = quantized(model, "int8-static", statistics=statistics)
    assert any("coarsest scale for its cell" in note for note in result.report.notes)
    assert stream_snr(model, result, data) > 30


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize(
    ("layer", "options", "recipe", "floor"),
    [(lstm, {}, "int16x8", 39), (svdf, {"activation": "RELU6", "bias": False}, "int8-static", 32)],
)
def test_what_litert_lacks_is_checked_on_tflite_micro(layer, options, recipe, floor):
    model, data = built(layer, **options)
    result = Quantizer(model).quantize(recipe, data, target="tflite-micro", strict=True)
    found = stream_snr(model, result, data, "tflite-micro")
    assert found > floor
    assert result.validate(data).snr_db == pytest.approx(found, abs=0.01)
    assert result.report.checked_on == "held-out" and 25 < result.report.error[0].snr_db < found
    made = read_model(result.to_bytes())
    assert backend_for(made) == "tflite-micro"
    made.operators[0].kind = "TILE"  # Which TFLite Micro lacks.
    assert backend_for(made) == "numpy-micro"


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"variants": "cifg"}, "only the plain LSTM"),
        ({"fused_activation_function": "RELU"}, "TANH"),
    ],
)
def test_tflite_micro_refuses_variants_even_in_float(options, why):
    with pytest.raises(RecipeError, match=why):
        quantized(built(lstm, **options)[0], "int8-weight-only", target="tflite-micro")


def changed(form, dtype=None, factor=1, zero=None):
    return Form.per_tensor(
        dtype or form.dtype, form.step * factor, form.zero if zero is None else zero
    )


FAULTS = {
    lstm: [
        (lambda op: op.intermediates[4], {"factor": 2}, "intermediate 4 must have the output's"),
        (lambda op: op.inputs[18], {"zero": 99}, "hidden state must have the output's"),
        (lambda op: op.inputs[CELL], {"factor": 1.4}, "power of two"),
        (lambda op: op.inputs[CELL], {"factor": 128}, "power of two"),
        (lambda op: op.inputs[13], {"dtype": DType.INT64}, "bias is int64"),
        (lambda op: op.inputs[13], {"factor": 2}, "must have the scale"),
        (lambda op: op.inputs[6], {"zero": 3}, "zero point 0"),
    ],
    svdf: [
        (lambda op: op.outputs[0], {"zero": 0}, "no kernel applies its RELU"),
        (lambda op: op.inputs[4], {"dtype": DType.INT8}, "state must be int16"),
        (lambda op: op.inputs[3], {"factor": 2}, "must have the scale"),
    ],
}


@pytest.mark.parametrize("layer", FAULTS)
def test_the_oracle_finds_wrong_forms(layer):
    model, data = built(layer)
    content = quantized(model, "int8-static", data, io="int8").to_bytes()
    for pick, change, why in FAULTS[layer]:
        [op] = (faulty := read_model(content)).operators
        pick(op).form = changed(pick(op).form, **change)
        [found] = violations(faulty, load_target("litert"))
        assert why in found.why
        # TFLite Micro reads no intermediates.
        assert bool(violations(faulty, load_target("tflite-micro"))) != ("intermediate" in why)
