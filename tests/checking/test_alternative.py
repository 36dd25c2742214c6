"""The summary names `int8-dynamic` if it proves more exact and no slower."""

import pytest

from ptq import Quantizer
from ptq.evaluation.timing import Timing
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import quantized


def tokens_of_unlike_size():
    net = Net(count=16)
    x = net.input(
        samples=net.normal(16, 16, 128) * net.rng.uniform(0.5, 2, (16, 16, 1)).astype("f") ** 2
    )
    return net.bytes(y=net.dense(net.dense(x, 128, "RELU"), 128)), net.data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings", "ratio", "is_named"),
    [
        ("int8-static", {}, 0.9, True),
        ("int8-static", {}, 1.3, False),
        ("int8-static", {"io": "int8"}, 0.9, False),
        ("int16x8", {}, 0.9, False),
    ],
)
def test_it_is_named_only_if_it_is_better(recipe, settings, ratio, is_named, monkeypatch):
    timing = Timing(ms=ratio, float_ms=1, time_ratio=ratio)
    monkeypatch.setattr("ptq.tuning.alternative.timed", lambda *_, **__: timing)
    monkeypatch.setattr("ptq.tuning.alternative.NOTICEABLE_MS", 0)
    model, data = tokens_of_unlike_size()
    report = Quantizer(model).quantize(recipe, data, **settings).report
    assert ("int8-dynamic would be more exact" in str(report)) == is_named
    if is_named:
        dynamic = quantized(model, "int8-dynamic").to_bytes()
        found = report.timing.alternative
        assert found.bytes == len(dynamic)
        assert found.snr_db == pytest.approx(worst_snr(model, dynamic, data), abs=1)
