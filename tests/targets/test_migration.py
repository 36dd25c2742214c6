"""Target files that were written for earlier commits open with the same meaning."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from ptq.errors import RecipeError
from ptq.graph import DType, Form, Operator, Options, Tensor
from ptq.ops import Precision
from ptq.targets import Status, load_target
from ptq.targets.migration import TRAITS
from tests.recurrent_layers import lstm, svdf
from tests.targets.shapes import arg_max, conv, index, reduce, resize, transpose_conv
from tests.targets.test_limits import operator_of, target_of

ALL = slice(None)
STATIC = Precision("static", DType.INT8, "tensor", DType.INT8)


def image(net, side=6):
    return net.input(1, side, side, 4)


def bare(kind, *inputs, options=None):
    """The output of an operator that no runtime has to run."""
    output = Tensor("y", inputs[0].shape)
    output.producer = Operator(kind, list(inputs), [output], options)
    return output


def vector(dtype="float32", shape=(4,), **fields):
    return Tensor("x", shape, Form(DType(dtype)), **fields)


def zero_point(zero):
    return Tensor("x", (4,), Form.per_tensor(DType.INT8, 1, zero))


def dense(net, shape, weights):
    return bare("FULLY_CONNECTED", net.input(*shape), net.weights(*weights))


# For each key of a limit: a function that builds an operator that it applies to, or not.
KEYS = {
    "traits: backwards": lambda n, yes: index(n, image(n), ALL, slice(None, None, 1 - 2 * yes)),
    "traits: biased": lambda n, yes: transpose_conv(n, image(n), 2, 2, bias=yes),
    "traits: boolean": lambda n, yes: bare("NEG", vector("bool" if yes else "int32")),
    "traits: changing_depth": lambda n, yes: conv(n, image(n), multiplier=1 + yes),
    "traits: computed_parameters": lambda n, yes: bare(
        "RESHAPE", vector(), vector("int32") if yes else n.ints([4])
    ),
    "traits: computed_weights": lambda n, yes: bare(
        "FULLY_CONNECTED", vector(), vector() if yes else n.weights(4, 4)
    ),
    "traits: constant_operand": lambda n, yes: bare(
        "ADD", vector(), n.const(np.ones(4)) if yes else vector()
    ),
    "traits: dilated": lambda n, yes: conv(n, image(n), dilation=(1, 1 + yes)),
    "traits: empty": lambda n, yes: bare("NEG", vector(shape=(2, 1 - yes))),
    "traits: flat_slope": lambda n, yes: bare(
        "LEAKY_RELU", vector(), options=Options("LeakyReluOptions", alpha=-1 / (256 + yes))
    ),
    "traits: flattening": lambda n, yes: dense(n, (2, 4), (8, 4 + 4 * yes)),
    "traits: follows_pad": lambda n, yes: bare(
        "NEG", bare("RESHAPE", bare("PAD" if yes else "ABS", vector()))
    ),
    "traits: free_size": lambda n, yes: bare(
        "NEG", vector(shape=(1, 1), shape_signature=(1, -1) if yes else (-1, 1))
    ),
    "traits: grouped": lambda n, yes: conv(n, image(n), groups=1 + yes),
    "traits: inner_axis": lambda n, yes: arg_max(n, image(n), 3 - yes),
    "traits: int64": lambda n, yes: bare("NEG", vector("int64" if yes else "int32")),
    "traits: irregular_scale": lambda n, yes: resize(n, image(n), "BILINEAR", 12 + 6 * yes),
    "traits: irregular_size": lambda n, yes: transpose_conv(n, image(n), 2, 2, odd=int(yes)),
    "traits: large": lambda n, yes: bare("NEG", vector(shape=(1024 + yes,))),
    "traits: merging_rows": lambda n, yes: dense(n, (2, 1 + yes, 4), (8, 4)),
    "traits: nested_indices": lambda n, yes: bare(
        "GATHER", vector(), n.ints([[0]] if yes else [0])
    ),
    "traits: odd_depth": lambda n, yes: dense(n, (1, 4 + yes), (8, 4 + yes)),
    "traits: padded": lambda n, yes: conv(n, image(n), 1 + yes),
    "traits: pointwise": lambda n, yes: conv(n, image(n), (1, 2 - yes)),
    "traits: reduces_channels": lambda n, yes: reduce(n, image(n), "MEAN", (2 + yes,)),
    "traits: scalar": lambda n, yes: reduce(n, n.input(4), "SUM", (0,), keep_dims=not yes),
    "traits: second_zero_point": lambda n, yes: bare("DIV", zero_point(1), zero_point(int(yes))),
    "traits: single_step": lambda n, yes: lstm(n, n.input(1, 2 - yes, 4)),
    "traits: strided_outside_image": lambda n, yes: index(
        n, image(n), ALL, slice(None, None, 2), ALL, slice(None, None, 1 + yes)
    ),
    "traits: thin": lambda n, yes: dense(n, (1, 64), (65 - yes, 64)),
    "traits: [thin, padded]": lambda n, yes: conv(n, n.input(1, 4, 4, 8 - yes)),
    "traits: thin_scaling": lambda n, yes: conv(n, image(n), 1, multiplier=3 - yes),
    "traits: uneven_scale": lambda n, yes: resize(n, image(n), "BILINEAR", (12, 12 + 12 * yes)),
    "traits: uneven_stride": lambda n, yes: conv(n, image(n), stride=(2, 2 + yes)),
    "traits: unscaled_axis": lambda n, yes: resize(n, image(n), "BILINEAR", (12, 12 - 6 * yes)),
    "max_axis_length: 6": lambda n, yes: arg_max(n, n.input(9, 6 + yes)),
    "max_batch: 1": lambda n, yes: conv(n, n.input(1 + yes, 4, 4, 2)),
    "max_channel_count: 4": lambda n, yes: conv(n, n.input(1, 6, 6, 4 + yes)),
    "max_dilation: 2": lambda n, yes: conv(n, image(n), dilation=(2 + yes, 1)),
    "max_kernel_height: 2": lambda n, yes: conv(n, image(n), (2 + yes, 5)),
    "max_kernel_size: 2": lambda n, yes: conv(n, image(n), (1, 2 + yes)),
    "max_plane_count: 6": lambda n, yes: bare("NEG", vector(shape=(2, 6 + yes, 3))),
    "max_rank: 2": lambda n, yes: bare("NEG", vector(shape=(1,) * (2 + yes))),
    "max_row_count: 36": lambda n, yes: bare("NEG", image(n, 6 + yes)),
    "max_scale_factor: 2": lambda n, yes: resize(n, image(n), "BILINEAR", 12 + yes),
    "max_term_count: 4": lambda n, yes: dense(n, (1, 4 + yes), (8, 4 + yes)),
    "max_rank: 4, max_stride: 2": lambda n, yes: conv(n, image(n), stride=2 + yes),
    "options: {padding: SAME}": lambda n, yes: conv(n, image(n), 3, 1, "SAME" if yes else "VALID"),
}


@pytest.mark.parametrize("keys", KEYS)
def test_each_key_of_a_limit_keeps_its_meaning(tmp_path, keys):
    target = target_of(tmp_path, f"kernels: [{{}}]\ncaveats: [{{{keys}}}]")
    assert target.caveat(operator_of(KEYS[keys], True))
    assert not target.caveat(operator_of(KEYS[keys], False))


def test_every_trait_has_a_case():
    assert {f"traits: {name}" for name in TRAITS} <= set(KEYS)


def test_except_custom_and_single_block_keep_their_meaning(tmp_path):
    limits = "[{ops: CUSTOM, except_custom: Ours}, {single_block: true}]"
    target = target_of(tmp_path, f"extends: litert\nlimits: {limits}")
    custom = [Operator("CUSTOM", [vector()], [vector()], custom_code=c) for c in ("Ours", "Other")]
    assert [target.check(op).runs for op in custom] == [True, False]
    op = operator_of(lambda n: dense(n, (1, 64), (8, 64)))
    blocks = [Precision("dynamic", DType.INT4, size) for size in (32, 64)]
    assert [target.check(op, precision).runs for precision in blocks] == [True, False]


def recurrent_verdicts(target):
    """Whether it runs an LSTM with CIFG, a static SVDF without RELU, and one without a bias."""
    return [
        target.check(operator_of(lambda n: lstm(n, n.input(1, 2, 4), variants="cifg"))).runs,
        target.check(operator_of(lambda n: svdf(n, n.input(1, 8), activation="NONE")), STATIC).runs,
        target.check(operator_of(lambda n: svdf(n, n.input(1, 8), bias=False))).runs,
    ]


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("kernels: [{}]", [True, False, True]),
        ("extends: tflite-micro", [False, True, False]),
        ("extends: tflite-micro\nrecurrent: {}", [True, False, True]),
        ("extends: litert\nrecurrent: {lstm_variants: false}", [False, False, True]),
        ("extends: litert\nrecurrent: {svdf_needs_relu: false}", [True, True, True]),
        ("extends: litert\nrecurrent: {svdf_needs_bias: true}", [True, False, False]),
    ],
)
def test_recurrent_replaces_all_that_it_inherits(tmp_path, text, runs):
    target = target_of(tmp_path, text)
    assert recurrent_verdicts(target) == runs
    assert target.svdf_int8_state == (text == "extends: tflite-micro")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("limits: [{max_rank: 1, max_batch: 1}, {traits: groupd}]", r"limits\[1\].*'groups'"),
        ("limits: [{max_rank: four}]", "give a number"),
        ("limits: [{options: 3}]", "'options'"),
        ("recurrent: {lstm_variant: false}\nio: []", "(?s)io:.*recurrent.lstm_variant'"),
        ("recurrent: {}\nlimits: 3", "should be a list"),
    ],
)
def test_a_mistake_in_an_earlier_file_is_an_error(tmp_path, text, words):
    with pytest.raises(RecipeError, match=words):
        target_of(tmp_path, text)


def earlier_targets(commit, folder):
    """Writes a commit's built-in targets as files that extend each other. Returns their texts."""
    bundle = (Path(__file__).with_name("old") / f"{commit}.yaml").read_text()
    _, *parts = re.split(r"^--- # (.+)\n", bundle, flags=re.MULTILINE)
    texts = dict(zip(parts[::2], parts[1::2], strict=True))
    for name, text in texts.items():
        linked = re.sub(r"^(extends|variants): [\w.-]+$", r"\g<0>.yaml", text, flags=re.MULTILINE)
        (folder / f"{name}.yaml").write_text(linked)
    return texts


