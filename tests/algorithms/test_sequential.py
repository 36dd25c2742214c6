from itertools import chain

import numpy as np
import pytest

from ptq import Quantizer
from ptq.calibration import Calibrator
from ptq.data import Samples, load_samples
from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Tensor
from ptq.pipeline import Pipeline
from ptq.planning.job import Cache, Job
from ptq.recipe.loading import load_recipe
from ptq.runtime.backends import open_backend
from tests.builder import Net, small_cnn
from tests.decoders import Decoder, with_caches
from tests.judges import worst_snr
from tests.runtime.segment_cases import MODELS, built
from tests.shortcuts import extended, quantized

SEQUENTIAL = {"weights": {"dtype": "int4", "rounding": "gptq", "sequential": True}}
PLAIN = {"weights": {"sequential": False}}


@pytest.mark.slow
def test_each_method_lowers_the_error_of_a_language_model():
    decoder, recipe = Decoder(), "int4-channel-accurate"
    content, samples = model_bytes(decoder.model()), decoder.samples(96)
    recipes = extended(recipe, PLAIN, prepare=[]), extended(recipe, PLAIN), recipe

    def logits(content):
        model = read_model(content)
        runs = with_caches(model, decoder.passages(24, seed=2), open_backend("litert", model, 1))
        return np.stack([found["logits"] for sample, found in runs if sample.entry])

    results = (quantized(content, each, samples).to_bytes() for each in recipes)
    plain, rotated, both = (np.square(logits(each) - logits(content)).mean() for each in results)
    assert both < rotated < 0.9 * plain


@pytest.mark.parametrize("rounding", ["gptq", "nearest"])
def test_later_layers_take_up_the_error_of_an_earlier_one(rounding):
    net = Net(count=64)
    x = net.input(16, 16)
    x = net.dense(net.dense(x, 16, bias=False), 16, bias=False)
    content = net.bytes(y=x)
    rules = [
        {"weights": {"rounding": rounding, "sequential": True}},
        {"select": {"layer": 0}, "weights": {"dtype": "int4"}},
    ]
    plain, sequential = (
        worst_snr(content, quantized(content, {"rules": each}, net.data).to_bytes(), net.data)
        for each in ([*rules, PLAIN], rules)
    )
    assert sequential > plain + 1


def test_a_table_that_is_also_the_head_stays_near_for_its_lookups():
    """The head's inputs hardly vary in most directions, into which GPTQ would move much error."""
    rng, net = np.random.default_rng(0), Net(count=32)
    values = rng.standard_normal((64, 32), np.float32)
    table = Tensor.constant("table", values)
    tokens = net.input(samples=rng.integers(64, size=(32, 16), dtype=np.int32)[:, None])
    rows = net.op(
        "EMBEDDING_LOOKUP",
        [net.op("RESHAPE", [tokens, net.ints([16])], (16,), dtype="int32"), table],
        (16, 32),
    )
    hidden = net.dense(net.dense(rows, 12, bias=False), 32, bias=False)
    content = net.bytes(logits=net.dense(hidden, weights=table, bias=False))

    def error(*rules):
        result = read_model(
            quantized(content, {"rules": [SEQUENTIAL, *rules]}, net.data).to_bytes()
        )
        [found, *_] = (t for t in result.tensors if t.shape == table.shape and t.is_constant)
        return np.square(found.real() - values).mean()

    nearest = error({"weights": {"rounding": "nearest"}})
    assert nearest < error() < 1.5 * nearest


def test_the_order_of_passages_does_not_matter():
    decoder = Decoder(depth=1)
    content, passages = model_bytes(decoder.model()), list(decoder.passages(4))
    first, second = (
        quantized(content, "int4-dynamic-accurate", Samples.spool(chain(*each))).to_bytes()
        for each in (passages, passages[::-1])
    )
    assert first == second


def test_statistics_give_plain_gptq_unless_all_samples_come_with_them():
    content, data = small_cnn(count=8)
    statistics = Quantizer(content).calibrate("int4-static", data)
    plain = quantized(content, extended("int4-static", PLAIN), data).to_bytes()
    for given in (None, {"x": data["x"][:2]}):
        result = quantized(content, "int4-static", given, statistics=statistics)
        assert result.to_bytes() == plain
        assert any(note.startswith("sequential: left out") for note in result.report.notes)
    backwards = quantized(content, "int4-static", {"x": data["x"][::-1]}, statistics=statistics)
    assert backwards.to_bytes() == quantized(content, "int4-static", data).to_bytes() != plain


def test_earlier_plans_are_reused_and_do_not_change_the_bytes():
    content, data = small_cnn(count=8)
    model = read_model(content)

    def planned(cache, *rules):
        job = Job.checked(load_recipe({"rules": [SEQUENTIAL, *rules]}), model)
        return Pipeline(cache, job).quantize()[0]

    def stored(result):
        return [op.inputs[0].buffer for op in result.operators if op.kind == "DEQUANTIZE"]

    used, fresh = (Cache(model, Calibrator(load_samples(data, model))) for _ in range(2))
    wider = {"select": {"layer": 2}, "weights": {"dtype": "int8"}}
    for base, kept in [([PLAIN], [1, 1, 0, 1, 1]), ([], [1, 1, 0, 0, 0])]:
        before, after = planned(used, *base), planned(used, *base, wider)
        assert [a is b for a, b in zip(stored(before), stored(after), strict=True)] == kept
    assert model_bytes(after) == model_bytes(planned(fresh, wider))


@pytest.mark.parametrize("name", MODELS)
def test_loops_variables_and_shared_weights(name):
    model, data = built(MODELS[name])
    content = model_bytes(model)
    assert quantized(content, {"rules": [SEQUENTIAL]}, data).to_bytes()


def test_an_infinite_mask_is_no_error_to_take_up():
    net = Net()
    x, shown = net.input(4, 16), np.float32([0] * 3 + [1] * 13)
    mask = net.op("LOG", [net.input(name="shown", samples=np.broadcast_to(shown, (32, 4, 16)))])
    content = net.bytes(y=net.softmax(net.binary("ADD", net.dense(net.dense(x), 16), mask)))
    recipe = {"rules": [SEQUENTIAL, {"weights": {"bias_correction": True}}]}
    assert worst_snr(content, quantized(content, recipe, net.data).to_bytes(), net.data) > 15


@pytest.mark.slow
@pytest.mark.parametrize("start", ["int4-channel-accurate", extended("int4-channel-accurate")])
def test_a_repair_of_a_rotated_model_rounds_in_parallel(tmp_path, start):
    decoder = Decoder(depth=1)
    model = decoder.model()
    runs = with_caches(model, decoder.passages(2), open_backend("litert", model))
    data = [sample.inputs for sample, _ in runs if sample.entry]
    quantizer = Quantizer(model_bytes(Model(model.subgraphs[1:], model.signatures[1:])))
    result = quantizer.quantize(start, data, min_snr=25)
    result.save_recipe(path := tmp_path / "repaired.yaml")
    assert result.report.repairs and "sequential: true" not in path.read_text()
    assert quantizer.quantize(path, data, check=False).to_bytes() == result.to_bytes()
