"""What the targets gpu, cmsis-nn and litert-2.14 refuse, and how results get around it."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.errors import RecipeError
from ptq.formats import model_bytes, read_model
from ptq.targets import Status, findings, load_target, violations
from ptq.targets.runtimes import needed_runtime
from tests.builder import Net
from tests.judges import outputs, snr, worst_snr
from tests.ops.cases import CASES
from tests.shortcuts import extended, kinds, operators, quantized, reasons
from tests.targets.destinations import mixed_types
from tests.targets.layers import LAYERS
from tests.targets.toolchains import needs, run_on_micro

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def built(key):
    net = Net(count=4)
    return model_bytes((LAYERS | CASES)[key](net)), net.data


def inner(result):
    return " ".join(kind for kind in kinds(result) if "QUANTIZE" not in kind)


@pytest.mark.parametrize(
    ("target", "key", "recipe", "expected"),
    [
        ("gpu", "pointwise_stride_2", "int8-dynamic", "MAX_POOL_2D CONV_2D"),
        ("gpu", "dense_flattening", "int8-weight-only", "RESHAPE FULLY_CONNECTED"),
        ("gpu", "dense_computed_weights", "fp16", "FULLY_CONNECTED ADD"),
        ("gpu", "GATHER:table", "int8-weight-only", "RESHAPE EMBEDDING_LOOKUP RESHAPE"),
        ("gpu", "EMBEDDING_LOOKUP", "int8-static", "GATHER"),
        ("gpu", "EXPAND_DIMS", "fp16", "RESHAPE"),
        ("litert-2.14", "dense_rank_3", "int16x8", "RESHAPE FULLY_CONNECTED RESHAPE"),
        ("cmsis-nn", "dense_rank_5", "int8-static", "RESHAPE FULLY_CONNECTED RESHAPE"),
        ("cmsis-nn", "groups_of_one", "int16x8", "DEPTHWISE_CONV_2D"),
        ("cmsis-nn", "transposed_with_relu6", "int16x8", "TRANSPOSE_CONV RELU6"),
        ("cmsis-nn", "transposed_with_relu6", "int8-static", "TRANSPOSE_CONV RELU6"),
    ],
)
def test_a_rewrite_keeps_the_function_and_the_scales_per_channel(target, key, recipe, expected):
    model, data = built(key)
    result = quantized(model, recipe, data, target=target)
    assert inner(result) == expected
    assert findings(read_model(result.to_bytes()), load_target(target)) == [] or "16" in recipe
    assert worst_snr(model, result.to_bytes(), data) > 33
    layers = [op for op in result.report.operators if "CON" in op.type]
    assert all(op.got.endswith("per channel") for op in layers) or recipe == "fp16"


@pytest.mark.parametrize(
    ("first", "io"), [("int8", "float32"), ("int16", "int8"), ("int16", "uint8"), ("int8", "int16")]
)
def test_8_bits_become_int16_by_way_of_float_before_2_22(first, io):
    def widens(result):
        ends = [(op.operands[0].dtype, op.outputs[0].dtype) for op in operators(result, "QUANTIZE")]
        return ("int8", "int16") in ends

    _, _, new = mixed_types(first, "int16", io, "litert")
    assert widens(new) and new.report.needs_runtime == "2.22.0"
    model, data, old = mixed_types(first, "int16", io, "litert-2.14")
    assert not widens(old) and old.report.needs_runtime == "2.10.0"
    assert operators(old, "FULLY_CONNECTED")[1].outputs[0].dtype == "int16"
    assert worst_snr(model, old.to_bytes(), data) > 30


def test_a_free_batch_stays_free():
    model, data = built("free_batch")
    result = quantized(model, "int16x8", data, target="litert-2.14")
    assert "RESHAPE" in kinds(result)
    assert worst_snr(model, result.to_bytes(), {"x": data["x"].reshape(2, 2, 4, 16)}) > 33


@needs("tflite_micro", "tflite-micro")
def test_many_groups_come_apart_and_run_on_micro():
    model, data = built("twelve_groups")
    result = quantized(model, "int16x8", data, target="cmsis-nn")
    assert len(operators(result, "CONV_2D")) == 12
    assert snr(outputs(model, data)["y"], run_on_micro(result.to_bytes(), data)["y"]) > 40


@pytest.mark.parametrize(
    ("key", "recipe", "runtime"),
    [
        ("dense_rank_3", "int8-dynamic", "2.17.0"),
        ("dense_rank_3", "int16x8", "2.19.0"),
        ("BATCH_MATMUL:weights", "int8-dynamic", "2.19.0"),
        ("TRANSPOSE_CONV", "int8-dynamic", "2.17.0"),
        ("dense_rank_3", "int4-weight-only", "2.18.0"),
    ],
)
def test_a_result_states_its_runtime_and_the_old_target_follows_that(key, recipe, runtime):
    model, data = built(key)
    result = quantized(model, recipe, data)
    written = read_model(result.to_bytes())
    stated = dict(written.metadata)["min_runtime_version"].read().tobytes().rstrip(b"\0").decode()
    assert stated == result.report.needs_runtime == runtime and runtime in str(result.report)
    assert runtime[:4] in violations(written, load_target("litert-2.14"))[0].why
    old = quantized(model, recipe, data, target="litert-2.14")
    assert int(old.report.needs_runtime.split(".")[1]) <= 14
    assert "int8 weights" in old.report.operators[len(old.report.operators) // 2].got


def test_the_runtime_covers_operators_outside_the_table_and_versions_that_say_too_little():
    net = Net()
    model = net.bytes(y=net.op("SIGN", [net.dense(net.input(1, 64), 128)]))
    assert quantized(model, "fp16").report.needs_runtime == "2.11.0"
    understated = read_model(quantized(model, "int8-dynamic").to_bytes())
    for op in understated.operators:
        op.version = 1
    assert needed_runtime(understated) == "2.17.0"


def test_a_result_that_only_micro_runs_names_no_runtime():
    model, data = built(LSTM)
    result = quantized(model, "int16x8", data, target="tflite-micro")
    assert result.report.needs_runtime is None and not read_model(result.to_bytes()).metadata


def test_a_runtime_must_be_text_since_yaml_reads_2_20_as_2_2(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("extends: litert\nruntime: 2.20")
    with pytest.raises(RecipeError, match="runtime"):
        load_target(path)


def test_int16_and_int4_give_way_on_the_gpu_and_inspect_names_what_is_wrong_or_slow():
    model, data = built("pointwise_stride_2")
    assert (
        quantized(model, "int16x8", data, target="gpu")
        .report.operators[0]
        .got.startswith("weight-only")
    )
    gpu = load_target("gpu")
    [wrong] = findings(read_model(quantized(model, "int8-static", data).to_bytes()), gpu)
    assert wrong.status is Status.REFUSED and "1x1" in wrong.why
    [slow] = findings(read_model(built("GATHER_ND")[0]), gpu)
    assert slow.status is Status.SLOW and "CPU" in slow.why


def test_micro_notes_what_cmsis_nn_would_refuse():
    model, data = built("FULLY_CONNECTED")
    [note] = quantized(model, "int16x8", data, target="tflite-micro").report.notes
    assert "cmsis-nn would refuse #0 FULLY_CONNECTED" in note and "--target cmsis-nn" in note
    result = quantized(model, "int16x8", data, target="cmsis-nn")
    _, weights, bias = operators(result, "FULLY_CONNECTED")[0].operands
    assert (weights.form.scale.size, bias.dtype, result.report.notes) == (1, "int64", [])


def test_a_variant_is_found_beside_the_target_that_names_it(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("extends: litert\nvariants: old.yaml")
    with pytest.raises(RecipeError, match=r"old\.yaml"):
        load_target(path)
    (tmp_path / "old.yaml").write_text("extends: litert\nruntime: '2.5'")
    notes = quantized(built("dense_rank_3")[0], "int4-dynamic", target=path).report.notes
    assert any(note.startswith("old would refuse") for note in notes)


@pytest.mark.parametrize("kind", ["PAD", "PADV2"])
@pytest.mark.parametrize(("rank", "dtype"), [(4, "int8"), (5, "int16")])
def test_cmsis_nn_pads_at_most_four_axes_in_int8(kind, rank, dtype):
    net = Net(count=4)
    inputs = [net.input(*rank * [2]), net.ints(rank * [[1, 0]]), net.const([1])]
    model = net.bytes(y=net.op(kind, inputs[: 2 + (kind == "PADV2")], rank * [3], version=4))
    result = quantized(model, "int8-static", net.data, target="cmsis-nn")
    assert operators(result, kind)[0].outputs[0].dtype == dtype
    assert worst_snr(model, result.to_bytes(), net.data) > 33


@needs("tflite_micro", "tflite-micro")
@pytest.mark.parametrize(
    ("recipe", "io"), [("int8-static", "float32"), ("int8-static", "int8"), ("int16x8", "int16")]
)
def test_the_lstm_of_cmsis_nn_stays_float_since_it_forgets(recipe, io):
    model, data = built(LSTM)
    result = Quantizer(model).quantize(recipe, data, target="cmsis-nn", io=io, trust_data=True)
    assert operators(result, LSTM)[0].outputs[0].is_float
    assert "zero state" in reasons(result)[LSTM] and "mode: static" in reasons(result)[LSTM]
    assert result.report.warnings == []
    found = run_on_micro(result.to_bytes(), data)
    assert snr(outputs(model, data)["y"], found["y"]) > 25


def test_a_rule_can_insist_on_the_integer_lstm_of_cmsis_nn():
    model, data = built(LSTM)
    recipe = extended("int8-static", {"select": {"ops": LSTM}, "mode": "static"})
    result = quantized(model, recipe, data, target="cmsis-nn")
    assert operators(result, LSTM)[0].outputs[0].dtype == "int8"
    assert any("zero state" in warning for warning in result.report.warnings)
    [risk] = findings(read_model(result.to_bytes()), load_target("cmsis-nn"))
    assert risk.status is Status.RISKY
    # With one step a call it can only be streaming.
    stream = read_model(model)
    for tensor in stream.subgraphs[0].inputs + stream.subgraphs[0].outputs:
        tensor.shape = (1, 1, tensor.shape[2])
    steps = {"x": np.ascontiguousarray(data["x"][:, :, :1])}
    [op] = quantized(model_bytes(stream), recipe, steps, target="cmsis-nn").report.operators
    assert not op.got.startswith("static") and "forgets" in op.reasons[0]


def test_qnn_takes_only_the_custom_operators_that_are_exported():
    def model(code):
        net = Net()
        y = net.op("CUSTOM", [net.input(1, 8)])
        net.operators[-1].custom_code = code
        return net.bytes(y=net.dense(y))

    result = quantized(model("Convolution2DTransposeBias"), "fp16", target="qnn")
    assert result.report.warnings == []
    with pytest.raises(RecipeError, match="does not export this custom operator"):
        quantized(model("Other"), "fp16", target="qnn")


def test_tvm_takes_no_constant_in_a_batch_matmul_even_in_float():
    net = Net()
    x, target = net.input(1, 8, 8), load_target("tvm")
    for other, runs in ((x, True), (net.weights(1, 8, 8), False)):
        net.op("BATCH_MATMUL", [x, other])
        assert target.check(net.operators[-1]).runs == runs


@pytest.mark.parametrize("size", [32, 64])
def test_litert_lm_gets_no_row_of_a_single_block(size):
    net = Net()
    model = net.bytes(y=net.dense(net.dense(net.input(1, 2 * size), size)))
    recipe = extended("int4-dynamic", {"weights": {"granularity": size}})
    result = quantized(model, recipe, target="litert-lm")
    forms = [op.operands[1].form for op in operators(result)]
    assert [(f.dtype, f.block_size, f.axis) for f in forms] == [
        ("int4", size, None),
        ("int4", None, 0),
    ]
    in_blocks = read_model(quantized(model, recipe).to_bytes())
    assert len(violations(in_blocks, load_target("litert-lm"))) == 1
