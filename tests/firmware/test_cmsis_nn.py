"""The arena under `cmsis-nn`, against recorded runs and CMSIS-NN's buffer sizes.

The runs are of TFLite Micro 90b983c with CMSIS-NN 4ab83cc, on a Cortex-M4 and an M55 under QEMU.
"""

import pytest

from ptq import Quantizer, inspect
from ptq.errors import CheckError
from ptq.export.firmware.cmsis_nn import Core, needs_of
from ptq.graph import Options
from tests.builder import Net
from tests.ops.cases import CASES
from tests.shortcuts import extended, operators, quantized

INT4 = extended("int8-static", {"weights": {"dtype": "int4"}})


def for_cortex_m(build, recipe="int8-static", target="cmsis-nn"):
    y = build(net := Net(count=2))
    io = "int16" if recipe == "int16x8" else "int8"
    return quantized(net.bytes(y=y), recipe, net.data, target=target, io=io)


def keyword_spotter(net):
    x = net.conv(net.input(1, 49, 10, 1), stride=2, weights=net.weights(64, 10, 4, 1))
    for _ in range(4):
        x = net.conv(net.depthwise(x), 64, size=1)
    window = {"stride_h": 25, "stride_w": 5, "filter_height": 25, "filter_width": 5}
    x = net.op("AVERAGE_POOL_2D", [x], (1, 1, 1, 64), Options("Pool2DOptions", **window))
    return net.softmax(net.dense(net.reshape(x, 1, 64), 12))


def large_depthwise(net):
    x = net.conv(net.input(1, 16, 16, 8), 16)
    return net.depthwise(x, stride=4, weights=net.weights(1, 5, 5, 16, axis=3))


def deep_convolutions(net):
    return net.conv(net.conv(net.input(1, 6, 6, 128), 128), 16)


def wide_dense(net):
    return net.dense(net.dense(net.input(1, 64), 1024), 10)


@pytest.mark.parametrize(
    ("build", "recipe", "needed"),
    [
        (keyword_spotter, "int8-static", 27_456),
        (large_depthwise, "int8-static", 17_604),
        (large_depthwise, "int16x8", 13_716),
        (deep_convolutions, "int8-static", 15_572),
        (deep_convolutions, "int16x8", 29_396),
        # What the M4 needs to prepare it, and the M55's sums of the wide layer's weights.
        (wide_dense, "int8-static", 17_168 + 4 * 1024),
    ],
)
def test_the_arena_is_a_little_above_what_either_core_needs(build, recipe, needed):
    assert needed <= for_cortex_m(build, recipe).report.footprint.arena_bytes <= needed + 512


def convolution(shape, *kernel, **settings):
    return lambda net: net.conv(net.input(*shape), weights=net.weights(*kernel), **settings)


def depthwise(shape, multiplier=1):
    return lambda net: net.depthwise(net.input(*shape), multiplier)


def transposed(depth):
    def build(net):
        shape, options = (1, 8, 8, 4), Options("TransposeConvOptions", stride_h=2, stride_w=2)
        inputs = [net.ints(shape), net.weights(4, 3, 3, depth), net.input(1, 4, 4, depth)]
        return net.op("TRANSPOSE_CONV", inputs, shape, options)

    return build


