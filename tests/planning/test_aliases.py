"""Tensors that must share a form get one, in all signatures."""

from dataclasses import replace

import pytest

from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Options
from tests.builder import Net
from tests.judges import worst_snr
from tests.shortcuts import kinds, quantized


def with_cache(name_out, update=lambda net, rows: rows):
    """`prefill` and `decode` write rows of different sizes into one cache."""
    signatures, data, weights = [], {}, Net().weights(16, 16)
    for key, tokens, gain in (("prefill", 4, 5), ("decode", 1, 1)):
        net = Net(seed=tokens)
        x = net.input(name=f"{key}_x", samples=gain * net.normal(32, tokens, 16))
        old = net.input(name="cache", samples=Net().normal(32, 8, 16))
        rows = update(net, net.dense(x, weights=replace(weights)))
        new = net.op("DYNAMIC_UPDATE_SLICE", [old, rows, net.ints([2, 0])])
        signatures.append(net.signature(key, **{f"{key}_y": net.dense(new), name_out: new}))
        data |= net.data
    return model_bytes(Model([each.subgraph for each in signatures], signatures)), data


@pytest.mark.parametrize("name_out", ["cache", "output_1"])
@pytest.mark.parametrize(
    ("recipe", "io", "least"),
    [
        ("int8-static", "int8", 22),
        ("int8-static", "uint8", 22),
        ("int16x8", "int16", 40),
        ("int8-dynamic", "int8", 22),
    ],
)
def test_state_has_one_form_wherever_it_leaves_or_enters(recipe, io, least, name_out):
    model, data = with_cache(name_out)
    content = quantized(model, recipe, data, io=io).to_bytes()
    entries = read_model(content).entries
    assert len({t.form for e in entries for t in (e.inputs["cache"], e.outputs[name_out])}) == 1
    assert worst_snr(model, content, data) > least


def test_state_is_not_converted_on_its_way_through():
    model, data = with_cache("cache")
    assert "QUANTIZE" not in kinds(quantized(model, "int8-static", data, io="int8"))


def test_state_from_a_fixed_scale_is_converted_to_that_of_its_input():
    net = Net()
    model = net.bytes(state=net.op("TANH", [net.dense(net.input(1, 32, name="state"))]))
    content = quantized(model, "int8-static", net.data, io="int8").to_bytes()
    [entry] = read_model(content).entries
    assert entry.inputs["state"].form == entry.outputs["state"].form
    assert worst_snr(model, content, net.data) > 30


def test_a_part_of_a_join_keeps_a_finer_form_for_its_other_readers():
    net = Net()
    small, large = (
        net.dense(net.input(2, 32)),
        net.input(name="z", samples=5 * net.normal(32, 2, 32)),
    )
    joined = net.op("CONCATENATION", [small, large], (4, 32), Options("ConcatenationOptions"))
    result = quantized(net.bytes(y=joined, w=net.dense(small)), "int8-static", net.data, io="int8")
    assert kinds(result).count("QUANTIZE") == 1
