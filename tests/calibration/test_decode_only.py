"""The layers that only `decode` has see the prefilled tokens, as `decode` would show them."""

import numpy as np
import pytest

from ptq.calibration import Calibrator, Products, Request, Stage, calibrator
from ptq.calibration.decode_only import extended
from ptq.calibration.sequential import Streams
from ptq.data import Sample, Samples
from ptq.formats.litertlm import read_bundle
from ptq.graph import Model, Options, Tensor
from ptq.graph.segments import Cuts
from ptq.language.corpus import Corpus
from ptq.ops import weights_of
from ptq.runtime.activations import fed_states
from tests.builder import Net
from tests.decoders import CHUNK, CONTEXT, Decoder
from tests.language.tiny import TEXT, Tiny

PASSAGES, WIDTH = 3, 16


def own_layers(model):
    shared = {w.tensor.buffer for op in model.subgraphs[0].operators for w in weights_of(op)}
    layers = (w for op in model.subgraphs[1].operators for w in weights_of(op) if w.patches)
    return [w for w in layers if w.tensor.buffer not in shared or not w.op.outputs[0].readers]


def token_by_token(samples):
    """The prefilled tokens as calls of `decode`."""
    for number, _, inputs in (sample for sample in samples if sample.entry == 0):
        for at in range(CHUNK):
            start, x = inputs["start"] + np.int32([0, at, 0]), inputs["x"]
            x = x[at : at + 1] if x.ndim == 1 else x[:, at : at + 1]
            yield Sample(
                number, 1, {"start": start, "mask": inputs["mask"][:, at : at + 1], "x": x}
            )


def assert_sees_the_prefilled_tokens(model, samples):
    layers = own_layers(model)
    requests = [Request(Products, w.input, w.patches) for w in layers]
    wanted, found = (
        Calibrator(each).measure(model, Stage(), requests)
        for each in (Samples.spool(token_by_token(samples)), samples)
    )
    streams = Streams(model, samples, [w.op for w in layers])
    assert len(layers) > 2
    for weights, request in zip(layers, requests, strict=True):
        drift, total = streams.drift([weights])(), wanted[request].total
        streams.settle(weights.op, {})
        assert drift.moments.count == PASSAGES * 2 * CHUNK
        np.testing.assert_allclose(found[request].total, total, atol=1e-4 * total.max())
        if drift.of_inputs:  # Otherwise loud rows count less.
            np.testing.assert_allclose(drift.products.total, total, atol=1e-4 * total.max())


@pytest.mark.parametrize(
    "decoder",
    [Decoder(biases=True), Decoder(norm="composite", post_norms=True, embeds=False, suffix="_new")],
    ids=["spelled", "composites"],
)
def test_the_last_layer_and_the_head(decoder):
    assert_sees_the_prefilled_tokens(decoder.model(), decoder.samples(PASSAGES))


def sharing_a_cache():
    """Like Gemma 4, later layers read the first one's cache. Like LFM2, one slides a window."""
    rng, constants = np.random.default_rng(0), {}

    def signature(key, length):
        net, outputs = Net(count=1), {}

        def dense(x, name):
            values = rng.standard_normal((WIDTH, WIDTH), np.float32) / 4
            known = constants.setdefault(name, Tensor.constant(name, values))
            return net.dense(x, weights=known.like(name, known.form, known.buffer), bias=False)

        def sliced(x, start, rows):
            bounds = net.ints([0, start, 0]), net.ints([1, rows, WIDTH])
            return net.op("SLICE", [x, *bounds], (1, rows, WIDTH))

        start = net.input(name="start", samples=np.zeros((1, 3), np.int32))
        mask, x = net.input(1, length, CONTEXT, name="mask"), net.input(1, length, WIDTH)
        operands = [net.input(1, CONTEXT, WIDTH, name="cache"), dense(x, "keys"), start]
        cache = outputs["cache"] = net.op("DYNAMIC_UPDATE_SLICE", operands)
        operands = [net.input(1, 2, WIDTH, name="window"), dense(x, "latest")]
        options = Options("ConcatenationOptions", axis=1)
        window = net.op("CONCATENATION", operands, (1, 2 + length, WIDTH), options)
        outputs["window"] = sliced(window, length, 2)
        if length > 1:
            return net.signature(key, **outputs)
        # No rule batches this operator.
        x = net.binary("ADD", x, net.op("ELU", [sliced(window, 0, 1)]))
        for n in range(3):
            options = Options("BatchMatMulOptions", adj_y=True)
            scores = net.op("BATCH_MATMUL", [dense(x, f"q{n}"), cache], mask.shape, options)
            shares = net.softmax(net.binary("ADD", scores, mask))
            mixed = net.op("BATCH_MATMUL", [shares, cache], x.shape, Options("BatchMatMulOptions"))
            x = net.binary("ADD", x, dense(mixed, f"o{n}"))
        return net.signature(key, logits=dense(x, "head"), **outputs)

    signatures = [signature("prefill", CHUNK), signature("decode", 1)]
    model = Model([each.subgraph for each in signatures], signatures)
    return model, Decoder(width=WIDTH, embeds=False).samples(PASSAGES)


def test_layers_that_share_a_cache_or_slide_a_window():
    assert_sees_the_prefilled_tokens(*sharing_a_cache())


@pytest.mark.slow
def test_both_signatures_come_to_the_last_layers_in_several_sweeps(monkeypatch):
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", 200_000)
    assert_sees_the_prefilled_tokens(Decoder().model(), Decoder().samples(PASSAGES))


def test_layers_that_share_a_cache_can_run_one_at_a_time():
    model, samples = sharing_a_cache()
    longer, stand_ins, _ = extended(model, samples)
    places = Cuts(longer, 0, fed_states(longer, samples)).places
    ops = [stand_in.op for w in own_layers(model) for stand_in in stand_ins[w.op]]
    assert len(ops) == 7 and {*map(longer.subgraphs[0].operators.index, ops)} <= {*places}


@pytest.mark.slow
def test_split_caches(tmp_path):
    bundle = read_bundle(Tiny(is_split=True, has_embedder=True).save(tmp_path))
    corpus = Corpus.read(bundle, model := bundle.model(bundle.main), TEXT[:2])
    requests = [Request(Products, w.input, w.patches) for w in own_layers(model)]
    samples = corpus.samples()
    length = 16 * sum(sample.entry == 0 for sample in samples)
    corpus.tokens = corpus.tokens[: length - len(corpus.start)]
    wanted, found = (
        Calibrator(each).measure(model, Stage(), requests)
        for each in (corpus.samples([[corpus.calls.decode] * length]), samples)
    )
    for request in requests:
        total = wanted[request].total
        np.testing.assert_allclose(found[request].total, total, atol=1e-4 * total.max())
