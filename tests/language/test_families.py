"""Exports that differ from a plain decoder: linear attention, ring buffers and split caches."""

import numpy as np
import pytest

from ptq.analysis.roles import find_roles
from ptq.calibration import Calibrator, Range, Request
from ptq.calibration.store import Stage
from ptq.formats import model_bytes
from ptq.formats.litertlm import read_bundle
from ptq.graph import Model, Options
from ptq.language.corpus import Corpus
from ptq.language.driver import Driver
from ptq.language.text import Tokenizer
from ptq.runtime.backends import open_backend
from tests.builder import Net
from tests.language.runtime import prefilled, scores
from tests.language.tiny import TEXT, Tiny
from tests.shortcuts import quantized

SPLIT = Tiny(is_split=True, has_embedder=True)


@pytest.mark.parametrize("name", ["local", "split"])
@pytest.mark.parametrize("given", [7, 45])
def test_a_passage_that_fills_the_caches_is_scored_as_the_runtime_does(
    bundles, name, given, tmp_path
):
    """The runtime refuses split caches on a CPU, so it gets the same weights with plain ones."""
    bundle = read_bundle(SPLIT.save(tmp_path) if name == "split" else bundles[name])
    tokenizer, driver = Tokenizer(bundle), Driver(bundle, tmp_path)
    assert driver.calls.context == 64
    words = " ".join(TEXT).split()[:63]
    texts = " ".join(words[:given]), " ".join(words[given:])
    prompt, target = tokenizer.start + tokenizer.encode(texts[0]), tokenizer.encode(texts[1])
    found = driver.predictions([*prefilled(prompt), prompt[-1]], target)
    logits = np.array([each.logits for each in found])
    expected = logits[range(len(target)), target] - np.log(np.exp(logits).sum(1))
    [scored] = scores(bundles.get(name, bundles["plain"]), texts=texts)
    np.testing.assert_allclose(scored, expected, atol=1e-3)


@pytest.mark.slow
def test_calibration_fills_split_caches(bundles, tmp_path):
    ranges = []
    for bundle in map(read_bundle, (SPLIT.save(tmp_path), bundles["embedder"])):
        model = bundle.model(bundle.main)
        samples = Corpus.read(bundle, model, TEXT[:2]).samples()
        request = Request(Range, model.entries[-1].outputs["logits"])
        found = Calibrator(samples).measure(model, Stage(), [request]).get(request)
        ranges.append((found.low, found.high))
    np.testing.assert_allclose(*ranges, rtol=1e-4)
    assert quantized(tmp_path / "tiny.litertlm", "int16x8", TEXT).validate(TEXT[:2]).kl < 1e-3


@pytest.mark.parametrize("length", [1, 75])
@pytest.mark.parametrize("backend", ["litert", None])
def test_the_stand_in_follows_the_gated_delta_rule(length, backend):
    net = Net(count=1)
    shapes = [(2, length, 8), (2, length, 8), (4, length, 6), (4, length), (4, length), (4, 8, 6)]
    tensors = [net.input(1, *shape, name=str(n)) for n, shape in enumerate(shapes)]
    outputs = net.op_n("CUSTOM", tensors, [tensors[2].shape, tensors[5].shape])
    net.operators[-1].custom_code = "gated_delta_update"
    q, k, v, beta, g, state = (values[0] for values in net.data.values())
    k += 3  # Keys that are much alike, and little decay, are the hard case.
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    beta[:], g[:] = np.exp(-abs(beta) / 9), -abs(g) / 99
    runner = open_backend(backend, net.model(output=outputs[0], state=outputs[1]), 1)
    found = runner.run(0, {name: values[0] for name, values in net.data.items()})

    for t in range(length):
        query, key = (each[:, :, t, :, None].repeat(2, axis=1) for each in (q, k))
        state = state * np.exp(g[:, :, t, None, None])
        missing = beta[:, :, t, None] * (v[:, :, t] - (state * key).sum(2))
        state = state + key * missing[:, :, None]
        np.testing.assert_allclose(found["output"][:, :, t], (state * query).sum(2), atol=1e-4)
    np.testing.assert_allclose(found["state"], state, atol=1e-4)


def test_padding_is_the_token_that_a_recurrent_model_leaves_out(tmp_path):
    def signature(key, length):
        net = Net(count=1)
        tokens = net.input(name="tokens", samples=np.zeros((1, 1, length), np.int32))
        valid = net.op("CAST", [net.op("NOT_EQUAL", [tokens, net.ints(2)], dtype="bool")])
        added = net.op("SUM", [valid, net.ints([1])], (1,), Options("ReducerOptions"))
        count = net.binary("ADD", net.input(1, name="count"), added)
        logits = {"logits": net.reshape(count, 1, 1, 1)} if length == 1 else {}
        return net.signature(key, count=count, **logits)

    signatures = [signature("prefill", 8), signature("decode", 1)]
    model = model_bytes(Model([each.subgraph for each in signatures], signatures))
    [found] = Driver(read_bundle(model), tmp_path).predictions([5, 0, 5, 5], [5])
    assert found.logits.tolist() == [4]


def test_a_layer_that_writes_a_recurrent_state_is_no_head():
    net = Net(count=1)
    state = net.dense(net.input(1, 8, 8), 8)
    x = net.dense(net.dense(state, 8), 8)
    mixed = net.op("BATCH_MATMUL", [x, x], x.shape, Options("BatchMatMulOptions"))
    model = net.model(state=state, logits=net.dense(net.dense(mixed, 8), 8))
    roles = ["feed_forward", "feed_forward", "attention", "attention", "head"]
    assert list(find_roles(model).values()) == roles
