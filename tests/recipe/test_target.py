import pytest

from ptq.errors import RecipeError
from ptq.formats import model_bytes
from ptq.graph import DType, Tensor
from ptq.targets import load_target
from tests.builder import Net, small_cnn
from tests.ops.cases import CASES
from tests.shortcuts import kinds, quantized, reasons


def planned(key, recipe, target):
    net = Net(count=4)
    return quantized(model_bytes(CASES[key](net)), recipe, net.data, target=target)


def test_a_user_extends_a_target(tmp_path):
    (chip := tmp_path / "chip.yaml").write_text(
        "extends: tflite-micro\nkernels: [{ops: SOFTMAX, mode: static, runs: false, why: no table}]"
    )
    model, data = small_cnn()
    result = quantized(model, "int8-static", data, target=chip)
    assert (result.report.target, reasons(result)) == ("chip", {"SOFTMAX": "no table"})
    assert kinds(result)[-2:] == ["DEQUANTIZE", "SOFTMAX"]


def test_all_errors_are_listed_with_the_nearest_word(tmp_path):
    (chip := tmp_path / "chip.yaml").write_text(
        "extends: ethos\nkernels: [{except_ops: CONV2D}, {mode: statik, run: false}]\nio: []"
    )
    with pytest.raises(RecipeError) as error:
        load_target(chip)
    for words in ("'ethos-u'?", "'CONV_2D'?", "'static'?", "'runs'?", "kernels[1].mode", "io:"):
        assert words in str(error.value)


def test_a_wider_type_comes_before_one_scale_for_int4():
    recipe = {"rules": [{"mode": "static", "weights": {"dtype": "int4"}}]}
    [op] = planned("FULLY_CONNECTED", recipe, "tflite-micro").report.operators
    assert op.got == "static int8, int8 weights per channel"


def test_without_float_int8_is_the_last_way_out():
    [op] = planned("HARD_SWISH", "int16x8", "ethos-u").report.operators
    assert (op.got, bool(op.reasons)) == ("static int8", True)


@pytest.mark.parametrize(("key", "target"), [("SQRT", "ethos-u"), ("TRANSPOSE_CONV", "nnef")])
def test_no_way_out_is_an_error(key, target):
    with pytest.raises(RecipeError, match=f"(?s)cannot run on {target}.*{key}"):
        planned(key, "int8-static", target)


def test_a_missing_integer_operator_is_an_error():
    net = Net()
    x = net.input(samples=net.rng.integers(0, 9, (4, 2, 2), "int32"))
    turned = net.op("TRANSPOSE", [x, net.ints([1, 0])], dtype="int32")
    model = net.bytes(y=turned, z=net.dense(net.input(1, 8, name="v")))
    with pytest.raises(RecipeError, match=r"TRANSPOSE.*plain integers"):
        quantized(model, "int8-weight-only", target="tflite-micro")


def test_float16_that_the_target_cannot_read_is_widened():
    net = Net()
    half = Tensor.constant("half", net.normal(32, 32).astype("float16"))
    weights = net.op("DEQUANTIZE", [half], version=3)
    model = net.bytes(y=net.dense(net.input(1, 32), weights=weights))
    assert half.dtype is DType.FLOAT16
    assert kinds(quantized(model, "fp16", target="tflite-micro")) == ["FULLY_CONNECTED"]
