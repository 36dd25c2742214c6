"""gpu, qnn and litert-2.14 on their real runtimes. Each has a make target, and skips without it."""

from itertools import product

import pytest

from ptq.formats import read_model
from tests.builder import small_cnn
from tests.ops.cases import CASES
from tests.targets import destinations
from tests.targets.destinations import (
    INT4_STATIC,
    agreement,
    is_fast,
    needs_gpu,
    needs_old,
    results,
)
from tests.targets.layers import LAYERS
from tests.targets.toolchains import needs

needs_qnn = needs("onnxruntime_qnn", "onnxruntime-qnn; see `make test-qnn`")
LEAST_DB = 20


def _cnn(net):
    model, net.data = small_cnn(count=4)
    return read_model(model)


MODELS = {"cnn": _cnn, **LAYERS, **CASES}


@needs_old
@pytest.mark.parametrize("key", MODELS)
def test_old_runtime_computes_what_its_target_allows_and_what_claims_to_need_no_more(key):
    recipes = ["int8-static", "int16x8", INT4_STATIC, "int8-dynamic", "int4-dynamic"]
    recipes += ["int8-weight-only", "int4-weight-only", "fp16"]
    data, planned = results(MODELS[key], ["litert", "litert-2.14"], recipes)
    assert all(_is_old(report) or report.target == "litert" for report in planned.values())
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
    recipes = ["int8-static", "int8-dynamic", "int8-weight-only", "int4-dynamic", "fp16"]
    data, planned = results(MODELS[key], ["gpu"], recipes)
    runs = destinations.run_on_gpu(planned, data)
    for (content, report), (found, is_whole) in zip(planned.items(), runs, strict=True):
        assert agreement(content, data, found) > LEAST_DB, report
        assert is_whole or (key != "cnn" and not is_fast(content, "gpu")), report


@needs_qnn
@pytest.mark.parametrize("key", MODELS)
def test_qnn_computes_what_its_target_allows_and_takes_what_it_calls_fast(key):
    data, planned = results(MODELS[key], ["qnn"], ["int8-static", "int16x8", INT4_STATIC])
    for content, report in planned.items():
        found, is_whole = destinations.run_on_qnn(content, data)
        assert agreement(content, data, found) > LEAST_DB, report
        # The result of SHAPE is a constant, which leaves the NPU nothing to do.
        assert is_whole or key == "SHAPE" or not is_fast(content, "qnn"), report


@needs_qnn
@pytest.mark.parametrize("key", ["cnn", "dead_channel", "free_batch", "relu6"])
def test_qnn_takes_the_export_of_a_result_for_the_default_target(key):
    data, planned = results(MODELS[key], ["litert"], ["int8-static", "int16x8"])
    for content, report in planned.items():
        found, is_whole = destinations.run_on_qnn(content, data)
        assert is_whole and agreement(content, data, found) > LEAST_DB, report
