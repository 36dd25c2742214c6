import numpy as np
import pytest

from ptq.calibration import Workers, calibrator
from ptq.calibration.decode_only import Extended
from ptq.calibration.store import Key
from ptq.data import Samples
from ptq.runtime.activations import fed_states
from ptq.runtime.backends import open_backend
from tests.calibration.test_sweeps import measured
from tests.decoders import Decoder, with_caches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nbytes", "jobs", "suffix"), [(1 << 30, 1, ""), (20_000, 2, ""), (100_000, 1, "_out")]
)
def test_inputs_that_samples_lack_come_from_the_call_before(monkeypatch, nbytes, jobs, suffix):
    decoder = Decoder(suffix=suffix)
    model = decoder.model()
    runs = with_caches(model, decoder.passages(3), open_backend("litert", model), suffix)
    expected = measured(model, Samples.spool(sample for sample, _ in runs), Workers())
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", nbytes)
    # Or the last layers would see other tokens.
    monkeypatch.setattr(calibrator, "extended", lambda model, _: Extended(model, {}))
    found = measured(model, decoder.samples(3), Workers(jobs))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_no_cache_is_stored_and_little_runs_twice(monkeypatch):
    decoder = Decoder(depth=8)
    model = decoder.model()
    states = fed_states(model, decoder.samples(1))
    keys = [
        Key("", "Range", number, graph.tensors.index(op.outputs[0]), None)
        for number, graph in enumerate(model.subgraphs)
        for op in graph.operators
    ]
    monkeypatch.setattr(calibrator, "SWEEP_BYTES", 300_000)
    found = list(
        calibrator.sweeps(model, dict.fromkeys(keys, 0), range(len(model.entries)), states)
    )
    caches = {f"{s.subgraph}.{model.subgraphs[s.subgraph].tensors.index(s.output)}" for s in states}
    assert len(found) > 3
    assert not any(caches.intersection(one.stored) for one in found)
    assert sum(len(one.model.operators) for one in found) < 1.3 * len(model.operators)


def test_the_canonical_order_keeps_passages_whole():
    decoder = Decoder()
    model, passages = decoder.model(), list(decoder.passages(4))
    orders = [
        Samples.spool(call for calls in each for call in calls).in_canonical_order(model)
        for each in (passages, passages[::-1])
    ]
    assert orders[0].numbers == orders[1].numbers
    assert [[s.inputs["start"][1] for s in each] for each in orders[0].passages(model)] == [
        [0, 8, *range(16, 24)]
    ] * 4
