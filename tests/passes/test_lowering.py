"""The passes that a target asks for."""

import numpy as np
import pytest

from ptq import Quantizer
from ptq.formats import read_model
from ptq.graph import Options
from tests.builder import Net, small_cnn
from tests.judges import worst_snr
from tests.shortcuts import kinds, quantized


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        ("GATHER", (6,), "int32"),
        ("GATHER", (1, 6), "int32"),
        ("GATHER", (2, 3), "int64"),
        ("GATHER", (), "int32"),
        ("GATHER_ND", (1, 6, 1), "int32"),
        ("GATHER_ND", (6, 1), "int64"),
    ],
)
def test_a_tied_table_in_blocks_is_stored_once(kind, shape, dtype):
    net = Net()
    table = net.weights(300, 32)
    words = net.input(samples=net.rng.integers(0, 300, (32, *shape)).astype(dtype))
    rows = (*(shape if kind == "GATHER" else shape[:-1]), 32)
    found = net.op(
        kind, [table, words], rows, Options("GatherOptions") if kind == "GATHER" else None
    )
    hidden = net.dense(net.reshape(found, int(np.prod(rows)) // 32, 32))
    model = net.bytes(y=net.dense(hidden, weights=table, bias=False))
    content = quantized(model, "int4-dynamic").to_bytes()
    tensors = read_model(content).subgraphs[0].tensors
    [stored] = {t.buffer for t in tensors if t.buffer and t.size == table.size}
    assert stored.nbytes == table.size // 2
    assert worst_snr(model, content, net.data) > 14


def test_statistics_from_before_a_lowering_still_serve():
    model, data = small_cnn()
    statistics = Quantizer(model).calibrate("int16x8-accurate", data)
    result = quantized(model, "int16x8-accurate", statistics=statistics, target="tvm")
    assert "DEPTHWISE_CONV_2D" not in kinds(result)
    assert result.to_bytes() == quantized(model, "int16x8-accurate", data, target="tvm").to_bytes()


def test_plan_shows_what_a_lowering_makes():
    report = Quantizer(small_cnn()[0]).plan("int16x8", target="tvm")
    assert (report.operators[1].type, report.operators[1].reasons) == ("CONV_2D", [])
