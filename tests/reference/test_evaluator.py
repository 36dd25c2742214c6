import tracemalloc

import numpy as np
import pytest

from ptq.errors import ModelError
from ptq.graph import FLOAT, DType, Form, Model, Operator, Options, Subgraph
from ptq.ops import CONVERSIONS, OPERATORS
from ptq.reference import LITERT, MICRO, Interpreter, run_operator
from ptq.reference.kernel import KERNELS
from ptq.runtime.backends import open_backend
from tests.builder import Net
from tests.ops.cases import CASES
from tests.reference.trials import INT8, Trial, assert_follows


def feeds(net):
    return [{name: np.asarray(x[i]) for name, x in net.data.items()} for i in range(net.count)]


def test_every_operator_of_the_table_has_a_case_and_its_kernels():
    assert {key.partition(":")[0] for key in CASES} == set(OPERATORS)
    assert {(kind, False) for kind in OPERATORS} <= set(KERNELS)
    narrow = [kind for kind, spec in OPERATORS.items() if spec.int8 or spec.int16 or spec.hybrid]
    assert {(kind, True) for kind in [*narrow, *CONVERSIONS]} <= set(KERNELS)


@pytest.mark.parametrize("case", CASES)
def test_float_case_follows_litert(case):
    net = Net(count=4)
    assert_follows("undelegated", CASES[case](net), feeds(net))


def test_shapes_follow_the_values():
    net = Net()
    model = net.model(y=net.depthwise(net.conv(net.input(1, 4, 4, 3), stride=2)))
    assert_follows("undelegated", model, [{"x": net.normal(2, 9, 6, 3)}])


def test_reset_clears_recurrent_state():
    net = Net(count=1)
    evaluator, (feed,) = Interpreter(CASES["RNN"](net)), feeds(net)
    first, second = (evaluator.run(0, feed)["y"] for _ in range(2))
    evaluator.reset()
    assert (first != second).any()
    assert (first == evaluator.run(0, feed)["y"]).all()


def test_a_variable_is_initialized_once_and_lasts():
    def handle(net):
        options = Options("VarHandleOptions", container="", shared_name="total")
        return net.op("VAR_HANDLE", [], (), options, dtype="resource")

    start, net = Net(), Net(count=3)
    start.op_n("ASSIGN_VARIABLE", [handle(start), start.const([1, 2])], [])
    net.op_n("CALL_ONCE", [], [], Options("CallOnceOptions", init_subgraph_index=1))
    total = net.binary("ADD", net.op("READ_VARIABLE", [handle(net)], (2,)), net.input(2))
    net.op_n("ASSIGN_VARIABLE", [handle(net), total], [])
    main = net.signature(y=total)
    model = Model([main.subgraph, Subgraph("start", [], [], start.operators)], [main])
    assert_follows("undelegated", model, feeds(net))


def test_dead_values_are_freed():
    net = Net(count=1)
    x = net.input(100_000)
    for _ in range(30):
        x = net.op("NEG", [x])
    evaluator = Interpreter(net.model(y=x))
    tracemalloc.start()
    evaluator.run(0, feeds(net)[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * net.data["x"].nbytes


def test_one_operator_runs_on_given_values_with_either_rounding():
    trial, unit = Trial(0), Form.per_tensor(INT8, 1)
    x, w = trial.given(np.int8([[5]]), unit), trial.given(np.int8([[1]]), unit)
    model = trial.model("FULLY_CONNECTED", [x, w], Form.per_tensor(INT8, 3.5))
    results = [run_operator(model, model.operators[0], trial.feed, r)[0] for r in (LITERT, MICRO)]
    # 5 / 3.5 is 1.43, but fixed point rounds twice: to 1.5, and then to 2.
    assert [(y.dtype, y.item()) for y in results] == [(np.int8, 1), (np.int8, 2)]


def test_all_operators_without_a_kernel_are_listed_at_once():
    net = Net()
    x = net.input(4)
    y = net.op("SIN", [net.op("UNIQUE", [x])])
    y.form = Form.per_tensor(INT8, 1)
    net.operators.append(Operator("CUSTOM", [x], [], custom_code="Odd\x1b"))
    with pytest.raises(ModelError) as error:
        open_backend("numpy", net.model(y=y))
    listed = str(error.value).split("\n  - ")[1:]
    assert listed == ["UNIQUE", "quantized SIN", "the custom operator Odd\\x1b"]


@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_out_of_range_is_an_error_that_names_the_operator(index):
    evaluator = Interpreter(CASES["GATHER:table"](Net()))
    with pytest.raises(ModelError, match=r"GATHER 'gather0': an index is out of range"):
        evaluator.run(0, {"x1": np.full((1, 5), index, np.int32)})


def test_an_integer_lstm_is_refused():
    net = Net(count=1)
    model = CASES["LSTM"](net)
    model.operators[0].outputs[0].form = Form.per_tensor(INT8, 1)
    with pytest.raises(ModelError, match="no integer kernel"):
        Interpreter(model).run(0, feeds(net)[0])


def reference(trial, kind, inputs, out, table=None, **fields):
    model = trial.model(kind, inputs, out, table, **fields)
    return run_operator(model, model.operators[0], trial.feed)[0].tolist()


def test_it_is_right_where_the_runtimes_are_not():
    t, unit = Trial(0), Form.per_tensor(INT8, 1)
    huge = t.given(np.float32([np.inf, 1e20, -np.inf]), FLOAT)
    assert reference(t, "QUANTIZE", [huge], unit) == [127, 127, -128]
    tiny = [t.given(np.int8([-1, 1]), unit), t.given(np.int8([100, 100]), unit)]
    assert reference(t, "DIV", tiny, unit) == [0, 0]
    flat, shares = t.given(np.zeros(1000, np.int8), unit), OPERATORS["SOFTMAX"].fixed[DType.INT8]
    assert reference(t, "SOFTMAX", [flat], shares, "Softmax", beta=1.0) == 1000 * [-128]
