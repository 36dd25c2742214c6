"""Targets on their real runtimes. Each has a make target, and skips without it."""

from itertools import product

import pytest

from tests.pruned import pruned_cnn
from tests.shortcuts import kinds, quantized
from tests.targets import apps, destinations
from tests.targets.destinations import agreement, is_fast, needs_gpu, needs_old
from tests.targets.required import MODELS, RECIPES, STATIC, accepted
from tests.targets.toolchains import needs

needs_qnn = needs("onnxruntime_qnn", "onnxruntime-qnn; see `make test-qnn`")
LEAST_DB = 20


@needs_old
@pytest.mark.parametrize("key", MODELS)
def test_old_runtime_computes_what_its_target_allows_and_what_claims_to_need_no_more(key):
    _, data, for_old = accepted(key, "litert-2.14")
    assert all(map(_is_old, for_old.values()))
    planned = accepted(key, "litert", RECIPES["litert-2.14"])[2] | for_old
    old = [content for content, report in planned.items() if _is_old(report)]
    for content, found in zip(old, destinations.run_on_old(old, data), strict=True):
        assert agreement(content, data, found) > LEAST_DB, planned[content]


@needs_old
@pytest.mark.parametrize("io", ["float32", "int8", "uint8", "int16"])
def test_old_runtime_converts_between_any_types(io):
    for first, second, target in product(*2 * [["int8", "int16"]], ["litert", "litert-2.14"]):
        model, data, result = destinations.mixed_types(first, second, io, target)
        assert _is_old(result.report) or target == "litert"
        if _is_old(result.report):
            [found] = destinations.run_on_old([result.to_bytes()], data)
            assert agreement(model, data, found) > 30, result.report


def _is_old(report):
    return [*map(int, report.needs_runtime.split("."))] <= [2, 14, 0]


@needs_gpu
@pytest.mark.parametrize("key", MODELS)
def test_gpu_computes_what_its_target_allows_and_takes_what_it_calls_fast(key):
    _, data, planned = accepted(key, "gpu")
    runs = destinations.run_on_gpu(planned, data)
    for (content, report), (found, is_whole) in zip(planned.items(), runs, strict=True):
        assert agreement(content, data, found) > LEAST_DB, report
        assert is_whole or (key != "cnn" and not is_fast(content, "gpu")), report


@apps.needs_litert_js
@pytest.mark.parametrize("key", MODELS)
def test_litert_js_computes_what_its_target_allows(key):
    _, data, planned = accepted(key, "litert-js")
    for content, found in zip(planned, apps.run_on_litert_js(planned, data), strict=True):
        assert agreement(content, data, found) > LEAST_DB, planned[content]


@apps.needs_mediapipe
@pytest.mark.parametrize("key", MODELS)
def test_mediapipe_computes_what_its_target_allows(key):
    _, data, planned = accepted(key, "mediapipe")
    for content, found in zip(planned, apps.run_on_mediapipe(planned, data), strict=True):
        assert agreement(content, data, found) > LEAST_DB, planned[content]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(apps.run_on_litert_js, marks=apps.needs_litert_js),
        pytest.param(apps.run_on_mediapipe, marks=apps.needs_mediapipe),
        pytest.param(destinations.run_on_old, marks=needs_old),
    ],
)
def test_a_pruned_cnn_stays_sparse_and_right(run, dtype):
    model, data = pruned_cnn(dtype)
    recipes = "fp16", "int8-weight-only", "int8-dynamic", "int8-static"
    results = [quantized(model, recipe, data) for recipe in recipes]
    assert all("DENSIFY" in kinds(result) for result in results[:3])
    contents = [result.to_bytes() for result in results]
    for content, found in zip(contents, run(contents, data), strict=True):
        assert agreement(content, data, found) > 30


@needs_qnn
@pytest.mark.parametrize("key", MODELS)
def test_qnn_computes_what_its_target_allows_and_takes_what_it_calls_fast(key):
    _, data, planned = accepted(key, "qnn")
    for content, report in planned.items():
        found, is_whole = destinations.run_on_qnn(content, data)
        assert agreement(content, data, found) > LEAST_DB, report
        # The result of SHAPE is a constant, which leaves the NPU nothing to do.
        assert is_whole or key == "SHAPE" or not is_fast(content, "qnn"), report


@needs_qnn
@pytest.mark.parametrize("key", ["cnn", "dead_channel", "free_batch", "relu6"])
def test_qnn_takes_the_export_of_a_result_for_the_default_target(key):
    _, data, planned = accepted(key, "litert", STATIC)
    for content, report in planned.items():
        found, is_whole = destinations.run_on_qnn(content, data)
        assert is_whole and agreement(content, data, found) > LEAST_DB, report
