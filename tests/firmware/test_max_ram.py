"""`tune --max-ram`."""

import numpy as np
import pytest

from ptq import Error, Quantizer
from ptq.errors import CheckError
from tests.builder import Net
from tests.firmware.micro import needs_micro, runs_in


def funnel():
    """Only the first layer has activations large enough to matter."""
    net = Net(count=8)
    x = net.conv(net.input(1, 32, 32, 4), 2, stride=8)
    return Quantizer(net.bytes(y=net.dense(net.reshape(x, 1, 32), 4))), net.data


@pytest.mark.slow
@needs_micro
def test_only_what_has_room_is_widened(monkeypatch):
    monkeypatch.setattr("ptq.tuning.tuner.HEAVY_WORK", 0)  # One fold is quicker.
    quantizer, data = funnel()
    result = quantizer.tune(data, max_ram="7kB", io="int8", start="int16x8")
    assert result.report.target == "tflite-micro"
    assert result.report.operators[0].got.startswith("static int8")
    assert runs_in(result.to_bytes(), result.tuning.arena_bytes)
    start = next(point for point in result.tuning.points if point.is_start)
    assert result.tuning.arena_bytes <= 7000 < start.arena_bytes and not start.meets_goal


def test_a_bound_out_of_reach_names_the_peak_and_the_way_out(monkeypatch):
    monkeypatch.setattr("ptq.tuning.tuner.HEAVY_WORK", 0)
    quantizer, data = funnel()
    with pytest.raises(CheckError, match=r"leanest needs .* peak at .* Add --io int8"):
        quantizer.tune(data, max_ram=7000, min_snr=10)


def test_the_default_start_gives_up_steps_that_cost_ram(monkeypatch):
    monkeypatch.setattr("ptq.tuning.tuner.HEAVY_WORK", 0)
    net = Net(count=8)
    x = net.input(16, 32, samples=net.normal(8, 16, 32) * np.float32([50] + 31 * [1]))
    quantizer = Quantizer(net.bytes(y=net.dense(net.op("ABS", [x]), 4)))
    chip = {"target": "tflite-micro", "io": "int8"}
    plain = quantizer.quantize("int8-static", net.data, check=False, **chip)
    bound = plain.report.footprint.arena_bytes
    with pytest.raises(CheckError, match="the leanest needs"):
        quantizer.tune(net.data, max_ram=bound, start="int8-static-accurate", **chip)
    # Without `smooth`, the loud feature spoils the columns that depend little on it.
    with pytest.raises(CheckError, match="against its variation"):
        quantizer.tune(net.data, max_ram=bound, **chip)
    assert quantizer.tune(net.data, max_ram=bound, min_snr=10, **chip).tuning.arena_bytes <= bound


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "litert"}, "litert is no microcontroller"),
        ({"target": "ethos-u55"}, "Vela decides the arena"),
        ({"max_ram": "lots"}, "is not a size"),
        ({"max_size": 9, "min_snr": 9}, "exactly one goal"),
    ],
)
def test_bad_goals_are_refused(settings, message):
    quantizer, data = funnel()
    with pytest.raises(Error, match=message):
        quantizer.tune(data, **{"max_ram": 7000} | settings)
