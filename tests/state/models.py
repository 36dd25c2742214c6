"""Models with variables, branches, loops and composites."""

from dataclasses import replace

import numpy as np

from ptq.formats import model_bytes
from ptq.graph import Model, Options, Subgraph
from tests.builder import Net

WIDTH = 32
ROW = (1, WIDTH)


class Program(Net):
    """A subgraph that can call others. Those of one model share the list `graphs`."""

    def __init__(self, parent=None, count=24):
        self.graphs = parent.graphs if parent else []
        super().__init__(seed=len(self.graphs), count=count)
        self.index = len(self.graphs)
        self.graphs.append(None)

    def callee(self, build, arguments):
        inner = Program(self)
        inputs = [t.like(f"argument{inner.index}_{i}", t.form) for i, t in enumerate(arguments)]
        results = build(inner, *inputs)
        results = results if isinstance(results, list) else [results]
        self.graphs[inner.index] = Subgraph(f"graph{inner.index}", inputs, results, inner.operators)
        return inner.index

    def call(self, kind, inputs, callee, options):
        outputs = self.op_n(kind, inputs, [t.shape for t in self.graphs[callee].outputs], options)
        for output, inner in zip(outputs, self.graphs[callee].outputs, strict=True):
            output.form = inner.form
        return outputs

    def branch(self, flag, then, otherwise, *arguments):
        a, b = (self.callee(each, arguments) for each in (then, otherwise))
        options = Options("IfOptions", then_subgraph_index=a, else_subgraph_index=b)
        return self.call("IF", [flag, *arguments], a, options)

    def loop(self, condition, body, *arguments):
        a, b = (self.callee(each, arguments) for each in (condition, body))
        options = Options("WhileOptions", cond_subgraph_index=a, body_subgraph_index=b)
        return self.call("WHILE", list(arguments), b, options)

    def repeat(self, times, body, *arguments):
        def counted(net, i, *values):
            one = net.op("ADD", [i, net.ints([1])], options=Options("AddOptions"), dtype="int32")
            return [one, *body(net, *values)]

        def condition(net, i, *values):
            return net.op("LESS", [i, net.ints([times])], dtype="bool")

        return self.loop(condition, counted, self.ints([0]), *arguments)[1:]

    def composite(self, callee, *arguments):
        options = Options(
            "StableHLOCompositeOptions",
            name="test.block",
            decomposition_subgraph_index=callee,
            composite_attributes=(0, 0, 1, 0, 0, 36, 1),  # An empty flexbuffer map.
        )
        return self.call("STABLEHLO_COMPOSITE", list(arguments), callee, options)

    def handle(self, name):
        options = Options("VarHandleOptions", container="", shared_name=name)
        return self.op("VAR_HANDLE", [], (), options, dtype="resource")

    def read(self, handle, *shape):
        return self.op("READ_VARIABLE", [handle], shape)

    def assign(self, handle, value):
        self.op_n("ASSIGN_VARIABLE", [handle, value], [])

    def variable(self, name, first):
        def start(net):
            net.assign(net.handle(name), net.const(first))
            return []

        options = Options("CallOnceOptions", init_subgraph_index=self.callee(start, []))
        self.op_n("CALL_ONCE", [], [], options)
        return self.handle(name)

    def window(self, handle, newest, past):
        """The last rows of a stream, side by side."""
        options = Options("ConcatenationOptions")
        parts = [self.read(handle, past, WIDTH), newest]
        rows = self.op("CONCATENATION", parts, (past + 1, WIDTH), options)
        kept = self.op("SLICE", [rows, self.ints([1, 0]), self.ints([past, WIDTH])], (past, WIDTH))
        self.assign(handle, kept)
        return self.reshape(rows, 1, (past + 1) * WIDTH)

    def flag(self, share=0.5):
        return self.input(name="flag", samples=self.rng.random((self.count, 1)) < share)

    def done(self, **outputs):
        signature = self.signature(**outputs)
        return model_bytes(Model([signature.subgraph, *self.graphs[1:]], [signature])), self.data


def dense(net, x):
    return net.dense(x, WIDTH)


def residual(net, x):
    return [net.binary("ADD", x, net.op("TANH", [dense(net, x)]))]


def ring_buffer(net):
    handle = net.variable("rows", np.full((3, WIDTH), 0.5))
    return net.done(y=dense(net, net.window(handle, dense(net, net.input(*ROW)), 3)))


def handle_passed_to_a_branch(net):
    def filtered(inner, handle, x):
        return dense(inner, inner.window(handle, x, 2))

    handle, x = net.variable("rows", np.zeros((2, WIDTH))), dense(net, net.input(*ROW))
    [y] = net.branch(net.flag(), filtered, lambda inner, _, x: dense(inner, x), handle, x)
    return net.done(y=y)


def branch_then_loop(net):
    [x] = net.branch(net.flag(), dense, lambda _, x: x, net.input(*ROW))
    return net.done(y=dense(net, *net.repeat(3, residual, x)))


def nested_loops(net):
    def outer(inner, x):
        return inner.repeat(2, residual, dense(inner, x))

    return net.done(y=net.repeat(2, outer, net.input(*ROW))[0])


def fading_loop(net):
    """Its first iteration is by far the loudest, and a runtime shows only the last."""

    def body(inner, total, x):
        faded = inner.binary("MUL", dense(inner, x), inner.const([0.1]))
        return [inner.binary("ADD", total, faded), faded]

    return net.done(y=net.repeat(4, body, net.const(np.zeros(ROW)), net.input(*ROW))[0])


def weights_as_operands(net):
    def body(inner, x, weights, bias):
        turned = inner.op("TRANSPOSE", [weights, inner.ints([1, 0])])
        return [inner.op("TANH", [inner.dense(x, weights=turned, bias=bias)]), weights, bias]

    constants = net.weights(WIDTH, WIDTH), net.const(0.3 * net.normal(WIDTH))
    return net.done(y=net.repeat(2, body, net.input(*ROW), *constants)[0])


def composite_called_twice(net):
    block = net.callee(residual, [x := net.input(*ROW)])
    return net.done(y=net.composite(block, *net.composite(block, x))[0])


def composite_with_weights(net):
    def layer(inner, x, weights):
        return [inner.dense(x, weights=weights), x]

    x, weights = net.input(*ROW), net.weights(WIDTH, WIDTH)
    block = net.callee(layer, [x, replace(weights)])
    y, same = net.composite(block, x, weights)
    return net.done(
        y=net.binary("ADD", same, net.composite(block, y, net.weights(WIDTH, WIDTH))[0])
    )


ALL_INTEGER = [
    ring_buffer,
    handle_passed_to_a_branch,
    branch_then_loop,
    nested_loops,
    fading_loop,
    weights_as_operands,
    composite_called_twice,
    composite_with_weights,
]


def recurrence(net, keeps=0.5):
    """Its caller hands the output `next` back to the input `last`."""
    x, last = net.input(*ROW), net.input(name="last", samples=np.zeros((net.count, *ROW), "f"))
    new = net.binary("ADD", net.binary("MUL", last, net.const([keeps])), dense(net, x))
    return net.done(y=dense(net, new), next=new)
