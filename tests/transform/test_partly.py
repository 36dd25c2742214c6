"""Files that are partly quantized, or that training left with scales of their own."""

from dataclasses import replace

import numpy as np
import pytest

import ptq
from ptq import Quantizer
from ptq.formats import read_model
from ptq.graph import DType, Form, Options, Tensor
from ptq.ops import CONVERSIONS, precision_of
from ptq.reference import Interpreter
from tests.builder import Net
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, kinds, operators, quantized, reasons

LAYER, WIDE, POSITIVE = "FULLY_CONNECTED", (0.035, 3), (0.02, -128)


def to_integers(net, x, step, zero=0, dtype="int8"):
    integers = net.op("QUANTIZE", [x], dtype=dtype)
    integers.form = Form.per_tensor(DType(dtype), step, zero)
    return integers


def to_floats(net, x):
    return net.op("DEQUANTIZE", [x], version=2)


def pair(net, x, *form):
    return to_floats(net, to_integers(net, x, *form))


def fake(net, x, low, high, bits=8, narrow=False):
    options = Options("FakeQuantOptions", min=low, max=high, num_bits=bits, narrow_range=narrow)
    return net.op("FAKE_QUANT", [x], options=options)


def stored(net, *shape, axis=0):
    """int8 weights that leave some of their range unused, so that new scales would differ."""
    real = net.weights(*shape, axis=axis or 0).stored()
    others = tuple(each for each in range(len(shape)) if each != axis)
    form = Form(DType.INT8, np.abs(real).max(others).reshape(-1) / 100, axis=axis)
    return Tensor.constant("stored", form.encode(real), form)


def same_integers(op, weights):
    found = op.inputs[1] if op.inputs[1].is_constant else op.inputs[1].producer.operands[0]
    return np.array_equal(found.stored(), weights.stored()) and np.all(
        found.form.scale == weights.form.scale
    )


def prequantized():
    """Its pairs clamp, and sit beside moves, a RELU and a join. No operator follows SOFTMAX."""
    net = Net(count=8)
    x = net.reshape(pair(net, net.input(2, 4, 8), 0.01, 131, "uint8"), 2, 32)
    a = pair(net, net.op("RELU", [net.dense(x)]), *POSITIVE)
    b = net.reshape(net.dense(x), 2, 32)
    options = Options("ConcatenationOptions", axis=1)
    joined = pair(net, net.op("CONCATENATION", [a, b], (2, 64), options), *POSITIVE)
    return net.bytes(y=net.softmax(pair(net, net.dense(joined, 4), *WIDE))), net.data


TRAINED, DATA = prequantized()


@pytest.mark.parametrize("recipe", ["int8-static", "int16x8"])
def test_pairs_give_their_scales_and_go(recipe):
    result = quantized(TRAINED, recipe)
    found = kinds(result)
    assert result.to_bytes() == quantized(TRAINED, recipe, DATA).to_bytes()
    assert found[0] == "QUANTIZE" and found[-1] == "DEQUANTIZE" and "RELU" not in found
    # Only SOFTMAX has a result that the model does not round.
    assert sum(kind in CONVERSIONS for kind in found) == 2 + (recipe == "int16x8")
    assert [op.outputs[0].form for op in operators(result, LAYER)] == [
        Form.per_tensor(DType.INT8, *form) for form in (POSITIVE, POSITIVE, WIDE)
    ]
    assert worst_snr(TRAINED, result.to_bytes(), DATA) > 35


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u"])
def test_trained_model_needs_no_conversion_with_integer_ends(target):
    result = quantized(TRAINED, "int8-static", io="int8", target=target, strict=True)
    assert not set(kinds(result)) & set(CONVERSIONS)
    assert worst_snr(TRAINED, result.to_bytes(), DATA) > 35


@pytest.mark.parametrize(
    "recipe", ["fp16", "int8-dynamic", extended("int16x8", strict=True)], ids=str
)
def test_other_modes_keep_the_clamps(recipe):
    assert worst_snr(TRAINED, quantized(TRAINED, recipe).to_bytes(), DATA) > 35


