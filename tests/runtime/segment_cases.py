"""Models that are hard to cut, each with its samples."""

import numpy as np

from ptq.analysis.folding import fold_constants
from ptq.formats import model_bytes, read_model
from ptq.graph import Model, Options, Subgraph, Tensor
from tests.builder import Net
from tests.ops.cases import CASES


def handle(net):
    options = Options("VarHandleOptions", container="", shared_name="total")
    return net.op("VAR_HANDLE", [], (), options, dtype="resource")


def accumulate(net, x):
    """Adds to a resource variable, which subgraph 1 sets up."""
    net.op_n("CALL_ONCE", [], [], Options("CallOnceOptions", init_subgraph_index=1))
    total = net.binary("ADD", net.op("READ_VARIABLE", [handle(net)], x.shape), x)
    net.op_n("ASSIGN_VARIABLE", [handle(net), total], [])
    return total


def with_variable(first, *others):
    start = Net()
    start.op_n("ASSIGN_VARIABLE", [handle(start), start.const(np.ones((1, 32)))], [])
    graphs = [first.subgraph, Subgraph("start", [], [], start.operators)]
    return Model(graphs + [other.subgraph for other in others], [first, *others])


def residual(net, depth=3):
    x = first = net.input(1, 32)
    for _ in range(depth):
        x = net.binary("ADD", x, net.dense(x, activation="RELU"))
    return net.model(y=net.binary("MUL", x, first), same=first, constant=net.const([1, 2]))


def converted_weights(net):
    weights = net.op("DEQUANTIZE", [net.const(net.normal(32, 32), np.float16)], version=3)
    turned = net.op("TRANSPOSE", [weights, net.ints([1, 0])])
    x = net.dense(net.dense(net.input(1, 32), weights=weights), weights=turned)
    return net.model(y=net.dense(x, weights=weights))


def dynamic_batch(net):
    model = net.model(y=net.softmax(net.dense(net.dense(net.input(1, 32)))))
    for tensor in model.subgraphs[0].tensors:
        tensor.shape_signature = None if tensor.is_constant else (-1, 32)
    net.data = [{"x": net.normal(rows, 32)} for rows in (1, 5, 2, 5)]
    return model


def state_tensor(net):
    x, state = net.dense(net.input(1, 32)), Tensor("state", (1, 32), is_variable=True)
    options = Options("RNNOptions", fused_activation_function="TANH")
    for _ in range(2):
        weights = net.weights(32, 32), net.weights(32, 32), net.const(net.normal(32))
        x = net.dense(net.op("RNN", [x, *weights, state], options=options))
    return net.model(y=x)


def resource_variable(net):
    total = accumulate(net, net.dense(net.input(1, 32)))
    return with_variable(net.signature(y=net.dense(net.dense(total))))


def shared_variable(net):
    other = Net(seed=1)
    first = net.signature("first", y=net.dense(accumulate(net, net.dense(net.input(1, 32)))))
    total = accumulate(other, other.input(1, 32, name="row"))
    net.data |= other.data
    return with_variable(first, other.signature("second", z=other.dense(total)))


def calling(kind):
    def build(net):
        model = CASES[kind](net)
        y = net.dense(model.subgraphs[0].outputs[0])
        main = net.signature(y=y)
        return Model([main.subgraph, *model.subgraphs[1:]], [main])

    return build


PLAIN = [residual, converted_weights, dynamic_batch]
STATEFUL = [state_tensor, resource_variable, shared_variable]
MODELS = {build.__name__: build for build in PLAIN + STATEFUL}
MODELS |= {kind: calling(kind) for kind in ("IF", "WHILE", "STABLEHLO_COMPOSITE")}


def built(build, **settings):
    net = Net(count=4)
    model = read_model(model_bytes(build(net, **settings)))
    fold_constants(model)
    return model, net.data
