"""Each rule of `violations`, on a legal model that is then spoilt in one way."""

from dataclasses import replace

import numpy as np
import pytest

from ptq.formats import model_bytes, read_model
from ptq.graph import FLOAT, DType, Form
from ptq.targets import load_target, violations
from tests.builder import Net
from tests.judges import SHARED, needs_zoo
from tests.ops.cases import CASES
from tests.shortcuts import quantized

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32


def legal(key, recipe):
    net = Net(count=4)
    content = model_bytes(CASES[key](net))
    model = read_model(quantized(content, recipe, net.data).to_bytes() if recipe else content)
    assert not said(model)
    return model, next(op for op in model.operators if op.kind == key.split(":")[0])


def said(model, target="litert"):
    return "\n".join(map(str, violations(model, load_target(target))))


def change(place, times=1, **fields):
    """Changes the form of an input, or of the output at place -1."""

    def spoil(op):
        tensor = [*op.inputs, *op.outputs][place]
        scale = tensor.form.scale * np.float32(times)
        tensor.form = replace(tensor.form, **{"scale": scale} | fields)

    return spoil


def narrow_bias(op):
    change(2, dtype=INT32)(op)
    if "quantized_bias_type" in op.options:
        op.options = op.options.replace(quantized_bias_type="INT32")


ONE = np.ones(1, np.int64)
SPOILT = [
    ("ADD", "int8-static", change(-1, 0), "positive, finite"),
    ("ADD", "int8-static", change(-1, zero_point=200 * ONE), "zero point outside"),
    ("ADD", "int8-static", change(1, scale=FLOAT.scale, dtype=DType.FLOAT32), "must be quantized"),
    ("ADD", "int8-static", change(1, dtype=INT16), "types that the kernel reads"),
    ("ADD", "int8-static", change(-1, 1e-7), "kernel aborts"),
    ("ADD", "int16x8", change(-1, zero_point=ONE), "zero points must be 0"),
    ("ADD:constant", None, change(1, dtype=INT8, scale=np.ones(1, "f")), "floats and quantized"),
    ("GATHER:table", None, change(0, dtype=INT8, scale=np.ones(1, "f")), "float activations"),
    ("ELU", "int8-static", change(0, dtype=INT16), "no kernel for it with int16"),
    ("MAX_POOL_2D", "int8-static", change(-1, 2), "share one scale"),
    ("SOFTMAX", "int8-static", change(-1, 2), "must have scale"),
    ("SOFTMAX", "int8-static", change(0, 1e-9), "kernel aborts"),
    ("CONV_2D", "int8-static", change(1, zero_point=ONE), "weights' zero points"),
    ("CONV_2D", "int8-static", change(1, scale=FLOAT.scale, dtype=DType.FLOAT32), "weights must"),
    ("CONV_2D", "int8-static", change(-1, 1e-7), "scale is too small"),
    ("CONV_2D", "int8-static", lambda op: op.inputs.pop(), "needs a bias"),
    ("CONV_2D", "int8-static", change(2, dtype=DType.INT64), "needs int32"),
    ("CONV_2D", "int8-static", change(2, 2), "input's scale times"),
    ("CONV_2D", "int16x8", change(2, dtype=INT32), "in its options"),
    ("DEPTHWISE_CONV_2D", "int16x8", narrow_bias, "needs int64"),
]


@pytest.mark.parametrize(("key", "recipe", "spoil", "words"), SPOILT)
def test_a_fault_is_found(key, recipe, spoil, words):
    model, op = legal(key, recipe)
    spoil(op)
    assert words in said(model)


@pytest.mark.parametrize(
    ("key", "recipe", "vary"),
    [
        ("CONV_2D", "int16x8", narrow_bias),
        ("BATCH_MATMUL:weights", "int16x8", change(1, dtype=INT16)),
        ("BATCH_MATMUL:weights", "int8-static", change(1, zero_point=ONE)),
    ],
)
def test_forms_of_other_converters_pass(key, recipe, vary):
    model, op = legal(key, recipe)
    vary(op)
    assert not said(model)


@pytest.mark.parametrize(
    ("key", "recipe", "target", "words"),
    [
        ("CONV_2D", "int8-dynamic", "tflite-micro", "float activations"),
        ("CONV_2D", "fp16", "tflite-micro", "#0 DEQUANTIZE"),
        ("RELU6", "int8-static", "tflite-micro", "share one scale"),
        ("CONV_2D", "int16x8", "tvm", "needs int32"),
        ("ADD", "int8-static", "nnef", "DEQUANTIZE"),
        ("ADD", "int8-static", "ethos-u", "takes and gives only"),
    ],
)
def test_a_target_has_its_own_limits(key, recipe, target, words):
    assert words in said(legal(key, recipe)[0], target)


def test_operators_on_plain_integers_are_judged():
    model, op = legal("TRANSPOSE", None)
    op.inputs[0].form = op.outputs[0].form = Form(INT32)
    assert not said(model)
    assert "plain integers" in said(model, "tflite-micro")


@needs_zoo
def test_no_false_alarm_on_real_models():
    paths = [*SHARED.glob("zoo/graphs/*.tflite"), *SHARED.glob("zoo/models/*.tflite")]
    assert {said(read_model(path)) for path in paths} == {""}
