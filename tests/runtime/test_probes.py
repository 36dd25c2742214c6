import numpy as np

from ptq.graph import Options, model_bytes
from ptq.runtime import cut_after
from tests.builder import Net
from tests.judges import outputs


def test_a_cut_model_stops_at_the_wanted_tensor_and_leaves_the_whole_one_alone():
    net = Net()
    inner = net.dense(net.dense(net.input(1, 16)))
    model = net.model(y=net.softmax(net.dense(inner)), inner=inner)
    cut = cut_after(model, {"probe": inner})
    assert (len(cut.operators), len(model.operators), len(inner.readers)) == (2, 4, 1)
    found, whole = (outputs(model_bytes(each), net.data) for each in (cut, model))
    assert list(found) == ["probe"]
    np.testing.assert_array_equal(found["probe"], whole["inner"])


def test_a_model_can_be_cut_before_its_first_operator():
    net = Net()
    x = net.input(1, 16)
    found = outputs(model_bytes(cut_after(net.model(y=net.dense(x)), {"probe": x})), net.data)
    np.testing.assert_array_equal(found["probe"].ravel(), net.data["x"].ravel())


def test_what_writes_state_for_the_next_call_is_not_cut():
    net = Net()
    inner = net.dense(net.input(1, 16))
    handle = net.op("VAR_HANDLE", [], (), Options("VarHandleOptions", shared_name="v"), "resource")
    net.op_n("ASSIGN_VARIABLE", [handle, net.dense(inner)], [])
    cut = cut_after(net.model(y=net.softmax(inner)), {"probe": inner})
    assert [op.kind for op in cut.operators][-2:] == ["FULLY_CONNECTED", "ASSIGN_VARIABLE"]
