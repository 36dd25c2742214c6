from functools import partial

import numpy as np
import pytest

from ptq.graph import FLOAT, DType, Form
from ptq.graph.forms import PLAIN
from ptq.ops import OPERATORS
from tests.reference.trials import INT8, INT16, UINT8, check, combinations

BOOL = PLAIN[DType.BOOL]
TABLES = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}


def shapes(t):
    full = [*t.sizes(3), 64]
    other = t.pick(full, full, [n if t.pick(0, 1) else 1 for n in full], full[2:])
    return t.pick((full, other), (other, full))


def binary(kind, t):
    fields = t.activation() if kind in TABLES else {}
    fields |= {"pot_scale_int16": False} if kind in ("ADD", "SUB") else {}
    inputs = [t.input(shape) for shape in shapes(t)]
    return t.model(kind, inputs, t.form(8), TABLES.get(kind), **fields)


def division(kind, t):
    a, b, out = t.input([8, 8, 64]), t.input(t.pick([8, 8, 64], [8, 1])), t.form(1)
    if out.is_quantized:
        # The runtimes refuse a divisor of 0, and go wrong on quotients well below one step.
        top, bottom = t.feed[a], t.feed[b]
        bottom[bottom == b.form.zero] ^= 1
        far = t.dtype.limits[a.form.zero <= sum(t.dtype.limits) / 2]
        top[np.abs(a.form.decode(top) / b.form.decode(bottom)) < out.step] = far
    return t.model(kind, [a, b], out, "Div", **t.activation())


def same_form(kind, t):
    form = t.form()
    return t.model(kind, [t.input(shape, form) for shape in shapes(t)], form)


def comparison(kind, t):
    form = t.form(t.pick(4, 0.05))
    return t.model(kind, [t.input(shape, form) for shape in shapes(t)], BOOL)


def unary(kind, t, table=None, **fields):
    return t.model(kind, [t.input([*t.sizes(2), 128])], t.form(), table, **fields)


def relu6(kind, t):
    x = t.input([4, 128])
    return t.model(kind, [x], x.form)


def of_positive(kind, t):
    form = t.form(zero=None if t.dtype is INT16 else t.pick(-128, -100, 3))
    return t.model(kind, [t.input([8, 128], form, least=form.zero)], t.form())


def exp(kind, t):
    return t.model(kind, [t.input([8, 128], t.form(1))], t.form(8))


def leaky_relu(kind, t):
    return unary(kind, t, "LeakyRelu", alpha=t.pick(0.25, float(np.float32(0.1)), 1.5))


def gelu(kind, t):
    return unary(kind, t, "Gelu", approximate=t.pick(False, True))


def prelu(kind, t):
    alpha = t.constant([1, 1, 32], t.form(0.5, INT8 if t.dtype is INT16 else None))
    return t.model(kind, [t.input([*t.sizes(3), 32]), alpha], t.form())


def fixed_output(kind, t):
    forms = OPERATORS[kind].fixed
    out = forms.get(t.dtype, FLOAT)
    if t.dtype is UINT8:
        out = Form.per_tensor(UINT8, forms[INT8].step, forms[INT8].zero + 128)
    table, fields = {
        "SOFTMAX": ("Softmax", {"beta": t.pick(1.0, float(np.float32(0.7)))}),
        "L2_NORMALIZATION": ("L2Norm", {}),
    }.get(kind, (None, {}))
    x = t.input([32, t.pick(2, 10, 100)], t.form(t.pick(1, 8, 20)))
    return t.model(kind, [x], out, table, **fields)


def wide_softmax(kind, t):
    out = Form.per_tensor(INT16, 2**-16, -32768)
    return t.model(kind, [t.input([32, 10])], out, "Softmax", beta=1.0)


@pytest.mark.slow
@combinations(
    {
        "ADD": (binary, "fbhB", "fbh"),
        "SUB MUL": (binary, "fbhB", "fbh"),
        "SQUARED_DIFFERENCE": (binary, "fb", "fbh"),
        "DIV": (division, "fbhB", "fb"),
        "MAXIMUM MINIMUM": (same_form, "fbhB", "fbh"),
        "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL": (comparison, "fbhB", "fb"),
        "RELU ABS": (unary, "fbh", "fbh"),
        "RELU6": (unary, "fbhB", "f"),
        "RELU6:same_form": (relu6, "", "bh"),
        "RELU_N1_TO_1 RELU_0_TO_1": (unary, "fb", ""),
        "HARD_SWISH": (unary, "fbB", "fb"),
        "ELU": (unary, "fb", "fb"),
        "LEAKY_RELU": (leaky_relu, "fbhB", "fbh"),
        "PRELU": (prelu, "fbhB", "fbh"),
        "GELU": (gelu, "fbh", ""),
        "EXP": (exp, "fbh", "f"),
        "LOG SQRT": (of_positive, "fbh", "f"),
        "RSQRT": (of_positive, "fbh", "fbh"),
        "LOGISTIC TANH SOFTMAX": (fixed_output, "fbhB", "fbh"),
        "SOFTMAX:to_int16": (wide_softmax, "b", "b"),
        "LOG_SOFTMAX L2_NORMALIZATION": (fixed_output, "fb", "fb"),
        "NEG SIGN FLOOR CEIL ROUND SQUARE SIN COS ZEROS_LIKE": (unary, "f", ""),
        "FLOOR_DIV FLOOR_MOD": (binary, "f", ""),
    }
)
def test_kernel_follows_the_runtime(kind, draw, dtype, runtime):
    check(partial(draw, kind), dtype, runtime)


def quantize(kind, t, source):
    x, out = t.input([4, 128], t.form(dtype=source)), t.form()
    if x.is_float:
        t.feed[x][0] = (np.arange(128) - 63.5) * out.step
    return t.model(kind, [x], out)


def dequantize(kind, t):
    return t.model(kind, [t.input([256])], FLOAT)


@combinations(
    {
        "QUANTIZE:float32": (partial(quantize, source=DType.FLOAT32), "bhB", "bh"),
        "QUANTIZE:int8": (partial(quantize, source=INT8), "bhB", "bhB"),
        "QUANTIZE:uint8": (partial(quantize, source=UINT8), "bhB", "b"),
        "QUANTIZE:int16": (partial(quantize, source=INT16), "bh", "bh"),
        "DEQUANTIZE": (dequantize, "bhB", "bhB"),
    }
)
def test_conversion_is_exact(kind, draw, dtype, runtime):
    check(partial(draw, kind), dtype, runtime, decibels=300)


@pytest.mark.parametrize("dtype", [INT8, DType.INT4, DType.INT2])
def test_dequantize_per_channel_is_exact(dtype):
    def draw(t):
        form = Form(dtype, t.scales(0.1, 5), axis=t.pick(0, 1))
        return t.model("DEQUANTIZE", [t.constant([5, 5], form)], FLOAT)

    check(draw, dtype, "litert-ref", decibels=300)