def test_outputs_keep_their_names_where_conversions_fall_away():
    net = Net(count=4)
    x = pair(net, net.input(2, 32), *WIDE)
    raw = to_integers(net, net.dense(x), *WIDE)
    ends = {"echo": x, "raw": raw, "y": to_floats(net, raw)}
    model = net.bytes(**ends)
    for io, said in [(None, "float32 and int8"), ("int8", "int8"), ("uint8", "uint8")]:
        result = quantized(model, "int8-static", io=io)
        [graph] = read_model(result.to_bytes()).subgraphs
        assert [t.name for t in graph.inputs + graph.outputs] == [
            t.name for t in (net.inputs["x"], *ends.values())
        ]
        assert (
            result.report.outputs == said == " and ".join(sorted({t.dtype for t in graph.outputs}))
        )
        assert worst_snr(model, result.to_bytes(), net.data) > 35


@pytest.mark.parametrize(
    ("low", "high", "bits", "narrow"),
    [(-1, 2, 8, False), (0, 2, 4, False), (-1, 1, 3, True), (0, 2, 8, True), (-0.5, 2, 16, False)],
)
def test_fake_quant_of_any_width(low, high, bits, narrow):
    net = Net(count=4)
    x = fake(net, net.input(2, 32), low, high, bits, narrow)
    weights = fake(net, net.weights(16, 32), -0.4, 0.4, min(bits, 8), narrow=narrow)
    model = net.bytes(y=fake(net, net.dense(x, weights=weights), low, high, bits, narrow))
    reference = Interpreter(read_model(model))
    want = np.stack([reference.run(0, {"x": x})["y"] for x in net.data["x"]])
    assert narrow or snr(outputs(model, net.data)["y"], want) > 90
    for recipe in ("int8-static", "int8-weight-only"):
        result = quantized(model, recipe)
        assert "FAKE_QUANT" not in kinds(result) and "keep their scales" in str(result.report)
        assert snr(want, outputs(result.to_bytes(), net.data)["y"]) > (45 if bits > 4 else 15)


def test_layers_without_a_scale_stay_dynamic_until_there_is_data():
    net = Net(count=4)
    x = pair(net, net.dense(pair(net, net.input(2, 32), *WIDE)), *POSITIVE)
    model = net.bytes(y=net.dense(x, 4))
    result = quantized(model, "int8-static")
    assert [precision_of(op).mode for op in operators(result, LAYER)] == ["static", "dynamic"]
    assert "--data" in reasons(result)[LAYER]
    assert not reasons(quantized(model, "int8-static", net.data))
    with pytest.raises(ptq.Error, match="--data"):
        quantized(model, "int8-static", strict=True)


@pytest.mark.parametrize("target", ["litert", "ethos-u"])
def test_weights_keep_their_scales_for_each_channel_through_moves_and_passes(target):
    net = Net(count=4)
    old = stored(net, 32, 16, axis=1)
    faint = old.stored() * (np.arange(32) < 16)[:, None] + (np.arange(32) >= 16)[:, None]
    old = Tensor.constant("faint", faint.astype(np.int8), old.form)
    weights = net.op("TRANSPOSE", [to_floats(net, old), net.ints([1, 0])], (16, 32))
    model = net.bytes(
        y=pair(net, net.dense(pair(net, net.input(2, 32), *WIDE), weights=weights), *WIDE)
    )
    result = quantized(model, "int8-static-accurate", target=target)
    [layer] = operators(result, LAYER)
    assert same_integers(layer, Tensor.constant("", old.stored().T, replace(old.form, axis=0)))
    assert len(kinds(result)) == (3 if target == "litert" else 1)


def test_weights_with_a_zero_point_that_does_not_fit_are_rounded_anew():
    net = Net(count=4)
    model = net.bytes(
        y=net.dense(net.input(2, 32), weights=fake(net, net.weights(16, 32), -0.1, 0.4))
    )
    result = quantized(model, "int8-dynamic")
    assert "a second time" in str(result.report)
    assert worst_snr(model, result.to_bytes(), net.data) > 38


@pytest.mark.parametrize(
    ("recipe", "target", "mode"),
    [
        ("fp16", "litert", "dynamic"),
        ("int8-static-accurate", "litert", "static"),
        ("int8-weight-only", "tflite-micro", "weight_only"),
    ],
)
def test_hybrid_layer_keeps_its_integers(recipe, target, mode):
    net = Net(count=4)
    old = stored(net, 32, 32, axis=None)
    model = net.bytes(y=net.dense(net.dense(net.dense(net.input(2, 32), weights=old)), 8))
    recipe = extended(recipe, {"select": {"index": 0}, "weights": {"range": "mse"}})
    result = quantized(model, recipe, net.data, target=target)
    hybrid, *others = operators(result, LAYER)
    assert precision_of(hybrid).mode == mode and same_integers(hybrid, old)
    assert all(precision_of(op).weights for op in others)
    assert worst_snr(model, result.to_bytes(), net.data) > 18


