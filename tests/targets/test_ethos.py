"""The limits of the Ethos-U NPUs and the rewrites around them, against Vela and LiteRT."""

import os
from functools import cache

import numpy as np
import pytest

from ptq import Quantizer
from ptq.errors import RecipeError
from ptq.formats import read_model
from ptq.targets import load_target, violations
from tests.builder import Net
from tests.judges import UNDELEGATED, outputs, snr
from tests.ops.cases import CASES
from tests.shortcuts import quantized
from tests.targets.required import accepted
from tests.targets.shapes import (
    arg_max,
    conv,
    index,
    pad,
    pool,
    reduce,
    resize,
    transpose,
    transpose_conv,
)
from tests.targets.toolchains import NPUS, left_on_cpu_by_vela, needs
from tests.targets.variations import FAMILIES, variation

needs_vela = needs("ethosu", "ethos-u-vela")
SEEDS = range(int(os.environ.get("PTQ_VELA_VARIATIONS", 0)))
wide = pytest.mark.skipif(not SEEDS, reason="takes minutes; see `make test-vela`")
FLOAT = {"rules": [{"mode": "float"}]}
CENTRES, ALL = "half_pixel_centers", slice(None)
PARTLY_ON_U55 = ("pool", "arg_max")
"""The families in which some variations cannot be rewritten for the U55."""

# On an image of 6 by 6, each is beyond a limit of the U55.
BEYOND = {
    "stride": lambda n, x: conv(n, x, 5, 4, activation="RELU"),
    "stride_after_pad": lambda n, x: conv(
        n, pad(n, x, (0, 0), (3, 3), (3, 3), (0, 0)), 7, 4, "VALID"
    ),
    "stride_with_dilation": lambda n, x: conv(n, x, 2, (4, 1), "VALID", dilation=2),
    "stride_with_groups": lambda n, x: conv(n, x, 2, 4, "VALID", groups=2),
    "depthwise_stride": lambda n, x: conv(n, x, 5, (4, 5), multiplier=2),
    "max_pool_stride": lambda n, x: pool(n, x, "MAX", 5, 4),
    "average_pool_stride": lambda n, x: pool(n, x, "AVERAGE", 3, 4, activation="RELU"),
    "average_pool_window": lambda n, x: pool(n, x, "AVERAGE", (9, 3)),
    "global_pool": lambda n, x: pool(n, x, "AVERAGE", 10, 10),
    "transposed_stride": lambda n, x: transpose_conv(n, x, 5, (3, 4), activation="RELU"),
    "transposed_size": lambda n, x: transpose_conv(n, x, 3, 2, "VALID", odd=1, bias=False),
    "mean_of_channels": lambda n, x: reduce(n, x, "MEAN", (-1,), keep_dims=False),
    "mean_of_far_axes": lambda n, x: reduce(n, x, "MEAN", (1, 3)),
    "bilinear_half": lambda n, x: resize(n, x, "BILINEAR", 3, CENTRES),
    "bilinear_up": lambda n, x: resize(n, x, "BILINEAR", (24, 18), CENTRES),
    "bilinear_without_centres": lambda n, x: resize(n, x, "BILINEAR", 18),
    "bilinear_any": lambda n, x: resize(n, x, "BILINEAR", (4, 13), "align_corners"),
    "nearest": lambda n, x: resize(n, x, "NEAREST_NEIGHBOR", (9, 18), CENTRES),
    "backwards": lambda n, x: index(n, x, ALL, 2, slice(4, None, -2)),
    "channel_stride": lambda n, x: index(n, x, ALL, ALL, ALL, slice(1, None, 2)),
    "reverse": lambda n, x: n.op("REVERSE_V2", [x, n.ints([2])]),
    "arg_max_of_rows": lambda n, x: arg_max(n, x, 1, "int64"),
}


@cache
def beyond_limits(free_batch=False):
    net = Net(count=4)
    x = net.input(1, 6, 6, 4)
    x.shape_signature = (-1, 6, 6, 4) if free_batch else None
    return net.bytes(**{name: build(net, x) for name, build in BEYOND.items()}), net.data


@pytest.fixture(scope="module")
def float_u55(tmp_path_factory):
    """It has the same limits, but leaves the rewrites in float, where they must be exact."""
    (path := tmp_path_factory.mktemp("targets") / "float-u55.yaml").write_text(
        "extends: ethos-u55\nio: float32\n"
        "kernels: [{mode: float, except_ops: [GATHER, REVERSE_V2]}]"
    )
    return path


def assert_same_values(model, content, data):
    want = outputs(model, data, UNDELEGATED)
    for name, values in outputs(content, data, UNDELEGATED).items():
        np.testing.assert_allclose(values, want[name], 1e-5, 1e-5, err_msg=name, strict=True)


def test_rewrites_keep_the_values_and_a_free_batch(float_u55):
    model, data = beyond_limits(free_batch=True)
    content = quantized(model, FLOAT, target=float_u55).to_bytes()
    assert_same_values(model, content, data)
    together = outputs(content, {"x": data["x"].swapaxes(0, 1)}, UNDELEGATED)
    for name, values in outputs(model, data).items():
        np.testing.assert_allclose(together[name][0], values[:, 0], 1e-5, 1e-5, err_msg=name)


