import numpy as np
import pytest
import yaml

from ptq.formats import model_bytes, read_model
from ptq.validation.matching import match_graphs
from tests.algorithms.gated import block
from tests.builder import Net, small_cnn
from tests.evaluation.pairs import quantize, written
from tests.judges import outputs, snr
from tests.passes.spellings import gelu, keras_layer_norm
from tests.shortcuts import quantized

COARSE = {"select": {"index": 2}, "weights": {"dtype": "int4", "granularity": "tensor"}}
NARROW = {"conv_2d2": [-0.3, 0.3]}


def output_snr(model, quantized, data):
    return snr(outputs(model, data)["y"], outputs(quantized, data)["y"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "keys", "remedy"),
    [
        ([COARSE], {}, "weights"),
        ([], {"ranges": NARROW}, "mode"),
        ([], {"ranges": {"conv_2d2": [-300, 300]}}, "mode"),
        ([COARSE], {"extends": "int8-weight-only"}, "weights"),
    ],
    ids=["coarse weights", "narrow range", "wide range", "weight only"],
)
def test_a_spoiled_layer_ranks_first_and_the_rule_mends_it(tmp_path, rules, keys, remedy):
    model, data = small_cnn(count=16)
    healthy = quantize(model, data, extends=keys.get("extends", "int8-static"))
    spoiled = quantize(model, data, *rules, **keys)
    layers = written(tmp_path, model, spoiled, data).layers()
    assert layers.worst == [layers.operators[0].index] == [2]
    assert ((layers.operators[0].clipped or 0) > 50) == (keys.get("ranges") == NARROW)

    pasted = yaml.safe_load("rules:" + str(layers).rpartition("rules:")[2])["rules"]
    assert {key for rule in pasted for key in rule} == {"select", remedy}
    mended = quantize(model, data, *rules, *pasted, **keys)
    goal = output_snr(model, healthy, data)
    assert output_snr(model, spoiled, data) < goal - 6
    assert output_snr(model, mended, data) > goal - 2


def test_own_error_leaves_out_what_came_before(tmp_path):
    net = Net()
    x, first, second = net.input(1, 32), net.weights(32, 32), net.weights(32, 32)
    model = net.bytes(
        y=net.dense(net.dense(x, weights=first, bias=None), weights=second, bias=None)
    )
    rule = {"select": {"index": 0}, "weights": {"dtype": "int4"}}
    quantized = quantize(model, net.data, rule, extends="int8-weight-only")
    _, last = written(tmp_path, model, quantized, net.data).layers().operators
    rounded = read_model(quantized).operators[-1].inputs[1].producer.inputs[0].real()
    hidden = net.data["x"] @ first.real().T
    own = snr(hidden @ second.real().T, hidden @ rounded.T)
    assert last.own_snr_db == last.weights_snr_db == pytest.approx(own, abs=0.01)
    assert last.accumulated_snr_db == pytest.approx(
        output_snr(model, quantized, net.data), abs=0.01
    )
    assert last.activations_snr_db is None


def chain(gain=1.0, undone=True, inserted=False):
    """Three dense layers, the channels after the first multiplied by `gain`."""
    net = Net()
    x = net.input(1, 16)
    w = [net.normal(16, 16) / 4 for _ in range(3)]
    gain = np.resize(np.float32(gain), 16)
    x = net.dense(x, weights=net.const(w[0] * (1 if inserted else gain[:, None])), bias=None)
    x = net.op("RELU", [x])
    x = net.binary("MUL", x, net.const(gain)) if inserted else x
    x = net.dense(x, weights=net.const(w[1] / (gain if undone else 1)), bias=None)
    return net.bytes(y=net.dense(x, weights=net.const(w[2]), bias=None)), net.data


@pytest.mark.parametrize("inserted", [False, True])
def test_rescaled_channels_are_no_error(tmp_path, inserted):
    model, data = chain()
    prepared, _ = chain([0.6, 1.7, 1.2], inserted=inserted)
    layers = written(tmp_path, model, quantize(prepared, data), data).layers()
    assert len(layers.operators) == 3  # The RELU is fused.
    assert min(min(op.own_snr_db, op.accumulated_snr_db) for op in layers.operators) > 26
    assert {op.index for op in layers.operators if op.rescaled} == (set() if inserted else {0})
    assert not layers.warnings()


