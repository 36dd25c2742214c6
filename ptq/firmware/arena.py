"""The arena that TFLite Micro's interpreter needs, computed from the graph alone.

Its head holds activations and scratch buffers, which take turns. Its tail holds what stays: records
of tensors and operators, the kernels' tables, and state. While the interpreter starts, it borrows
the head's room for lists of its own, which in a small model are the larger.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ptq.firmware.kernels import inspected, nbytes, needs_of, operand
from ptq.firmware.lifetimes import Lifetimes, aligned
from ptq.graph import Model, Operator, Tensor

# The sizes of the interpreter's records, with 64-bit pointers.
_ALLOCATORS = 504
"""With room for the padding between them and what follows."""
_SUBGRAPH, _TENSOR, _NODE, _POINTER = 24, 24, 64, 8
_VARIABLES, _VARIABLE = 16, 40
_FULL_TENSOR, _QUANTIZATION = 64, 24
"""What kernels see while they prepare, and the firmware of each input and output."""
_REQUEST, _SPARE_REQUESTS = 16, 12
_LIFETIME, _PLACE = 32, 40


class Arena(NamedTuple):
    nbytes: int
    head: int
    peak: Operator | None
    """Where the most activations and scratch buffers live at once."""


def arena_of(model: Model) -> Arena:
    needs = {op: needs_of(op) for op in model.operators}
    lifetimes = Lifetimes(model, needs)
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    names = len(variable_names(model))

    tail = _ALLOCATORS + _VARIABLES * bool(names) + _VARIABLE * names
    tail += _SUBGRAPH * len(model.subgraphs) + _TENSOR * len(tensors) + _NODE * len(needs)
    tail = aligned(tail + sum(each.options for each in needs.values()))
    tail += _buffers(each.record for each in needs.values())

    most = requests = 0
    variables: set[Hashable] = set()
    for op, each in needs.items():
        tail += _buffers(each.tables)
        if op.kind == "ASSIGN_VARIABLE" and (variable := _variable(op)) not in variables:
            variables.add(variable)
            tail += aligned(nbytes(operand(op, 1)))
        requests += len(each.scratch)
        seen = sum(map(_full_tensor, inspected(op)))
        most = max(most, tail + _REQUEST * (requests + _SPARE_REQUESTS) + seen)

    tail += aligned(_POINTER * requests) + _buffers(nbytes(t) for t in tensors if t.is_variable)
    planning = aligned(_POINTER * len(model.subgraphs) + _LIFETIME * (len(tensors) + requests))
    planning += _REQUEST * (requests + _SPARE_REQUESTS) + _PLACE * len(lifetimes.blocks)
    most = max(most, tail + planning)

    main = model.subgraphs[0]
    for side in (main.inputs, main.outputs):
        tail += aligned(_POINTER * len(side) + sum(map(_full_tensor, side)))
    head = lifetimes.head()
    return Arena(aligned(max(most, head + tail)), head, lifetimes.peak()[1])


def variable_names(model: Model) -> set[tuple[str, str]]:
    return {_name(op) for op in model.operators if op.kind == "VAR_HANDLE"}


def _name(handle: Operator) -> tuple[str, str]:
    return handle.option("container") or "", handle.option("shared_name") or ""


def _variable(access: Operator) -> Hashable:
    """A handle that a subgraph got as an input counts as a variable of its own."""
    handle = operand(access, 0)
    return _name(handle.producer) if handle.producer else handle


def _buffers(sizes: Iterable[int]) -> int:
    return sum(map(aligned, sizes))


def _full_tensor(tensor: Tensor) -> int:
    """It has a zero point for each scale, whatever the file holds."""
    scales = tensor.form.scale.size
    return _FULL_TENSOR + (scales and _QUANTIZATION + aligned(4 + 4 * scales, _POINTER))
