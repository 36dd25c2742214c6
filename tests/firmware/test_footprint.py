"""The arena against TFLite Micro's interpreter, and the other figures against hand counts."""

import numpy as np
import pytest

from ptq.export.firmware.arena import arena_of
from ptq.export.firmware.footprint import footprint_of
from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Operator, Options
from ptq.graph.buffers import Stored
from ptq.reports.inspection import describe
from ptq.targets import load_target
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import command, strict_json
from tests.firmware.micro import needs_micro, runs_in
from tests.ops.cases import CASES
from tests.shortcuts import quantized


def for_micro(model, data, recipe="int8-static", **settings):
    return quantized(model, recipe, data, target="tflite-micro", **settings)


def assert_is_tight(content):
    arena = arena_of(read_model(content)).nbytes
    assert runs_in(content, arena) and not runs_in(content, int(0.9 * arena))


_TYPES = {"int8": "int8-static", "int16": "int16x8"}
_KERNELS = {
    "float32": "BATCH_MATMUL:weights IF WHILE ELU MIRROR_PAD SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    "int8": "CONV_2D MEAN REDUCE_MAX READ_VARIABLE SVDF TRANSPOSE_CONV UNPACK WHILE",
    "int16": "BATCH_MATMUL SOFTMAX TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM",
}


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize(("io", "case"), [(t, k) for t in _KERNELS for k in _KERNELS[t].split()])
def test_the_arena_of_kernels_with_needs_of_their_own(io, case):
    content = model_bytes(CASES[case](net := Net(count=2)))
    if io in _TYPES:
        content = for_micro(content, net.data, _TYPES[io], io=io).to_bytes()
    assert_is_tight(content)


@needs_micro
@pytest.mark.parametrize("recipe", ["int4-static", "int8-weight-only"])
def test_the_arena_of_a_whole_model(recipe):
    assert_is_tight(for_micro(*small_cnn(count=2), recipe).to_bytes())


@needs_micro
def test_all_activations_of_a_second_signature_take_room_at_once():
    first, second = Net(), Net()
    x = second.input(1, 500)
    for _ in range(6):
        x = second.op("RELU", [x])
    entries = [first.signature("a", y=first.dense(first.input(1, 8))), second.signature("b", y=x)]
    model = Model([entry.subgraph for entry in entries], entries)
    assert arena_of(model).head == 7 * 2000
    assert_is_tight(model_bytes(model))


def test_an_offline_plan_is_kept_to():
    net = Net()
    model = net.model(y=net.op("RELU", [net.input(1, 256)]))
    assert arena_of(model).head == 2048
    plan = np.array([0, 1, 2, 0, 4096], "<i4").tobytes()
    model.metadata = [("OfflineMemoryAllocation", Stored(plan))]
    assert (
        footprint_of(model, load_target("ethos-u")).arena_bytes
        == arena_of(model).nbytes
        > 4096 + 1024
    )


def test_a_subgraph_that_calls_itself_is_still_described():
    model = CASES["IF"](Net(count=1))
    [branch] = model.subgraphs[0].operators
    branch.options = Options("IfOptions", then_subgraph_index=0, else_subgraph_index=0)
    assert footprint_of(model).arena_bytes > 0


def test_inspect_gives_flash_arena_and_work(tmp_path):
    net = Net(count=2)
    x = net.conv(net.input(1, 32, 32, 3), 4, stride=4)
    model = net.bytes(y=net.dense(net.reshape(x, 1, 256), 10))
    for io in ("float32", "int8"):
        (result := for_micro(model, net.data, io=io)).save(tmp_path / f"{io}.tflite")
    floats, ints = (
        strict_json(command("inspect", tmp_path / f"{io}.tflite", "--json").stdout)
        for io in ("float32", "int8")
    )
    assert floats["multiplications"] == 8 * 8 * 4 * 27 + 256 * 10
    assert floats["weight_bytes"] == (4 * 27 + 4 * 4) + 2 * 4 + (2560 + 10 * 4)
    assert floats["integer_io"] == {"dtype": "int8", "arena_bytes": ints["arena_bytes"]}
    assert floats["arena_peak"].startswith("#0 QUANTIZE") and "CONV_2D" in ints["arena_peak"]
    assert ints["integer_io"] is None
    assert f"Arena      {ints['arena_bytes']:,} bytes" in str(result.report)
    text = command("inspect", tmp_path / "float32.tflite").stdout
    assert f"{floats['arena_bytes']:,} bytes" in text and "`--io int8` saves 12." in text
    on_npu = describe(read_model(tmp_path / "int8.tflite"), "ethos-u55")
    assert on_npu.arena_bytes is None and "Vela decides" in str(on_npu)


def test_custom_operators_are_named_as_uncounted():
    net = Net()
    y = net.op("RELU", [x := net.input(1, 8)])
    net.operators[0] = Operator("CUSTOM", [x], [y], custom_code="Mine")
    assert "without what Mine may ask for" in "".join(footprint_of(net.model(y=y)).lines(0))


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ("CONV_2D:grouped", 3 * 4 * 4 * 18),
        ("DEPTHWISE_CONV_2D", 6 * 8 * 8 * 9),
        ("TRANSPOSE_CONV", 3 * 4 * 8 * 4 * 4 * 4),
        ("BATCH_MATMUL", 2 * 4 * 16 * 8),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", 3 * 4 * 32 * (64 + 32)),
        ("SVDF", 32 * (64 + 4)),
        ("IF", 64 * 64),
        ("WHILE", 64 * 64),
        ("ADD", 0),
    ],
)
def test_multiplications(case, count):
    assert footprint_of(CASES[case](Net(count=1))).multiplications == count
