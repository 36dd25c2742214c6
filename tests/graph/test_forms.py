"""Packing of narrow types, and the arithmetic between real and stored values."""

import numpy as np
import pytest

from ptq.formats import model_bytes, read_model
from ptq.graph import FLOAT, DType, Form, Tensor
from ptq.graph.buffers import PIECE_BYTES
from tests.builder import Net
from tests.judges import UNDELEGATED, outputs


@pytest.mark.parametrize(
    ("dtype", "values", "raw"),
    [
        (DType.INT4, [1, 2, -8, 7, -1], b"\x21\x78\x0f"),
        (DType.UINT4, [15, 0, 9], b"\x0f\x09"),
        (DType.INT2, [1, 0, -1, -2, -1], bytes([0b10_11_00_01, 0b11])),
        (DType.INT16, [1, -2], b"\x01\x00\xfe\xff"),
        (DType.INT4, [], b""),
    ],
)
def test_values_fill_bytes_from_the_lowest_bits(dtype, values, raw):
    assert dtype.pack(np.array(values)).tobytes() == raw
    assert dtype.unpack(np.frombuffer(raw, np.uint8), len(values)).tolist() == values
    assert dtype.nbytes(len(values)) == len(raw)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT4, DType.INT2])
def test_litert_reads_packed_rows_of_odd_length_as_we_do(dtype):
    net = Net(count=1)
    least, greatest = dtype.limits
    stored = net.rng.integers(least, greatest + 1, (3, 5))
    constant = Tensor.constant("w", stored, Form.per_tensor(dtype, 0.5))
    y = net.binary("ADD", net.input(3, 5), net.op("DEQUANTIZE", [constant], version=2))
    found = outputs(net.bytes(y=y), net.data, UNDELEGATED)["y"]
    np.testing.assert_allclose(found, net.data["x"] + 0.5 * stored, atol=1e-5)


def test_encoding_rounds_and_saturates():
    form = Form.per_tensor(DType.INT8, 0.5, -10)
    real = np.float32([0, 0.2, 0.3, -1, 1e3, -3e38, np.inf])
    assert form.encode(real).tolist() == [-10, -10, -9, -12, 127, -128, 127]
    assert form.span == (-59, 68.5)
    assert form.decode(np.int8([-128, -10, 127])).tolist() == [-59, 0, 68.5]


@pytest.mark.parametrize(
    "dtype",
    [
        DType.INT32,
        DType.INT64,
    ],
)
def test_wide_types_are_exact_and_do_not_wrap(dtype):
    stored = Form.per_tensor(dtype, 3).encode(np.float32([3 * 2**24 + 4, 1e30, -1e30]))
    assert stored[0] == 2**24 + 1
    np.testing.assert_allclose(stored[1:], dtype.limits[::-1], rtol=1e-9)


@pytest.mark.parametrize(
    ("where", "shape"),
    [
        ({"axis": 0}, (4, 1, 1)),
        ({"axis": 1}, (1, 3, 1)),
        ({"axis": 2}, (1, 1, 8)),
        ({"block_size": 4}, (4, 3, 2)),
    ],
)
def test_each_value_has_the_scale_of_its_place(where, shape):
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.1, 10, shape).astype(np.float32)
    stored = rng.integers(-127, 128, (4, 3, 8)).astype(np.int8)
    real = stored * scale.repeat(where.get("block_size", 1), -1)
    form = Form(DType.INT8, scale.ravel(), **where)
    np.testing.assert_array_equal(form.decode(stored), real)
    np.testing.assert_array_equal(form.encode(real), stored)


def test_plain_forms_only_change_the_type():
    half = Form(DType.FLOAT16)
    assert half.encode(np.float32([0.1])).dtype == np.float16
    assert half.decode(np.float16([0.5])).dtype == np.float32
    assert Form(DType.INT32).decode(np.int32([2**30 + 1])).tolist() == [2**30 + 1]


def test_forms_compare_by_value():
    scale = np.float32([1, 2])
    form = Form(DType.INT8, scale, axis=0)
    assert len({form, Form(DType.INT8, scale.copy(), np.zeros(2, np.int64), axis=0)}) == 1
    assert form not in (FLOAT, Form(DType.INT4, scale, axis=0), Form(DType.INT8, scale, axis=1))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT4, DType.INT2])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_constant_streamed_in_pieces_is_encoded_as_a_whole(dtype, axis):
    net = Net(count=1)
    real = net.normal(2001, 1077)
    assert real.nbytes > 2 * PIECE_BYTES
    form = Form(dtype, np.abs(real).max(1 - axis) / dtype.limits[1], axis=axis)
    source = net.const(real)
    y = net.op("DEQUANTIZE", [source.like("w", form, source.encoded(form))])
    (written,) = read_model(model_bytes(net.model(y=y))).operators[0].inputs
    assert written.form == form
    np.testing.assert_array_equal(written.stored(), form.encode(real))
