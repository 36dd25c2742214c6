"""Recipes on bundles: roles, sections, caches, and results that run in LiteRT-LM."""

from collections import Counter

import numpy as np
import pytest
from flatbuffers import flexbuffers

from ptq import Quantizer, inspect
from ptq.errors import RecipeError
from ptq.formats import model_bytes, read_model
from ptq.formats.litertlm import read_bundle
from ptq.graph import DType, Form, Model, Options
from tests.builder import Net, small_cnn
from tests.language.runtime import scores
from tests.language.tiny import BLOCKS, TEXT, Tiny
from tests.shortcuts import extended, quantized


def runtime_error(bundle, result, folder):
    result.save(path := folder / "result.litertlm")
    return np.abs(np.subtract(*scores(bundle, path))).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "recipe", "kl", "error"),
    [
        ("plain", "int8-dynamic", 0.001, 0.05),
        ("embedder", "int4-dynamic", 0.05, 0.3),
        ("other names", "int4-dynamic-accurate", 0.03, 0.3),
    ],
)
def test_results_run_in_litert_lm(bundles, tmp_path, variant, recipe, kl, error):
    result = Quantizer(bundles[variant]).quantize(recipe, TEXT[:2])
    assert result.report.target == "litert-lm"
    assert 0 < result.validate(TEXT[:2]).kl < kl
    assert 0 < result.report.kl < 2 * kl  # Where the text was fitted to, this is on other text.
    assert runtime_error(bundles[variant], result, tmp_path) < error
    bundle = read_bundle(result.to_bytes())
    tensors = [t for op in bundle.model(bundle.main).operators for t in op.operands]
    assert len({tensor.buffer for tensor in tensors if tensor.name == "k0"}) == 1
    assert all(tensor.is_float for tensor in tensors if tensor.name == "places")


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16"])
def test_a_narrow_cache_has_one_form_and_runs(bundles, tmp_path, dtype):
    path = bundles["other names"]
    result = quantized(
        path, extended("fp16", kv_cache=dtype), None if "float" in dtype else TEXT[:2]
    )
    bundle = read_bundle(result.to_bytes())
    entries = bundle.model(bundle.main).entries
    for name in entries[0].outputs:
        [form] = {side[name].form for entry in entries for side in (entry.inputs, entry.outputs)}
        assert form.dtype == dtype
    assert runtime_error(path, result, tmp_path) < (0.03 if dtype == "int8" else 0.003)


def with_gpu_composites():
    """One step of attention, whose caches only composites touch, as in an export for GPUs."""
    graphs = []

    def composite(net, name, inputs, body):
        inner = Net()
        copies = [
            inner.input(name=t.name, samples=np.zeros((1, *t.shape), t.dtype.value)) for t in inputs
        ]
        results = body(inner, *copies)
        graphs.append(inner.signature(**{t.name: t for t in results}).subgraph)
        attributes = tuple(flexbuffers.Dumps({"cache_size": 8}))
        options = Options(
            "StableHLOCompositeOptions",
            name=name,
            decomposition_subgraph_index=len(graphs),
            composite_attributes=attributes,
        )
        return net.op_n("STABLEHLO_COMPOSITE", inputs, [t.shape for t in results], options)

    def write(net, k, v, corner, *caches):
        pairs = zip(caches, (k, v), strict=True)
        return [net.op("DYNAMIC_UPDATE_SLICE", [*pair, corner]) for pair in pairs]

    def multiply(net, x, cache):
        options = Options("BatchMatMulOptions", adj_y=True)
        return [net.op("BATCH_MATMUL", [x, cache], (1, 1, 8), options)]

    net = Net()
    x = net.input(1, 1, 32)
    corner = net.input(name="corner", samples=np.tile(np.int32([0, 3, 0]), (net.count, 1)))
    caches = [net.input(name=name, samples=np.zeros((net.count, 1, 8, 32), "f")) for name in "kv"]
    k, v = composite(net, b"odml.cache_update", [x, net.dense(x), corner, *caches], write)
    [y] = composite(net, b"odml.runtime_bmm", [x, k], multiply)
    signature = net.signature(y=y, k=k, v=v)
    return model_bytes(Model([signature.subgraph, *graphs], [signature])), net.data


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_narrow_cache_passes_through_composites_that_know_its_scale(dtype):
    model, data = with_gpu_composites()
    recipe = extended("int8-dynamic", kv_cache=dtype)
    result = quantized(model, recipe, data, target="litert-lm-gpu")
    assert result.validate(data).snr_db > 35
    [entry] = read_model(result.to_bytes()).entries
    k, v = entry.outputs["k"], entry.outputs["v"]
    assert k.dtype == v.dtype == entry.inputs["k"].dtype == dtype
    found = [
        flexbuffers.Loads(bytes(op.option("composite_attributes")))
        for op in (k.producer, *k.readers)
    ]
    expected = [{}, {}]
    if dtype == "int8":
        expected = [{"scale_k": k.form.step, "scale_v": v.form.step}, {"scale": k.form.step}]
    assert found == [{"cache_size": 8} | each for each in expected]


