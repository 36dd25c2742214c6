from functools import cache

import numpy as np
import pytest

from ptq import Quantizer
from ptq.errors import ModelError
from ptq.formats import read_model
from ptq.runtime.backends import open_backend
from ptq.runtime.probes import exposed
from tests.judges import SHARED, needs_zoo
from tests.reference.trials import MICRO, assert_follows

pytestmark = needs_zoo
ZOO = SHARED / "zoo"
SMALL = {"resnet8": "cifar10", "resnet_large": "cifar10", "kws": "kws", "vww": None}
GRAPHS = sorted(ZOO.glob("graphs/*.tflite"))


@cache
def samples(name):
    if SMALL[name] is None:
        return np.random.default_rng(0).random((8, 1, 96, 96, 3), np.float32)
    stored = np.load(ZOO / "data" / f"{SMALL[name]}.calib.npz")
    return (stored["x"][:8, None] * stored["scale"] + stored["offset"]).astype(np.float32)


def assert_every_tensor_follows(runtime, model, name):
    ((key, x),) = model.entries[0].inputs.items()
    probed = exposed(model, {str(op.number): op.outputs[0] for op in model.operators})
    feeds = [{key: x.form.encode(sample).reshape(x.shape)} for sample in samples(name)[:1]]
    assert_follows(runtime, probed, feeds, decibels=300 if is_quantized(model) else 80)


def is_quantized(model):
    return any(tensor.form.is_quantized for tensor in model.subgraphs[0].tensors)


@pytest.mark.parametrize("runtime", ["litert-ref", MICRO])
@pytest.mark.parametrize("name", SMALL)
class TestSmallModels:
    @pytest.mark.parametrize("suffix", ["", ".tfconverter-int8"])
    def test_as_published(self, runtime, name, suffix):
        model = read_model(ZOO / "models" / f"{name}{suffix}.tflite")
        assert_every_tensor_follows(runtime, model, name)

    @pytest.mark.slow
    @pytest.mark.parametrize("recipe", ["int8-static", "int16x8"])
    def test_as_ptq_quantizes_them(self, runtime, name, recipe):
        assert_every_tensor_follows(runtime, quantized(name, recipe), name)


@cache
def quantized(name, recipe):
    quantizer = Quantizer(ZOO / "models" / f"{name}.tflite")
    return read_model(quantizer.quantize(recipe, data=samples(name), check=False).to_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_real_graphs_follow_litert(path):
    model, rng = read_model(path), np.random.default_rng(0)
    if any(op.custom_code for op in model.operators):
        with pytest.raises(ModelError, match="no kernel for:\n  - the custom operator"):
            open_backend("numpy", model)
        return
    feed = {}
    for name, x in model.entries[0].inputs.items():
        sizes = zip(x.shape, x.open_shape, strict=True)
        shape = [20 if axis and given < 0 else n for axis, (n, given) in enumerate(sizes)]
        feed[name] = x.form.encode(np.asarray(rng.uniform(0, 2, shape)))
    assert_follows(
        "litert-ref" if is_quantized(model) else "undelegated", model, [feed], decibels=80
    )
