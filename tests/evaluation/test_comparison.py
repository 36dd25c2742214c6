import runpy

import numpy as np
import pytest

from ptq.errors import CheckError, DataError, ModelError
from ptq.evaluation.evaluator import pair_entry
from ptq.formats import model_bytes, read_model
from ptq.validation.validate import validate
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import quantize, written
from tests.judges import SHARED, needs_zoo, outputs, snr


def test_an_integer_model_under_other_names(tmp_path):
    model, data = small_cnn()
    quantized = quantize(model, data, io="int8")
    want, got = outputs(model, data)["y"], outputs(quantized, data)["y"]
    foreign = read_model(quantized)
    foreign.signatures = []
    for tensor in foreign.subgraphs[0].tensors:
        tensor.name = ""
    labels = np.where(np.arange(32) % 4, want.argmax(-1)[:, 0], want.argmin(-1)[:, 0])
    result = written(tmp_path, model, model_bytes(foreign), data).compare(labels=labels)
    assert result.samples == 32
    assert result.snr_db == pytest.approx(snr(want, got), abs=0.01)
    assert result.accuracy.original == 75
    assert result.accuracy.quantized == 100 * np.mean(got.argmax(-1)[:, 0] == labels)


def test_names_go_before_positions():
    net = Net()
    x = net.input(1, 4)
    a, b = net.dense(x, name="a"), net.dense(x, name="b")
    pairing = pair_entry(net.model(a=a, b=b), net.model(b=b, other=a), 0)
    assert pairing.outputs == {"a": "other", "b": "b"}


def test_another_model_is_refused():
    net = Net()
    x = net.input(1, 4)
    with pytest.raises(ModelError, match=r"\[1, 8\] in the float model and \[1, 9\]"):
        pair_entry(net.model(y=net.dense(x, 8)), net.model(y=net.dense(x, 9)), 0)


def test_nan_of_the_float_model_names_the_sample(tmp_path):
    net = Net()
    x = net.input(samples=np.float32([[[1]], [[4]], [[0]]]))
    model = net.bytes(y=net.binary("DIV", x, x))
    with pytest.raises(DataError, match="NaN in the output 'y' for sample 2"):
        written(tmp_path, model, model, net.data).compare()


@pytest.mark.slow
def test_the_model_that_does_not_run_is_named(tmp_path):
    net = Net()
    model = net.bytes(y=(y := net.op("ABS", [net.input(1, 4)])))
    y.producer.kind, y.producer.custom_code = "CUSTOM", "Mystery"
    broken = net.bytes(y=y)
    with pytest.raises(CheckError, match=r"quantized model does not run.*Mystery"):
        written(tmp_path, model, broken, net.data).compare()
    with pytest.raises(ModelError, match=r"float model does not run.*Mystery"):
        written(tmp_path, broken, model, net.data).compare()


@pytest.mark.slow
@needs_zoo
def test_the_snr_is_the_zoo_scorers():
    zoo = runpy.run_path(str(SHARED / "zoo" / "zoo.py"))
    data, labels = zoo["load"]("kws", "eval")
    original = zoo["model_path"]("kws")
    quantized = original.with_suffix(".tfconverter-int8.tflite")
    score = zoo["score"]("kws", quantized, (data, labels))
    result = validate(original, quantized, data, labels=labels)
    assert result.snr_db == pytest.approx(score["snr_db"], abs=0.01)
    assert result.accuracy.quantized == pytest.approx(score["top1"], abs=0.01)