def test_the_gpu_backend_shares_a_table_in_blocks_and_takes_no_int16_cache(bundle):
    result = quantized(bundle, "int4-dynamic", target="gpu")
    written = read_bundle(result.to_bytes())
    tables = [t for t in written.model(written.main).tensors if t.name == "table"]
    assert len({(table.buffer, table.form.block_size) for table in tables}) == 1 < len(tables)
    assert not inspect(result.to_bytes(), target="gpu").problems
    with pytest.raises(RecipeError, match="litert-lm-gpu takes no int16"):
        Quantizer(bundle).plan(extended("int4-dynamic", kv_cache="int16"), target="gpu")


def test_a_cache_that_another_section_reads_stays_float(tmp_path):
    path = Tiny().save(tmp_path, mtp_drafter=Tiny().main())
    with pytest.raises(RecipeError, match="mtp_drafter reads the cache"):
        quantized(path, extended("int8-dynamic", kv_cache="float16"))


def test_a_section_with_a_qdq_pair_is_quantized(tmp_path):
    net = Net()
    x = net.input(1, 64)
    rounded = net.op("QUANTIZE", [x])
    rounded.form = Form.per_tensor(DType.INT8, 0.05)
    y = net.dense(net.op("DEQUANTIZE", [rounded], dtype="float32"), 32)
    path = Tiny().save(tmp_path, vision_encoder=net.bytes(y=y))
    result = Quantizer(path).quantize("int8-dynamic", TEXT[:2])
    for report in (result.report, Quantizer(path).plan("int8-dynamic")):
        [op] = [op for op in report.operators if op.section == "vision_encoder"]
        assert (op.type, op.weights) == ("FULLY_CONNECTED", (32, 64)) and "int8 weights" in op.got
    assert any("vision_encoder: no text reaches it" in note for note in result.report.notes)


def test_only_a_bundle_has_the_keys_of_sections(bundle):
    single, several = (
        Quantizer(model).plan("int8-dynamic").model_dump() for model in (small_cnn()[0], bundle)
    )
    figures = {"kl", "perplexity", "float_perplexity", "checked_tokens"}
    assert several.keys() - single.keys() == {"sections", *figures}
    added = several["operators"][0].keys() - single["operators"][0].keys()
    assert added == {"section", "signature", "role", "weights"}


def test_roles_come_from_the_graph(bundle):
    operators = Quantizer(bundle).plan("int8-dynamic").operators
    found = Counter((op.signature, op.role) for op in operators if op.role)
    assert found == {
        ("decode", "embedding"): 1,
        ("decode", "attention"): 4 * BLOCKS,
        ("decode", "feed_forward"): 3 * BLOCKS,
        ("decode", "head"): 1,
        ("prefill_16", "embedding"): 1,
        ("prefill_16", "attention"): 4 * BLOCKS - 2,
        ("prefill_16", "feed_forward"): 3 * BLOCKS - 3,
    }


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"role": ["embedding", "head"]}, {("embedder", "embedding"), ("prefill_decode", "head")}),
        ({"role": "feed-forward"}, {("prefill_decode", "feed_forward")}),
        ({"section": "tf_lite_embedder"}, {("embedder", "embedding")}),
        ({"layer": -1}, {("prefill_decode", "head")}),
        ({"name": "embedding_lookup"}, {("embedder", "embedding")}),
    ],
)
def test_rules_select_across_sections(bundles, select, expected):
    recipe = extended("int8-dynamic", {"select": select, "weights": {"dtype": "int4"}})
    operators = Quantizer(bundles["embedder"]).plan(recipe).operators
    assert {(op.section, op.role) for op in operators if "int4" in op.got} == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rules": [{"select": {"section": "embeder"}}]}, "did you mean 'embedder'"),
        ({"rules": [{"select": {"section": "embedder", "role": "head"}}]}, "no layer is found"),
        ({"rules": [{"select": {"name": "nowhere"}}]}, "matches no operator"),
        ({"rules": [{"select": {"role": "atention"}}]}, "did you mean 'attention'"),
        ({"io": "int8"}, "use `kv_cache`"),
    ],
)
def test_wrong_recipes_are_refused(bundles, keys, message):
    with pytest.raises(RecipeError, match=message):
        Quantizer(bundles["embedder"]).plan({"extends": "int8-dynamic", **keys})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rules": [{"select": {"section": "embedder"}}]}, "has sections"),
        ({"rules": [{"select": {"role": "head"}}]}, "no layer is found"),
        ({"kv_cache": "float16"}, "kv_cache: the model has no"),
    ],
)
def test_other_models_refuse_these_keys(keys, message):
    with pytest.raises(RecipeError, match=message):
        Quantizer(small_cnn()[0]).plan({"extends": "int8-dynamic", **keys})
