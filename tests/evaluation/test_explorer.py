"""`validate --report X.json`, the node data for Model Explorer."""

import json

import pytest

import ptq
from tests.builder import Net
from tests.evaluation.pairs import quantize, written


@pytest.fixture
def files(tmp_path):
    net = Net(count=8)
    x = net.input(1, 16)
    for name in ("first", "twin", "twin"):
        x = net.dense(x, 16, name=name)
    model = net.bytes(y=x)
    rule = {"select": {"index": 1}, "weights": {"dtype": "int4"}}
    return written(tmp_path, model, quantize(model, net.data, rule), net.data)


def test_each_node_gets_its_own_snr_by_name_or_else_by_position(files, tmp_path):
    found = ptq.validate(*files, report=(path := tmp_path / "errors.JSON"))
    own = {op.index: {"value": round(op.own_snr_db, 1)} for op in found.layers.operators}
    results = json.loads(path.read_text())["serving_default"]["results"]
    assert results == {"first": own[0], "1": own[1], "2": own[2]}
    assert own[1]["value"] < 30 < own[0]["value"]
    ptq.validate(*files, report=path)  # Its own file it replaces.


def test_another_json_file_is_not_replaced(files, tmp_path):
    (path := tmp_path / "tokenizer.json").write_text('{"model": {"name": "mine"}}')
    with pytest.raises(ptq.Error, match="would be replaced"):
        ptq.validate(*files, report=path)
