"""Random one-operator models, and their comparison with the real runtimes."""

from importlib.util import find_spec

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from ptq.graph import FLOAT, DType, Form, Model, Operator, Options, Signature, Subgraph, Tensor
from ptq.graph.forms import PLAIN
from ptq.reference import run_operator
from ptq.runtime.backends import open_backend
from ptq.runtime.litert import LiteRT
from tests.judges import IS_OLD_LITERT, snr

INT8, INT16, UINT8 = DType.INT8, DType.INT16, DType.UINT8
TWINS = {"litert-ref": "numpy", "undelegated": "numpy", "tflite-micro": "numpy-micro"}
needs_micro = pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs ptq[tflite-micro]")
MICRO = pytest.param("tflite-micro", marks=needs_micro)
needs_current_litert = pytest.mark.skipif(IS_OLD_LITERT, reason="the reference follows LiteRT 2.4")


class Trial:
    """Draws the operands of one operator."""

    def __init__(self, seed, dtype=DType.FLOAT32):
        self.rng, self.dtype, self.feed = np.random.default_rng(seed), dtype, {}
        # With scales that are powers of two, many results fall on ties.
        self.has_ties = seed % 3 == 0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, count, least=1, most=6):
        return self.rng.integers(least, most + 1, count).tolist()

    def scales(self, around, count=1):
        powers = np.log2(around) + self.rng.uniform(-1.5, 1.5, count)
        return np.exp2(np.rint(powers) if self.has_ties else powers).astype(np.float32)

    def form(self, reach=4, dtype=None, zero=None):
        """A form that spans roughly -reach to reach."""
        dtype = dtype or self.dtype
        if not dtype.is_integer:
            return PLAIN[dtype]
        if zero is None:
            zero = 0 if dtype.bits > 8 else self.rng.integers(*dtype.limits, endpoint=True)
        return Form.per_tensor(dtype, self.scales(reach / 2 ** (dtype.bits - 1))[0], zero)

    def values(self, shape, form, least=None):
        """Any stored values, often at the ends of the type."""
        if not form.is_quantized:
            values = 2 * self.rng.standard_normal(shape).astype(np.float32)
            return values if least is None else np.abs(values) + np.float32(0.1)
        low, high = form.dtype.limits
        low = low if least is None else least
        margin = (high - low) // 20
        drawn = self.rng.integers(low - margin, high + margin, shape, endpoint=True)
        return np.asarray(drawn.clip(low, high), form.dtype.numpy)

    def input(self, shape, form=None, least=None):
        form = form or self.form()
        return self.given(self.values(shape, form, least), form)

    def given(self, values, form=None):
        form = form or PLAIN[DType(values.dtype.name)]
        tensor = Tensor(f"x{len(self.feed)}", values.shape, form)
        self.feed[tensor] = values
        return tensor

    def constant(self, shape, form=FLOAT, least=None):
        return Tensor.constant("constant", self.values(shape, form, least), form)

    def ints(self, values):
        return Tensor.constant("ints", np.asarray(values, np.int32))

    def activation(self):
        return {"fused_activation_function": self.pick("NONE", "RELU", "RELU6", "RELU_N1_TO_1")}

    def model(self, kind, inputs, forms, table=None, intermediates=(), **fields):
        """TFLite Micro needs the outputs' shapes, so the reference supplies them."""
        forms = forms if isinstance(forms, list) else [forms]
        outputs = [Tensor(f"y{i}", (), form) for i, form in enumerate(forms)]
        op = Operator(kind, inputs, outputs, table and Options(f"{table}Options", **fields))
        op.intermediates = tuple(intermediates)
        graph = Subgraph("main", list(self.feed), outputs, [op])
        names = [{tensor.name: tensor for tensor in side} for side in (graph.inputs, outputs)]
        model = Model([graph], [Signature("main", graph, *names)])
        for tensor, values in zip(outputs, run_operator(model, op, self.feed), strict=True):
            tensor.shape = values.shape
        return model


def opened(runtime, model):
    if runtime == "undelegated":
        return LiteRT(OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, model, 1)
    return open_backend(runtime, model, 1)


def assert_follows(runtime, model, feeds, decibels=100):
    """The reference gives the runtime's integers exactly, and its floats closely."""
    real, twin = opened(runtime, model), opened(TWINS[runtime], model)
    for feed in feeds:
        found = twin.run(0, feed)
        for name, want in real.run(0, feed).items():
            got = found[name]
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind == "f":
                assert snr(want, got) > decibels
            else:
                np.testing.assert_array_equal(got, want)


def check(draw, dtype, runtime, count=7, decibels=100):
    """Compares on several models that `draw` makes from a Trial."""
    for seed in range(count):
        trial = Trial(seed, dtype)
        model = draw(trial)
        feed = {tensor.name: values for tensor, values in trial.feed.items()}
        try:
            assert_follows(runtime, model, [feed], decibels)
        except Exception as error:
            error.add_note(f"seed {seed}: {model.operators[0]!r}")
            raise


def combinations(rows):
    """Parameters from `{"KIND KIND": (draw, types on LiteRT, types on TFLite Micro)}`.

    Types are letters: f for float32, b for int8, h for int16 and B for uint8.
    """
    return pytest.mark.parametrize(
        ("kind", "draw", "dtype", "runtime"),
        [
            pytest.param(kind, draw, dtype, runtime, id=f"{key}-{dtype}-{runtime}", marks=marks)
            for keys, (draw, on_litert, on_micro) in rows.items()
            for key in keys.split()
            for kind in [key.partition(":")[0]]
            for runtime, letters, marks in [
                ("litert-ref", on_litert, needs_current_litert),
                ("tflite-micro", on_micro, needs_micro),
            ]
            for dtype in [DType(np.dtype(letter).name) for letter in letters]
        ],
    )
