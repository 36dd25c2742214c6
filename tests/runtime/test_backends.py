import sys

import numpy as np
import pytest

from ptq.errors import Error, ModelError
from ptq.formats import read_model, save_model
from ptq.graph import Model
from ptq.runtime.backends import BACKENDS, open_backend, run_real
from ptq.runtime.probes import exposed
from tests.builder import Net, small_cnn
from tests.judges import outputs, snr
from tests.ops.cases import CASES
from tests.recurrent_layers import svdf
from tests.reference.trials import INT8, MICRO, Trial, needs_micro

every_backend = pytest.mark.parametrize(
    "name", [MICRO if name == "tflite-micro" else name for name in BACKENDS]
)


@every_backend
def test_a_float_model_gives_litert_s_results(name):
    model, data = small_cnn(count=3)
    backend = open_backend(name, read_model(model))
    found = [run_real(backend, 0, {"x": x})["y"] for x in data["x"]]
    assert snr(outputs(model, data)["y"], np.stack(found)) > 100


@every_backend
def test_exposed_tensors_are_read(name):
    content, data = small_cnn(count=1)
    model = read_model(content)
    tensors = {str(op.number): op.outputs[0] for op in model.operators}
    probed, feed = exposed(model, tensors), {"x": data["x"][0]}
    want, found = (run_real(open_backend(n, probed), 0, feed) for n in ("litert", name))
    assert set(found) == {"y", *tensors}
    assert min(snr(want[key], found[key]) for key in found) > 100


@every_backend
def test_a_recurrent_model_keeps_its_state_until_it_is_reset(name):
    net = Net(count=1)
    backend, feed = open_backend(name, CASES["SVDF"](net)), {"x": net.data["x"][0]}
    first, second = (run_real(backend, 0, feed)["y"] for _ in range(2))
    backend.reset()
    assert first.any() and (first != second).any()
    assert (run_real(backend, 0, feed)["y"] == first).all()


@every_backend
def test_a_scalar_input_is_fed(name):
    net = Net(count=1)
    backend = open_backend(name, CASES["FILL"](net))
    assert (run_real(backend, 0, {"x1": np.array(3.0)})["y"] == 3).all()


def test_an_unknown_backend_gets_a_suggestion():
    with pytest.raises(Error, match="did you mean 'tflite-micro'"):
        open_backend("tflite_micro", read_model(small_cnn()[0]))


def test_reference_kernels_take_a_late_version_and_leave_the_model_alone(tmp_path):
    trial = Trial(0, INT8)
    x = trial.input([2, 3])
    model = trial.model("TILE", [x, trial.ints([2, 1])], x.form)
    model.operators[0].version = 3
    save_model(model, tmp_path / "tile.tflite")
    model = read_model(tmp_path / "tile.tflite")
    found = open_backend("litert-ref", model).run(0, {x.name: trial.feed[x]})
    assert (found["y0"] == np.tile(trial.feed[x], (2, 1))).all()
    assert model.operators[0].version == 3


def test_micro_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro.python.tflite_micro.runtime", None)
    with pytest.raises(Error, match=r"pip install '\.\[tflite-micro\]'"):
        open_backend("tflite-micro", read_model(small_cnn()[0]))


@needs_micro
def test_micro_has_room_for_activations_far_larger_than_the_file():
    net = Net(count=1)
    model = net.model(y=net.op("RELU", [net.input(1, 1_000_000)]))
    found = open_backend("tflite-micro", model).run(0, {"x": net.data["x"][0]})
    assert (found["y"] == net.data["x"][0].clip(0)).all()


@needs_micro
def test_micro_refuses_other_signatures_and_other_shapes():
    nets = {key: Net() for key in ("first", "second")}
    entries = [net.signature(key, y=net.op("RELU", [net.input(4)])) for key, net in nets.items()]
    backend = open_backend("tflite-micro", Model([entry.subgraph for entry in entries], entries))
    with pytest.raises(ModelError, match="only the first subgraph, not signature 'second'"):
        backend.run(1, {"x": np.zeros(4, np.float32)})
    with pytest.raises(ModelError, match=r"cannot resize input 'x' from \[4\] to \[5\]"):
        backend.run(0, {"x": np.zeros(5, np.float32)})


def test_reset_reaches_the_state_of_every_signature():
    nets = Net(count=1), Net(count=1)
    entries = [net.signature(f"s{i}", y=svdf(net, net.input(1, 4))) for i, net in enumerate(nets)]
    backend = open_backend("litert", Model([each.subgraph for each in entries], entries))
    feed = {"x": nets[1].data["x"][0]}
    first, second = (backend.run(1, feed)["y"] for _ in range(2))
    backend.reset()
    assert backend.run(1, feed)["y"].tolist() == first.tolist() != second.tolist()