@needs_vela
@pytest.mark.parametrize(
    ("target", "recipe"),
    [("ethos-u55", "int8-static"), ("ethos-u55", "int16x8"), ("ethos-u85", "int8-static")],
)
def test_vela_places_the_rewrites_and_they_stay_near_float(target, recipe):
    model, data = beyond_limits(free_batch=True)
    content = quantized(model, recipe, data, target=target).to_bytes()
    assert left_on_cpu_by_vela(content, target)[0] == 0
    want, got = outputs(model, data), outputs(content, data)
    assert (want.pop("arg_max_of_rows") == got["arg_max_of_rows"]).mean() > 0.9
    assert [name for name in want if snr(want[name], got[name]) < 28] == []


def test_the_check_of_any_model_finds_each_case(float_u55):
    model = read_model(beyond_limits()[0])
    found = {each.op.outputs[0] for each in violations(model, load_target(float_u55))}
    assert found == set(model.subgraphs[0].outputs)


def test_what_is_within_the_limits_stays_as_it_is():
    net = Net()
    x = net.input(1, 12, 12, 4)
    model = net.bytes(
        patches=conv(net, x, 4, 4),
        whole=pool(net, x, "AVERAGE", 12, 12),
        tokens=reduce(net, net.reshape(x, 1, 144, 4), "MEAN", (2,)),
        line=transpose_conv(net, net.reshape(x, 1, 1, 144, 4), (1, 3), (1, 2)),
        double=resize(net, x, "BILINEAR", 24, CENTRES),
    )
    for target in NPUS:
        notes = Quantizer(model).plan("int8-static", target=target).notes
        assert [note for note in notes if note.startswith("lower_")] == []


@needs_vela
def test_a_long_arg_max_finds_the_first_of_equal_maxima():
    net = Net()
    x = net.input(samples=net.rng.integers(0, 100, (16, 2, 300)).astype(np.float32))
    model = net.bytes(y=arg_max(net, x))
    content = quantized(model, "int8-static", net.data, target="ethos-u").to_bytes()
    assert (outputs(content, net.data)["y"] == net.data["x"].argmax(-1)).all()
    assert left_on_cpu_by_vela(content)[0] == 0


def test_large_tensors_are_divided(float_u55):
    net = Net(count=1)
    x = net.input(2, 257, 256, 2)
    model = net.bytes(shares=net.softmax(x), turned=transpose(net, x, 3, 2, 1, 0))
    content = quantized(model, FLOAT, target=float_u55).to_bytes()
    assert content != quantized(model, FLOAT).to_bytes()
    assert_same_values(model, content, net.data)


def _free_height(net, x):
    x.shape_signature = (1, -1, *x.shape[2:])
    return conv(net, x, 5, 4)


def _computed_start(net, x):
    start = net.input(name="start", samples=np.zeros((1, 2), np.int32))
    return net.op("SLICE", [x, start, net.ints([1, 2])], (1, 2))


@pytest.mark.parametrize(
    ("shape", "build", "limit"),
    [
        ((1, 200), lambda n, x: arg_max(n, x, 1, "int64"), "axis length of 200 is above 127"),
        ((1, 65537), lambda n, x: n.dense(x, 1), "term count of 65537 is above 65536"),
        ((1, 300, 1, 1), lambda n, x: pool(n, x, "MAX", (257, 1)), "height of 257 is above 256"),
        ((1, 6, 6, 1), _free_height, "fixed sizes"),
        ((1, 4), _computed_start, "as constants"),
        ((4,), lambda n, x: reduce(n, x, "SUM", (0,), keep_dims=False), "rank 0"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_with_its_limit(shape, build, limit):
    net = Net(count=1)
    model = net.bytes(y=build(net, net.input(*shape)))
    with pytest.raises(RecipeError, match=f"(?s)cannot run on ethos-u55.*{limit}"):
        Quantizer(model).plan("int8-static", target="ethos-u55")


def accepted_variations(family, seed):
    """The result for each NPU that accepts a variation. Fails if one wrongly refuses it."""
    model, data = variation(family, seed)
    recipe, results = "int8-static" if seed % 3 else "int16x8", {}
    for target in NPUS:
        try:
            results[target] = quantized(model, recipe, data, target=target).to_bytes()
        except RecipeError as error:
            assert f"cannot run on {target}" in str(error)
            assert target == "ethos-u55" and family in PARTLY_ON_U55, error
    return results


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_npus_accept_most_variations(family):
    assert sum("ethos-u55" in accepted_variations(family, seed) for seed in range(8)) >= 6


@wide
@needs_vela
@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("key", CASES)
def test_vela_places_each_operator_that_is_accepted(key, target):
    for content, report in accepted(key, target)[2].items():
        assert left_on_cpu_by_vela(content, target)[0] == 0, report


@wide
@needs_vela
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_vela_places_each_variation_that_is_accepted(family, seed, float_u55):
    model, data = variation(family, seed)
    for target, content in accepted_variations(family, seed).items():
        assert left_on_cpu_by_vela(content, target)[0] == 0, target
        if target == "ethos-u55":
            assert_same_values(model, quantized(model, FLOAT, target=float_u55).to_bytes(), data)
