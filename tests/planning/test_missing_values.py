"""NaN that a model discards is no error, and sets no range. NaN that it gives is refused."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.errors import DataError
from ptq.graph import Options
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import operators, quantized

SHAPE = 4, 64


def compare(net, kind, a, b):
    return net.op(kind, [a, b], dtype="bool")


def where(net, condition, x):
    return net.op("SELECT_V2", [condition, x, net.const([0])], x.shape)


def with_gaps(net, mark=np.nan):
    values = net.normal(net.count, *SHAPE)
    values[net.rng.random(values.shape) < 0.1] = mark
    return net.input(samples=values)


def standardized_then_imputed(net):
    x = net.binary("MUL", net.binary("SUB", with_gaps(net), net.const([0.1])), net.const([2]))
    return where(net, compare(net, "EQUAL", x, x), x)


def only_finite(net, mark=np.inf):
    x = with_gaps(net, mark)
    return where(net, compare(net, "LESS", net.op("ABS", [x]), net.const([np.inf])), x)


def masked_by_another_input(net):
    x = with_gaps(net)
    return where(net, net.input(samples=~np.isnan(net.data["x"]), name="known"), x)


def guarded(kind):
    def build(net):
        x = net.input(*SHAPE)
        return where(net, compare(net, "GREATER", x, net.const([0])), net.op(kind, [x]))

    return build


def empty_groups(net):
    counts = net.rng.integers(0, 3, (net.count, 4, 1)).astype(np.float32)
    total = net.input(samples=counts * net.normal(net.count, *SHAPE))
    count = net.input(samples=counts, name="count")
    mean = net.dense(net.binary("DIV", total, count), 64)
    return where(net, compare(net, "GREATER", count, net.const([0.5])), mean)


def found_after_a_layer(net):
    values = net.normal(net.count, *SHAPE)
    values[:, 1] = np.nan
    x = net.input(samples=values)
    y = net.dense(x, 64, weights=net.const(np.eye(64)))
    return where(net, net.op("LOGICAL_OR", [compare(net, "EQUAL", y, y)] * 2, dtype="bool"), y)


def case(build):
    net = Net(count=16)
    return net.bytes(y=net.dense(build(net), 96, name="last")), net.data


@pytest.mark.parametrize(
    "build",
    [
        standardized_then_imputed,
        only_finite,
        lambda net: only_finite(net, np.nan),
        masked_by_another_input,
        guarded("LOG"),
        guarded("SQRT"),
        empty_groups,
        found_after_a_layer,
    ],
)
def test_nan_that_the_model_discards_is_left_out_of_the_ranges(build):
    model, data = case(build)
    result = quantized(model, "int8-static", data)
    assert operators(result, "FULLY_CONNECTED")[-1].outputs[0].dtype == "int8"
    assert worst_snr(model, result.to_bytes(), data) > 30


@pytest.mark.slow
def test_learned_rounding_and_the_check_take_missing_values():
    model, data = case(empty_groups)
    result = Quantizer(model).quantize("int8-static-accurate", data)
    assert not result.report.repairs
    assert worst_snr(model, result.to_bytes(), data) > 30


def test_an_input_with_missing_values_stays_float():
    model, data = case(masked_by_another_input)
    result = quantized(model, "int8-static", data, io="int8")
    assert "Left in float32" in str(result.report)
    assert worst_snr(model, result.to_bytes(), data) > 30


def test_a_guarded_division_survives_a_zero_that_no_sample_had():
    def build(net):
        count = net.input(samples=1 + net.rng.random((net.count, *SHAPE), np.float32), name="n")
        mean = net.binary("DIV", net.input(*SHAPE), count)
        return where(net, compare(net, "GREATER", count, net.const([0.5])), mean)

    model, data = case(build)
    result = quantized(model, "int8-static", data, target="tflite-micro")
    data["n"][:, 0] = 0
    assert worst_snr(model, result.to_bytes(), data) > 28


def test_nan_that_a_guard_lets_through_is_refused():
    def build(net):
        x = net.input(*SHAPE)
        return where(net, compare(net, "LESS", x, net.const([0])), net.op("SQRT", [x]))

    model, data = case(build)
    with pytest.raises(DataError, match="gives NaN on sample 0"):
        quantized(model, "int8-static", data)


def test_nan_in_an_input_that_also_bypasses_its_guard_is_refused():
    def build(net):
        x = with_gaps(net)
        parts = [where(net, compare(net, "EQUAL", x, x), x), x]
        return net.op("CONCATENATION", parts, (8, 64), Options("ConcatenationOptions"))

    model, data = case(build)
    with pytest.raises(DataError, match=r"'x' of sample 0 .*holds NaN"):
        quantized(model, "int8-static", data)