@pytest.mark.parametrize(("commit", "count"), [("687275a", 5), ("3529072", 12)])
def test_the_built_in_targets_of_earlier_commits_open_whole(tmp_path, commit, count):
    texts = earlier_targets(commit, tmp_path)
    assert len(texts) == count
    for name, text in texts.items():
        target, keys = load_target(tmp_path / f"{name}.yaml"), yaml.safe_load(text)
        assert target.check(operator_of(lambda n: conv(n, image(n))), STATIC).runs, name
        for key in ("kernels", "limits", "slow", "caveats"):
            entries = getattr(target, key)
            assert len(entries) >= len(keys.get(key, ())), name
            for written in keys.get(key, ()):
                assert any(entry.why.endswith(written.get("why", "")) for entry in entries), written


def test_the_limits_of_3529072_still_hold(tmp_path):
    earlier_targets("3529072", tmp_path)
    names = ("ethos-u", "ethos-u85", "litert", "tflite-micro")
    u55, u85, litert, micro = (load_target(tmp_path / f"{name}.yaml") for name in names)
    strided = operator_of(lambda n: conv(n, image(n), 5, 4))
    assert u85.check(strided, STATIC).runs
    why = "its stride of 4 is above 3: Vela takes larger strides only without padding"
    assert u55.check(strided, STATIC).refusal == why
    thin = operator_of(lambda n: dense(n, (64, 32), (8, 32)))
    assert litert.check(thin, Precision("dynamic", DType.INT8, "channel")).status is Status.SLOW
    assert recurrent_verdicts(micro) == [False, True, False]
    assert (micro.lstm_intermediates, micro.svdf_int8_state) == (False, True)