def test_equalization_is_no_error_even_in_dead_channels(tmp_path):
    net = Net(count=8)
    sizes = np.float32([1e-30, 1e-30, 0.2, 0.5, 1, 2, 3, 5]).reshape(8, 1, 1, 1)
    weights = net.const(net.normal(8, 1, 1, 3) * sizes)
    x = net.conv(net.input(1, 6, 6, 3), weights=weights, bias=net.const([1] * 8), activation="RELU")
    model = net.bytes(y=net.conv(net.depthwise(x, activation="RELU"), size=1))
    quantized = quantize(model, net.data, extends="int8-weight-only", prepare=["equalize"])
    layers = written(tmp_path, model, quantized, net.data).layers()
    assert {op.index for op in layers.operators if op.rescaled} == {0, 1}
    assert layers.operators[0].own_snr_db > 30


@pytest.mark.parametrize(
    ("gate", "keys"),
    [
        ("hard_swish", {"io": "int8", "strict": True}),
        ("hard_swish_scaled_last", {}),
        ("swish", {}),
        ("gelu", {"target": "ethos-u55"}),
    ],
)
def test_equalization_through_a_gate_is_no_error(tmp_path, gate, keys):
    model, data, _ = block(gate, excites=True, count=16)
    quantized = quantize(model, data, prepare=["equalize_activations"], **keys)
    layers = written(tmp_path, model, quantized, data).layers()
    assert sum(op.rescaled for op in layers.operators) >= 3
    assert min(op.own_snr_db for op in layers.operators) > 20
    assert not layers.warnings()


def test_a_gain_that_nothing_undoes_is_an_error(tmp_path):
    model, data = chain()
    damaged, _ = chain(2, undone=False)
    layers = written(tmp_path, model, quantize(damaged, data), data).layers()
    assert layers.worst == [0]
    assert layers.operators[0].weights_snr_db == pytest.approx(0, abs=0.1)


def test_masks_and_harmless_clipping_are_no_error(tmp_path):
    net = Net()
    x = net.op("RELU", [net.dense(net.input(1, 16), 8, name="signed")])
    masked = net.binary("ADD", x, net.const([0, 0, 0, 0, 0, 0, -1e9, -np.inf]))
    model = net.bytes(y=net.softmax(masked))
    quantized = quantize(model, net.data, ranges={"signed": [0, 6]})
    layers = written(tmp_path, model, quantized, net.data).layers()
    assert layers.operators[0].own_snr_db > 20


def test_twins_are_told_apart_without_names_or_order():
    net = Net()
    x = net.input(1, 16)
    a, b, c = (net.dense(x) for _ in range(3))
    model = net.bytes(y=net.binary("MUL", net.binary("SUB", a, b), net.binary("SUB", c, b)))
    original, foreign = read_model(model), read_model(quantize(model, net.data))
    graph = foreign.subgraphs[0]
    graph.operators[1:6] = graph.operators[3:0:-1] + graph.operators[5:3:-1]
    for tensor in graph.tensors:
        tensor.name = a.name
    ours = original.subgraphs[0]
    match = match_graphs(ours, graph, {graph.inputs[0]: ours.inputs[0]})
    assert [op.kind for op in match.operators] == [op.kind for op in original.operators]
    assert [twin.number for twin in match.operators.values()] == [2, 1, 0, 4, 3, 5]


def test_the_walk_goes_on_after_a_fused_activation():
    def graph(fused):
        net = Net()
        x = net.dense(net.input(1, 8), activation="RELU" if fused else "NONE", name=str(fused))
        x = x if fused else net.op("RELU", [x])
        return read_model(model_bytes(net.model(y=net.dense(x)))).subgraphs[0]

    ours, theirs = graph(False), graph(True)
    match = match_graphs(ours, theirs, {theirs.inputs[0]: ours.inputs[0]})
    assert [twin.number for twin in match.operators.values()] == [0, 2]
    assert match.original(theirs.operators[0].outputs[0]).producer.kind == "RELU"


def test_steps_of_a_lowered_operator_count_as_that_operator():
    net = Net(count=4)
    model = net.bytes(y=gelu(net, net.dense(keras_layer_norm(net, net.input(1, 8, 32)))))
    result = quantized(model, "int8-static", net.data, target="ethos-u")
    layers = result.validate(net.data, layers=True).layers
    assert layers.unmatched == []
    assert {"SQUARED_DIFFERENCE", "GELU"} <= {op.type for op in layers.operators}
    assert min(min(op.own_snr_db, op.accumulated_snr_db) for op in layers.operators) > 25