def test_hybrid_layer_stays_where_no_static_kernel_takes_its_integers():
    net = Net(count=4)
    old = stored(net, 32, 16, axis=1)
    x = net.op(
        "BATCH_MATMUL", [net.dense(net.input(2, 32)), old], (2, 16), Options("BatchMatMulOptions")
    )
    model = net.bytes(y=x)
    [op] = operators(quantized(model, "int8-static", net.data), "BATCH_MATMUL")
    assert precision_of(op).mode == "dynamic" and same_integers(op, old)


def middle():
    net = Net(count=8)
    old = stored(net, 32, 32, axis=None)
    x = to_integers(net, net.dense(net.input(2, 32), activation="RELU"), *POSITIVE)
    x = net.dense(x, weights=old, bias=False)
    x.form = Form.per_tensor(DType.INT8, *WIDE)
    return net.bytes(y=net.dense(to_floats(net, x))), net.data, old


def test_integer_layer_is_kept_and_joins_its_neighbours():
    model, data, old = middle()
    result = quantized(model, "int8-static", data, io="int8")
    assert kinds(result) == [LAYER] * 3 and same_integers(operators(result)[1], old)
    assert "kept: #2 FULLY_CONNECTED" in str(result.report)
    assert [op.got for op in result.report.operators][1] == "static int8, int8 weights per tensor"
    assert worst_snr(model, result.to_bytes(), data) > 28


@pytest.mark.parametrize("recipe", ["int8-dynamic", "fp16", "int16x8"])
def test_nothing_left_is_refused_by_plan_and_apply(recipe):
    model, data, _ = middle()
    done = quantized(model, recipe, data).to_bytes()
    for attempt in (Quantizer.plan, Quantizer.quantize):
        with pytest.raises(ptq.Error, match="already quantized"):
            attempt(Quantizer(done), recipe)


def test_table_that_a_kept_layer_reads_is_not_stored_again():
    net = Net(count=4)
    table, ids = net.weights(16, 32), net.input(samples=net.rng.integers(0, 16, (4, 2), np.int32))
    rows = net.op("GATHER", [table, ids], (2, 32), Options("GatherOptions"))
    done = quantized(net.bytes(y=net.dense(rows, weights=table)), "int8-static", net.data)
    with pytest.raises(ptq.Error, match="nothing left"):
        Quantizer(done.to_bytes()).plan("int8-static")


def narrow():
    net = Net(count=8)
    x = fake(net, net.input(2, 32), 0, 1, narrow=True)
    x = net.dense(x, weights=fake(net, net.weights(16, 32), -0.2, 0.2, narrow=True))
    return net.bytes(y=fake(net, x, 0, 1)), net.data


@pytest.mark.parametrize(
    "case", [(TRAINED, DATA), middle()[:2], narrow()], ids=["pairs", "int8", "narrow"]
)
def test_the_originals_own_rounding_is_no_error(case):
    model, data = case
    found = Quantizer(model).quantize("int8-static", data).validate(data, layers=True)
    assert found.snr_db > 28 and not found.warnings and not found.layers.rules
    assert min(op.own_snr_db for op in found.layers.operators) > 30


def test_blocks_stay_dynamic_unless_the_recipe_is_strict():
    net = Net(count=4)
    model = net.bytes(y=net.dense(net.dense(net.input(2, 64)), 8))
    model = quantized(model, extended("int4-dynamic", {"select": {"index": 1}, "mode": "float"}))
    [old, _] = operators(model, LAYER)
    assert old.inputs[1].form.block_size
    [kept, _] = operators(quantized(model.to_bytes(), "int8-static", net.data), LAYER)
    assert precision_of(kept) == precision_of(old) and same_integers(kept, old.inputs[1])
    strict = quantized(model.to_bytes(), "int8-static", net.data, strict=True)
    assert worst_snr(model.to_bytes(), strict.to_bytes(), net.data) > 30