@pytest.mark.parametrize(
    ("build", "recipe", "dsp", "helium"),
    [
        (convolution((1, 8, 8, 3), 4, 3, 3, 3), "int8-static", [4 * 28], [4 * 32]),
        (convolution((1, 8, 8, 8), 4, 3, 3, 8), INT4, [4 * 72], [4 * 80]),
        (convolution((1, 8, 8, 8), 4, 1, 1, 8), INT4, [], []),
        (convolution((1, 8, 8, 8), 4, 1, 1, 8), "int16x8", [4 * 8], [8 * 8]),
        (convolution((1, 8, 8, 8), 4, 1, 1, 4), "int8-static", [4 * 8], [4 * 16]),
        (convolution((1, 1, 32, 8), 4, 1, 5, 8), "int8-static", [4 * 40], [40 + 2 * 8]),
        (depthwise((1, 8, 8, 8)), "int8-static", [], [496 * 9]),
        (depthwise((1, 8, 8, 8)), INT4, [2 * 8 * 9], [496 * 9]),
        (depthwise((2, 8, 8, 8)), "int8-static", [], []),
        (depthwise((1, 8, 8, 8), 2), "int8-static", [], []),
        (depthwise((1, 8, 8, 1), 8), "int8-static", [], [4 * 16 + 72]),
        (transposed(8), "int8-static", [4 * 9 * 3 * 4], [4 * 9 * 3 * 4]),
        (transposed(20), "int8-static", [4 * 180, 720], [4 * 192, 720]),
    ],
)
def test_the_scratch_buffers_of_each_code_path(build, recipe, dsp, helium):
    [op] = operators(for_cortex_m(build, recipe))
    assert [needs_of(op, core).scratch for core in (Core.DSP, Core.HELIUM)] == [dsp, helium]


@pytest.mark.parametrize("kind", ["AVERAGE_POOL_2D", "BATCH_MATMUL", "SVDF"])
def test_other_kernels_with_a_buffer_on_one_kind_of_core(kind):
    model = CASES[kind](net := Net(count=2))
    result = quantized(
        net.bytes(**model.entries[0].outputs), "int8-static", net.data, target="cmsis-nn"
    )
    [op] = operators(result, kind)
    dsp, helium = (
        sum(n.tables + n.scratch) for n in (needs_of(op, Core.DSP), needs_of(op, Core.HELIUM))
    )
    channels = op.inputs[1].shape[0] if kind == "SVDF" else op.outputs[0].shape[-1]
    assert helium - dsp == 4 * channels * (-1 if kind == "AVERAGE_POOL_2D" else 1)


def test_every_interface_gives_that_arena_and_the_plain_target_names_it(tmp_path):
    result = for_cortex_m(large_depthwise)
    arena = result.report.footprint.arena_bytes
    assert f"{arena:,} bytes" in str(result.report) and "estimated for CMSIS-NN" in str(
        result.report
    )
    assert inspect(result.to_bytes(), target="cmsis-nn").arena_bytes == arena
    result.export(tmp_path / "a.cc", strip=True)
    assert f"a_model_arena_size = {arena};" in (tmp_path / "a.h").read_text()

    plain = for_cortex_m(large_depthwise, target="tflite-micro")
    exported = plain.export(tmp_path / "b.cc")
    for text in (str(plain.report), str(exported), (tmp_path / "b.h").read_text()):
        assert f"{arena:,} bytes with the kernels of `--target cmsis-nn`" in text


def test_max_ram_counts_the_buffers(monkeypatch):
    monkeypatch.setattr("ptq.tuning.tuner.HEAVY_WORK", 0)  # One fold is quicker.
    y = deep_convolutions(net := Net(count=8))
    quantizer = Quantizer(net.bytes(y=y))
    settings = {"max_ram": 14_000, "io": "int8", "start": "int8-static"}
    with pytest.raises(CheckError, match="the leanest needs 15,"):
        quantizer.tune(net.data, target="cmsis-nn", **settings)


@pytest.mark.slow
def test_tune_spares_busy_layers_the_slow_int4_kernels(monkeypatch):
    monkeypatch.setattr("ptq.tuning.tuner.HEAVY_WORK", 0)
    net = Net(count=8)
    x = net.conv(net.conv(net.input(1, 8, 8, 8), 8), 8, stride=2)
    quantizer = Quantizer(net.bytes(y=net.dense(net.reshape(x, 1, 128), 128)))

    def tuned(target):
        return quantizer.tune(net.data, min_snr=10, io="int8", start="int8-static", target=target)

    plain, cortex_m = tuned("tflite-micro"), tuned("cmsis-nn")
    assert [op.inputs[1].dtype.bits for op in operators(plain, "CONV_2D")] == [4, 4]
    assert [op.inputs[1].dtype.bits for op in operators(cortex_m, "CONV_2D")] == [8, 8]


def test_the_summary_says_that_int4_is_slow():
    assert "up to twice the time of int8" in str(for_cortex_m(deep_convolutions, INT4).report)
