import pickle
from itertools import pairwise

import numpy as np
import pytest

from ptq import Quantizer
from ptq.data import load_samples
from ptq.formats import model_bytes, read_model
from ptq.graph.segments import Cuts, as_model, sharing_state
from ptq.runtime.activations import ActivationCache, Runner
from ptq.runtime.backends import open_backend, run_real
from tests.builder import small_cnn
from tests.runtime.segment_cases import MODELS, built


def smallest_segments(model):
    cuts = Cuts(model, 0)
    return cuts, [as_model(cuts.segment(*ends)) for ends in pairwise(cuts.places)]


def assert_chain_gives_what_the_model_gives(model, data, backend):
    samples, (cuts, segments) = load_samples(data, model), smallest_segments(model)
    whole = open_backend(backend, model)
    runners = [Runner(open_backend(backend, segment)) for segment in segments]
    fed = as_model(cuts.segment(0, cuts.places[-1], model.subgraphs[0].outputs))
    for sample, call in zip(samples, ActivationCache.of(model, samples).feeding(fed), strict=True):
        for runner in runners:
            call = runner.run(call)
        whole.reset()
        expected = run_real(whole, 0, sample.inputs)
        for name, tensor in model.entries[0].outputs.items():
            found = tensor.form.decode(call.values[cuts.names[tensor]])
            np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "shared_variable"])
def test_a_chain_of_segments_gives_what_the_model_gives(name):
    assert_chain_gives_what_the_model_gives(*built(MODELS[name]), "litert")


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        ("int8-static", "litert-ref"),
        ("int8-static", "numpy"),
        ("int4-dynamic", "litert"),
        ("fp16", "litert"),
    ],
)
def test_quantized_models_can_be_cut_too(recipe, backend):
    content, data = small_cnn(count=4)
    result = Quantizer(content).quantize(recipe, data, check=False)
    assert_chain_gives_what_the_model_gives(read_model(result.to_bytes()), data, backend)


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("state_tensor", [0, 1, 4, 5]),
        ("resource_variable", [0, 1, 7, 8, 9]),
        ("shared_variable", [0, 8]),
    ],
)
def test_operators_that_share_state_stay_together(name, places):
    model, _ = built(MODELS[name])
    assert Cuts(model, 0).places == places
    assert sharing_state(model) == [0, 2] * (name == "shared_variable")


def test_a_segment_takes_only_the_subgraphs_that_it_calls():
    model, _ = built(MODELS["WHILE"])
    assert [len(segment.subgraphs) for segment in smallest_segments(model)[1]] == [3, 1]


@pytest.mark.parametrize("name", MODELS)
def test_the_whole_model_is_left_alone(name):
    model, _ = built(MODELS[name])

    def state():
        tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
        return model_bytes(model), [(t.producer, list(t.readers)) for t in tensors]

    before = state()
    smallest_segments(model)
    assert state() == before


def test_the_cache_holds_each_tensor_once_and_pickles_without_values():
    model, data = built(MODELS["residual"])
    cache, (_, segments) = (
        ActivationCache.of(model, load_samples(data, model)),
        smallest_segments(model),
    )
    for segment in segments:
        runner, names = Runner(open_backend("litert", segment)), segment.entries[0].outputs
        pickled = pickle.dumps(cache.feeding(segment))
        assert data["x"][0].tobytes() not in pickled
        for call in map(runner.run, pickle.loads(pickled)):
            cache.put(call._replace(values={name: call.values[name] for name in names}))
    assert len(list(cache._scratch.path.glob("*/*"))) == 4 * (len(model.operators) + 1)
