"""Reductions, resizing, and operators that move values."""

from functools import partial

import numpy as np
import pytest

from ptq.graph import FLOAT, DType
from ptq.graph.forms import PLAIN
from tests.reference.trials import check, combinations

INT32 = PLAIN[DType.INT32]


def flags(t, *names):
    return {name: t.pick(False, True) for name in names}


def reducing(kind, t):
    x, axes = t.input(t.sizes(4, most=7)), t.pick([1, 2], [-1], [0, 3], [2, 1, -2], [0, 1, 2, 3])
    out = x.form if kind.startswith("REDUCE") else t.form(2 if kind == "MEAN" else 30)
    return t.model(kind, [x, t.ints(axes)], out, "Reducer", **flags(t, "keep_dims"))


def product(kind, t):
    x = t.input([2, 64, t.pick(1, 2, 3)], t.form(2))
    return t.model(kind, [x, t.ints(t.pick([2], [0], [0, 2]))], t.form(8), "Reducer")


def pooling(kind, t):
    x = t.input([2, *t.sizes(2, 4, 9), 3])
    names = ["stride_h", "stride_w", "filter_height", "filter_width"]
    fields = dict(zip(names, t.sizes(4, most=4), strict=True)) | t.activation()
    return t.model(kind, [x], x.form, "Pool2D", padding=t.pick("SAME", "VALID"), **fields)


def resizing(kind, t):
    x = t.input([2, *t.sizes(2, most=9), 3])
    fields = t.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    table = kind.title().replace("_", "")
    return t.model(kind, [x, t.ints(t.sizes(2, most=14))], x.form, table, **fields)


def arg_extreme(kind, t):
    inputs = [t.input([5, 4, 60]), t.ints([t.pick(0, 1, -1)])]
    return t.model(kind, inputs, INT32, kind.title().replace("_", ""), output_type=DType.INT32.code)


def top_k(kind, t):
    x = t.input([4, 100])
    return t.model(kind, [x, t.ints(t.pick(1, 7, 100))], [x.form, INT32])


def cumulative_sum(kind, t):
    inputs = [t.input(t.sizes(3)), t.ints(t.pick(0, 1, -1))]
    return t.model(kind, inputs, FLOAT, "Cumsum", **flags(t, "exclusive", "reverse"))


def padding(kind, t):
    x, widths = t.input(t.sizes(4, least=3)), t.ints(t.sizes((4, 2), 0, 2))
    if kind == "MIRROR_PAD":
        return t.model(kind, [x, widths], x.form, "MirrorPad", mode=t.pick(0, 1))
    return t.model(kind, [x, widths, *[t.constant([1], x.form)] * (kind == "PADV2")], x.form)


def strided_slice(kind, t):
    x, strides = t.input([6, 7, 8]), [t.pick(1, 2, -1, -3) for _ in range(3)]
    ends = np.array([[t.pick(0, 1, -5), t.pick(-1, 4, 20)][:: np.sign(s)] for s in strides])
    fields = {"begin_mask": t.pick(*range(8)), "end_mask": t.pick(*range(8))}
    fields["shrink_axis_mask"] = t.pick(0, int(strides[0] > 0))
    inputs = [x, *map(t.ints, [*ends.T, strides])]
    return t.model(kind, inputs, x.form, "StridedSlice", **fields)


def slice_with_new_axes(kind, t):
    x, ellipsis = t.input([6, 7, 8]), t.pick(0, 1, 4)
    inputs = [x, t.ints([1, 2, 3]), t.ints([4, 5, 6]), t.ints([1, 1, 2])]
    return t.model(kind, inputs, x.form, "StridedSlice", ellipsis_mask=ellipsis, new_axis_mask=2)


def gather(kind, t):
    x, batches = t.input([3, 5, 6]), t.pick(0, 1)
    indices = t.given(t.rng.integers(0, 5, t.pick([3], [3, 2]), np.int32))
    return t.model(kind, [x, indices], x.form, "Gather", axis=t.pick(1, -1), batch_dims=batches)


def concatenation(kind, t):
    out, axis = t.form(), t.pick(0, 1, -1)
    parts = [t.input([4, 5, 6], None if t.dtype is DType.UINT8 else out) for _ in range(3)]
    return t.model(kind, parts, out, "Concatenation", axis=axis)


def space_to_batch(kind, t):
    block = np.array(t.sizes(t.pick(1, 2), most=3))
    widths = np.array(t.sizes((len(block), 2), 0, 2))
    x = t.input([2, *(5 * block - widths.sum(1)).tolist(), 3])
    return t.model(kind, [x, t.ints(block), t.ints(widths)], x.form)


