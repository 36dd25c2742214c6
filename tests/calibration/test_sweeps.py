import tracemalloc

import numpy as np
import pytest

from ptq.calibration import (
    Calibrator,
    Moments,
    Products,
    Range,
    Request,
    Stage,
    Workers,
    calibrator,
)
from ptq.calibration.observer import Watch, observe
from ptq.calibration.store import Key
from ptq.data import load_samples
from ptq.formats import model_bytes
from ptq.graph.segments import Cuts, as_model
from ptq.ops.weights import Patches
from ptq.runtime.activations import ActivationCache
from tests.builder import Net
from tests.runtime.segment_cases import MODELS, built, residual


def measured(model, data, workers):
    graphs = [entry.subgraph for entry in model.entries]
    tensors = [t for graph in graphs for t in graph.tensors if t.is_float and not t.is_constant]
    requests = [Request(Range, tensor) for tensor in tensors]
    requests += [Request(Moments, tensor, Patches(tensor.shape[-1])) for tensor in tensors]
    found = Calibrator(load_samples(data, model), workers=workers).measure(model, Stage(), requests)
    return np.concatenate(
        [m.limits if isinstance(m, Range) else m.power[0] for m in map(found.get, requests)]
    )


def assert_cutting_changes_nothing(monkeypatch, name, workers):
    model, data = built(MODELS[name])
    whole = measured(model, data, Workers())
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", 200)
    np.testing.assert_allclose(measured(model, data, workers), whole, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_many_sweeps_measure_what_one_does(monkeypatch, name, jobs):
    assert_cutting_changes_nothing(monkeypatch, name, Workers(jobs))


@pytest.mark.slow
def test_activations_travel_to_a_cluster_and_back(monkeypatch, cluster):
    workers = Workers(scheduler=cluster.scheduler_address)
    assert_cutting_changes_nothing(monkeypatch, "state_tensor", workers)


@pytest.mark.parametrize("depth", [10, 40])
def test_each_operator_runs_once_however_many_sweeps_there_are(monkeypatch, depth):
    model, _ = built(residual, depth=depth)
    graph = model.subgraphs[0]
    places = [graph.tensors.index(op.outputs[0]) for op in graph.operators]
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", 10_000)
    found = list(calibrator.sweeps(model, {Key("", "Range", 0, i, None): 0 for i in places}, [0]))
    assert len(found) >= depth // 2
    assert sum(len(one.model.operators) for one in found) == len(model.operators)
    cached = set()
    for one in found:
        cached = (cached | set(one.stored)) - set(one.spent)
        assert len(cached) <= 2


def test_a_long_way_to_the_only_measure_is_cut_too(monkeypatch):
    model, data = built(residual, depth=10)
    graph = model.subgraphs[0]
    request = Request(Range, graph.outputs[0])

    def limits():
        calibrated = Calibrator(load_samples(data, model), workers=Workers(1))
        return calibrated.measure(model, Stage(), [request])[request].limits

    whole = limits()
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", 10_000)
    key = Key("", "Range", 0, graph.tensors.index(request.tensor), None)
    sizes = [len(one.model.operators) for one in calibrator.sweeps(model, {key: 0}, [0])]
    assert sum(sizes) == len(model.operators) > 4 * max(sizes)
    np.testing.assert_allclose(limits(), whole, rtol=1e-5)


def test_a_pass_stops_at_the_last_tensor_that_it_watches():
    model, _ = built(residual)
    second = model.subgraphs[0].tensors.index(model.operators[1].outputs[0])
    [one] = calibrator.sweeps(model, {Key("", "Range", 0, second, None): 0}, [0])
    assert len(one.model.operators) == 2


@pytest.mark.parametrize("nbytes", [1, 500, 5000])
@pytest.mark.parametrize(
    "patches",
    [
        Patches(2, 2, (3, 3), (2, 1), (1, 2), same_padding=True),
        Patches(4, 1, (3, 2), (2, 2), upsamples=True),
    ],
)
def test_pieces_of_patches_make_up_the_whole(patches, nbytes):
    x = Net().normal(3, 7, 9, 4)
    pieces = list(patches.pieces(x, nbytes))
    np.testing.assert_array_equal(np.hstack(pieces), patches.of(x))
    assert all(piece.nbytes <= nbytes or piece.shape[1] == 1 for piece in pieces)


def test_a_large_image_is_measured_in_far_less_than_its_patches_take():
    net = Net(count=1)
    x = net.input(1, 1000, 1000, 3)
    model = net.model(y=net.conv(x, size=7))
    segment = as_model(Cuts(model, 0).segment(0, 0, [x]))
    calls = ActivationCache.of(model, load_samples(net.data, model)).feeding(segment)
    key = Key("", Products.__name__, 0, 0, Patches(3, 1, (7, 7), same_padding=True))
    tracemalloc.start()
    *_, (_, products) = observe(model_bytes(segment), Watch([key], []), calls, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert products.total.shape == (1, 147, 147)
    assert peak < 150e6, "the patches take 588 MB"
