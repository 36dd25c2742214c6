"""`--shape`, and targets that take only fixed shapes."""

import numpy as np
import pytest
from PIL import Image

import ptq
from ptq.errors import DataError, RecipeError
from ptq.formats import read_model
from ptq.graph import Options
from tests.builder import Net
from tests.evaluation.pairs import command
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, kinds, quantized
from tests.targets.apps import needs_litert_js, run_on_litert_js

SHAPE = (1, 6, 8, 3)


def free(tensor, *signature):
    """Gives the tensor free sizes, and stores 1 for them as converters do."""
    tensor.shape_signature, tensor.shape = signature, tuple(map(abs, signature))
    return tensor


def flattening(signature=(-1, -1, -1, 3), count=8):
    """A convolution, whose pixels become rows by way of their shape at run time, and a layer."""
    net = Net(count=count)
    x = free(net.input(*SHAPE), *signature)
    image = free(net.conv(x, 16), *signature[:3], 16)
    shape = net.op("SHAPE", [image], (4,), Options("ShapeOptions", out_type=2), "int32")
    batch = net.op("SLICE", [shape, net.ints([0]), net.ints([1])], (1,), dtype="int32")
    join = Options("ConcatenationOptions")
    sizes = net.op("CONCATENATION", [batch, net.ints([-1, 16])], (3,), join, "int32")
    rows = free(net.op("RESHAPE", [image, sizes], (1, 1, 16)), -1, -1, 16)
    return net.bytes(y=free(net.dense(rows, 4), -1, -1, 4)), net.data


def ports(result):
    [entry] = read_model(result.to_bytes()).entries
    return [tensor.open_shape for tensor in (*entry.inputs.values(), *entry.outputs.values())]


@pytest.mark.parametrize("recipe", ["int8-static", "int8-dynamic"])
def test_the_shape_arithmetic_folds_away(recipe):
    model, data = flattening()
    result = quantized(model, recipe, data, shape={"x": SHAPE})
    assert ports(result) == [SHAPE, (1, 48, 4)]
    assert not {"SHAPE", "SLICE", "CONCATENATION"} & {*kinds(result)}
    assert all(-1 not in t.open_shape for t in read_model(result.to_bytes()).tensors)
    assert worst_snr(model, result.to_bytes(), data) > 30
    assert [op.index for op in result.report.operators] == [0, 4, 5]


def test_a_quantizer_serves_several_shapes():
    quantizer = ptq.Quantizer(flattening()[0])
    for shape, rows in (((2, 3, 5, 3), (2, 15, 4)), (None, (-1, -1, 4)), (SHAPE, (1, 48, 4))):
        assert ports(quantizer.quantize("fp16", shape=shape, check=False))[1] == rows


def test_a_target_fixes_a_free_batch_and_asks_for_other_sizes():
    model, _ = flattening((-1, 6, 8, 3))
    assert ports(quantized(model, "int8-dynamic", target="litert-js")) == [SHAPE, (1, 48, 4)]
    assert "free size" in str(ptq.inspect(model, target="litert-js").problems[0])
    with pytest.raises(RecipeError, match="--shape x=N,N,N,3"):
        quantized(flattening()[0], "int8-dynamic", target="litert-js")


def test_other_inputs_follow_the_batch():
    net = Net()
    a, b = (free(net.input(1, 16, name=name), -1, 16) for name in "ab")
    model = net.bytes(y=free(net.dense(free(net.binary("ADD", a, b), -1, 16)), -1, 32))
    assert ports(quantized(model, "fp16", shape={"a": [4, 16]})) == [(4, 16), (4, 16), (4, 32)]
    with pytest.raises(RecipeError, match="does not run with the inputs"):
        quantized(model, "fp16", shape={"a": [4, 16], "b": [3, 16]})


def test_a_size_that_depends_on_values_stays_free():
    net = Net()
    x = free(net.dense(free(net.input(1, 16), -1, 16)), -1, 32)
    is_positive = free(net.op("GREATER", [x, net.const(0)], dtype="bool"), -1, 32)
    places = free(net.op("WHERE", [is_positive], (1, 2), dtype="int64"), -1, 2)
    model = net.bytes(y=free(net.op("GATHER_ND", [x, places], (1,)), -1))
    assert ports(quantized(model, "fp16", shape=[1, 16])) == [(1, 16), (-1,)]
    with pytest.raises(RecipeError, match="allocated at run time"):
        quantized(model, "fp16", target="litert-js")


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"image": SHAPE}, "no input is named 'image'"),
        ({"x": (1, 6, 8, 4)}, "change only the free sizes"),
        ({"x": (6, 8, 3)}, "does not fit"),
        ({"x": (1, 0, 8, 3)}, "greater than 0"),
        ({"x": (1, 10**6, 10**6, 3)}, "give a smaller shape"),
    ],
)
def test_a_wrong_shape_is_refused(shape, cause):
    with pytest.raises(RecipeError, match=cause):
        quantized(flattening()[0], "int8-dynamic", shape=shape)


def test_samples_of_another_size_are_refused():
    model, data = flattening()
    with pytest.raises(DataError, match="1, 4, 4, 3"):
        quantized(model, "int8-static", data, shape=(1, 4, 4, 3))


@pytest.mark.slow
def test_images_statistics_and_saved_recipes_follow_the_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(flattening()[0])
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 9, 9, 3), "u1")):
        Image.fromarray(pixels).save(f"{number}.png")
    data = "--data . --mean 0 --std 255"
    for line in (
        f"apply int8-static model.tflite {data} --shape x=1,6,8,3 -o a --save-recipe r.yaml",
        f"apply r.yaml model.tflite {data} -o b",
        f"calibrate int8-static model.tflite {data} --shape 1x6x8x3 -o statistics",
        "apply r.yaml model.tflite --statistics statistics -o c",
        f"validate model.tflite a {data} --layers --min-snr 30",
        f"tune model.tflite {data} --shape x=1,6,8,3 --min-snr 20 -o d",
    ):
        assert (done := command(*line.split())).exit_code == 0, done.output
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1
    assert read_model("d").subgraphs[0].inputs[0].open_shape == SHAPE
    assert command("plan", "fp16", "model.tflite", "--shape", "x=big").exit_code == 2


@needs_litert_js
@pytest.mark.parametrize("io", ["float32", "uint8"])
def test_litert_js_runs_a_model_that_had_free_sizes(io):
    model, data = flattening()
    recipe = extended("int8-static", target="litert-js", io=io, shape={"x": SHAPE})
    [found] = run_on_litert_js([quantized(model, recipe, data).to_bytes()], data)
    assert snr(outputs(model, data)["y"].ravel(), found["y"].ravel()) > 30