def batch_to_space(kind, t):
    block = np.array(t.sizes(t.pick(1, 2), most=3))
    x = t.input([2 * int(block.prod()), *t.sizes(len(block), 5, 7), 3])
    return t.model(kind, [x, t.ints(block), t.ints(t.sizes((len(block), 2), 0, 2))], x.form)


def select(kind, t):
    form, shape = t.form(), t.pick([4], [4, 4], [])
    condition = t.given(np.asarray(t.rng.random(shape) < 0.5))
    return t.model(kind, [condition, t.input([4, 4], form), t.input([4, 4], form)], form)


def update_slice(kind, t):
    x = t.input([5, 6])
    inputs = [x, t.input(t.sizes(2, most=5), x.form), t.ints(t.sizes(2, -2, 7))]
    return t.model(kind, inputs, x.form)


def one_hot(kind, t):
    inputs = [t.ints(t.sizes((2, 3), -1, 4)), t.ints(4), t.input([]), t.input([])]
    return t.model(kind, inputs, FLOAT, "OneHot", axis=t.pick(0, 1, -1))


@pytest.mark.slow
@combinations(
    {
        "MEAN": (reducing, "fbhB", "fbh"),
        "SUM": (reducing, "fbh", "fbh"),
        "REDUCE_MAX REDUCE_MIN": (reducing, "fbh", "fb"),
        "REDUCE_PROD": (product, "fbh", ""),
        "AVERAGE_POOL_2D MAX_POOL_2D": (pooling, "fbhB", "fbh"),
        "RESIZE_BILINEAR": (resizing, "fbh", "fb"),
        "RESIZE_NEAREST_NEIGHBOR": (resizing, "fbhB", "fbh"),
        "ARG_MAX ARG_MIN": (arg_extreme, "fb", "fb"),
        "TOPK_V2": (top_k, "fbh", ""),
        "CUMSUM": (cumulative_sum, "f", "f"),
        "PAD PADV2": (padding, "fbh", "fbh"),
        "MIRROR_PAD": (padding, "fbh", "fb"),
        "STRIDED_SLICE": (strided_slice, "fbh", "fbh"),
        "STRIDED_SLICE:new_axes": (slice_with_new_axes, "f", ""),
        "GATHER": (gather, "fbh", "fb"),
        "CONCATENATION": (concatenation, "fbhB", "fbh"),
        "SPACE_TO_BATCH_ND": (space_to_batch, "fbh", ""),
        "BATCH_TO_SPACE_ND": (batch_to_space, "fbh", ""),
        "SELECT SELECT_V2": (select, "fbh", ""),
        "DYNAMIC_UPDATE_SLICE": (update_slice, "fbh", ""),
        "ONE_HOT": (one_hot, "f", ""),
    }
)
def test_kernel_follows_the_runtime(kind, draw, dtype, runtime):
    check(partial(draw, kind), dtype, runtime)


INTEGERS = np.array([[7, -7, 9], [-8, 0, 3]], np.int32)
DIVISORS = np.array([2, 2, -4], np.int32)


@pytest.mark.parametrize(
    ("kind", "operands", "result"),
    [
        *((k, [INTEGERS, DIVISORS], "int32") for k in ("ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD")),
        *((k, [INTEGERS > 0, DIVISORS > 0], "bool") for k in ("LOGICAL_AND", "LOGICAL_OR")),
        *((k, [INTEGERS > -8, np.int32([1])], "bool") for k in ("REDUCE_ANY", "REDUCE_ALL")),
        *((k, [np.float32([1, 2]), np.float32([3, -0.5])], "float32") for k in ("POW", "ATAN2")),
        ("LOGICAL_NOT", [INTEGERS > 0], "bool"),
        ("ADD_N", [INTEGERS, INTEGERS, INTEGERS], "int32"),
        ("CAST", [np.float32([-1.7, 0, 2.9])], "int32"),
        ("CAST", [INTEGERS], "bool"),
        ("WHERE", [INTEGERS > 0], "int64"),
        ("RANK", [INTEGERS], "int32"),
        ("RANGE", [np.int32(9), np.int32(-1), np.int32(-4)], "int32"),
        ("BROADCAST_ARGS", [np.int32([2, 1, 3]), np.int32([5, 1])], "int32"),
    ],
)
def test_plain_operators(kind, operands, result):
    def draw(t):
        table = {"DIV": "Div", "REDUCE_ANY": "Reducer", "REDUCE_ALL": "Reducer"}.get(kind)
        inputs = [t.given(np.asarray(values)) for values in operands]
        return t.model(kind, inputs, PLAIN[DType(result)], table)

    check(draw, DType.FLOAT32, "litert-ref", count=1)
