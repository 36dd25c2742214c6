"""Calls of subgraphs, and resource variables."""

import numpy as np

from ptq.graph import Array
from ptq.reference.kernel import Node, require, stored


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
