"""Runs a model's operators one after another, through calls of subgraphs and variables."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import numpy as np

from ptq.errors import ModelError, listing
from ptq.formats.reader import densified
from ptq.graph import Array, Model, Operator, Subgraph, Tensor
from ptq.reference import (  # noqa: F401 (importing a family registers its kernels)
    activations,
    arithmetic,
    indexing,
    movement,
    recurrent,
    reductions,
    softmax,
    weighted,
)
from ptq.reference.kernel import (
    KERNELS,
    LITERT,
    MICRO,
    Kernel,
    Node,
    RuntimeRounding,
    require,
    stored,
)
from ptq.text import printable


@stored("IF")
def branch(node: Node, condition: Array, *inputs: Array) -> list[Array]:
    taken = "then_subgraph_index" if condition.item() else "else_subgraph_index"
    return node.machine.call(node.option(taken), inputs)


@stored("WHILE")
def loop(node: Node, *inputs: Array) -> list[Array]:
    carried = list(inputs)
    while node.machine.call(node.option("cond_subgraph_index"), carried)[0].item():
        carried = node.machine.call(node.option("body_subgraph_index"), carried)
    return carried


@stored("STABLEHLO_COMPOSITE")
def composite(node: Node, *inputs: Array) -> list[Array]:
    return node.machine.call(node.option("decomposition_subgraph_index"), inputs)


@stored("CALL_ONCE")
def call_once(node: Node) -> list[Array]:
    subgraph = node.option("init_subgraph_index")
    if subgraph not in node.machine.memory:
        node.machine.call(subgraph, [])
        node.machine.memory[subgraph] = np.array(True)
    return []


@stored("VAR_HANDLE")
def variable_handle(node: Node) -> Array:
    return np.array([node.option(key) or b"" for key in ("container", "shared_name")], object)


@stored("ASSIGN_VARIABLE")
def assign_variable(node: Node, handle: Array, value: Array) -> list[Array]:
    node.machine.memory[tuple(handle)] = value.copy()
    return []


@stored("READ_VARIABLE")
def read_variable(node: Node, handle: Array) -> Array:
    require(tuple(handle) in node.machine.memory, "the variable has no value yet")
    return node.machine.memory[tuple(handle)]


class Interpreter:
    """The numpy reference as a backend."""

    def __init__(self, model: Model, rounding: RuntimeRounding = LITERT) -> None:
        self.model, self.rounding = model, rounding
        self.memory: dict[Hashable, Array] = {}

    def run(self, entry: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
        signature = self.model.entries[entry]
        values = {tensor: inputs[name] for name, tensor in signature.inputs.items()}
        results = self._evaluate(signature.subgraph, values, list(signature.outputs.values()))
        return dict(zip(signature.outputs, results, strict=True))

    def reset(self) -> None:
        self.memory = {key: v for key, v in self.memory.items() if not isinstance(key, Tensor)}

    def call(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        graph = self.model.subgraphs[subgraph]
        return self._evaluate(graph, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)

    def apply(self, op: Operator, values: Mapping[Tensor, Array]) -> list[Array]:
        """The stored outputs of one operator. `values` need not hold constants or state."""
        if (kernel := find_kernel(op)) is None:
            raise _unsupported([op])
        try:
            inputs = [tensor and self._read(tensor, values) for tensor in op.inputs]
            with np.errstate(all="ignore"):
                results = kernel(Node(op, self), *inputs)
                pairs = zip(
                    results if isinstance(results, list) else [results], op.outputs, strict=True
                )
                return [np.asarray(y).astype(t.dtype.numpy, copy=False) for y, t in pairs]
        except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError) as error:
            raise ModelError(f"the numpy reference cannot run {op}: {error}") from error

    def _evaluate(
        self, graph: Subgraph, values: dict[Tensor, Array], wanted: list[Tensor]
    ) -> list[Array]:
        uses = Counter([*wanted, *(tensor for op in graph.operators for tensor in op.operands)])
        for op in graph.operators:
            values.update(zip(op.outputs, self.apply(op, values), strict=True))
            uses.subtract(op.operands)
            for tensor in op.operands + op.outputs:
                if not uses[tensor]:
                    values.pop(tensor, None)
        return [self._read(tensor, values) for tensor in wanted]

    def _read(self, tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
        if tensor in values:
            return values[tensor]
        if tensor in self.memory:
            return self.memory[tensor]
        if tensor.is_constant:
            return densified(tensor) if tensor.sparsity else tensor.stored()
        if tensor.is_variable or not tensor.size:
            return np.full(tensor.shape, tensor.form.zero, tensor.dtype.numpy)
        raise ModelError(f"tensor {tensor} is read, but nothing gives it a value")


def run_operator(
    model: Model, op: Operator, values: Mapping[Tensor, Array], rounding: RuntimeRounding = LITERT
) -> list[Array]:
    """The stored outputs of one of the model's operators, from the stored values of its inputs.

    Where `values` lacks them, constants come from the model and state starts at zero.
    """
    return Interpreter(model, rounding).apply(op, values)


def find_kernel(op: Operator) -> Kernel | None:
    return KERNELS.get((op.kind, any(t.form.is_quantized for t in op.operands + op.outputs)))


def _unsupported(operators: list[Operator]) -> ModelError:
    def described(op: Operator) -> str:
        if op.custom_code:
            return f"the custom operator {printable(op.custom_code)}"
        return f"quantized {op.kind}" if (op.kind, False) in KERNELS else op.kind

    heading = "use the backend 'litert', because the numpy reference has no kernel for"
    return ModelError(listing(heading, map(described, operators)))


def _backend(rounding: RuntimeRounding, model: Model, threads: int) -> Interpreter:
    if missing := [op for op in model.operators if find_kernel(op) is None]:
        raise _unsupported(missing)
    return Interpreter(model, rounding)


like_litert = partial(_backend, LITERT)
like_micro = partial(_backend, MICRO)
