"""The arena that TFLite Micro needs: when each tensor lives, and where its planner puts it.

Its head holds activations and scratch buffers, which take turns. Its tail holds what stays: records
of tensors and operators, the kernels' tables, and state. While the interpreter starts, it borrows
the head's room for lists of its own, which in a small model are the larger.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ptq.export.firmware.builds import KERNEL_LIBRARIES, REFERENCE, MicroBuild, RecordSizes
from ptq.export.firmware.kernels import Needs, aligned, nbytes, operand
from ptq.graph import Array, Model, Operator, Subgraph, Tensor

OFFLINE_PLAN = "OfflineMemoryAllocation"
"""The metadata in which a compiler, such as Vela, fixes the places of tensors."""
NEVER = -1
"""The step given to tensors that the first subgraph never reaches. They still take room."""
_MOST_BLOCKS = 10_000
"""Placing takes quadratic time. Beyond this, the blocks count as packed without gaps."""
_MOST_STEPS, _MOST_DEPTH = 1_000_000, 64
"""Limits that end the walk through a damaged model, whose subgraphs call each other."""
_VARIABLES, _VARIABLE, _PLACE = 16, 40, 40
"""The most bytes of the table of variables, of its entries, and of the planner's entries."""
_SPARE_REQUESTS = 12


@dataclass(eq=False, slots=True)
class Block:
    """A tensor or a scratch buffer, with the first and the last step that use it."""

    nbytes: int
    offset: int = -1
    """Its place in an offline plan; negative where the planner is free to choose."""
    first: int = NEVER
    last: int = NEVER


class Lifetimes:
    def __init__(self, model: Model, needs: Mapping[Operator, Needs]) -> None:
        self._model = model
        tensors = model.tensors
        self.tensors = {
            tensor: Block(aligned(nbytes(tensor)), offset)
            for tensor, offset in zip(tensors, _fixed_offsets(model, len(tensors)), strict=True)
            if _is_planned(tensor, offset)
        }
        self._scratch = {
            op: [Block(aligned(size)) for size in each.scratch]
            for op, each in needs.items()
            if each.scratch
        }
        self.blocks = [*self.tensors.values(), *(b for bs in self._scratch.values() for b in bs)]
        self.steps: list[Operator | None] = [None]
        self._walk(model.subgraphs[0], ())

    def peak(self) -> tuple[int, Operator | None]:
        """The most bytes that live at once, and the first operator at which they do."""
        changes = [0] * (len(self.steps) + 1)
        for block in self.blocks:
            if block.first != NEVER:
                changes[block.first] += block.nbytes
                changes[block.last + 1] -= block.nbytes
        loads = list(zip(accumulate(changes), self.steps, strict=False))
        return max(loads, key=lambda load: (load[0], load[1] is not None))

    def head(self) -> int:
        """The bytes that hold all blocks."""
        live = [block for block in self.blocks if block.first != NEVER]
        idle = sum(block.nbytes for block in self.blocks if block.first == NEVER)

        return max(idle, self.peak()[0] if len(live) > _MOST_BLOCKS else _extent(live))

    def _walk(self, graph: Subgraph, callers: tuple[Subgraph, ...]) -> None:
        if graph in callers or len(callers) > _MOST_DEPTH or len(self.steps) > _MOST_STEPS:
            return
        self._use(map(self.tensors.get, graph.inputs))
        for op in graph.operators:
            self.steps.append(op)
            written = [*map(self.tensors.get, op.outputs), *self._scratch.get(op, ())]
            self._use(written)
            for callee in op.callees:
                self.steps.append(op)
                self._walk(self._model.subgraphs[callee], (*callers, graph))
            self._use([*written, *map(self.tensors.get, op.operands)])
        self._use(map(self.tensors.get, graph.outputs))

    def _use(self, blocks: Iterable[Block | None]) -> None:
        for block in filter(None, blocks):
            block.last = len(self.steps) - 1
            if block.first == NEVER:
                block.first = block.last


def _is_planned(tensor: Tensor, offset: int) -> bool:
    if tensor.producer:
        return tensor.producer.kind != "VAR_HANDLE" and nbytes(tensor) > 0
    return not tensor.buffer and (offset >= 0 or not tensor.is_variable) and nbytes(tensor) > 0


def _fixed_offsets(model: Model, count: int) -> list[int]:
    """The offsets that an offline plan gives the tensors. They follow a header of three words."""
    plan = dict(model.metadata).get(OFFLINE_PLAN)
    if plan is None or plan.nbytes != 4 * (3 + count):
        return [-1] * count
    return list(map(int, np.frombuffer(plan.read(), "<i4")[3:]))


def _extent(blocks: list[Block]) -> int:
    """The bytes that blocks take, if each gets the lowest gap that fits, the largest first."""
    order = sorted(blocks, key=lambda block: (block.offset >= 0, block.nbytes))[::-1]
    firsts, lasts = np.array([b.first for b in order]), np.array([b.last for b in order])
    lows, highs = np.zeros((2, len(order)), np.int64)
    for count, block in enumerate(order):
        if (start := block.offset) < 0:
            [others] = ((firsts[:count] <= block.last) & (lasts[:count] >= block.first)).nonzero()
            others = others[lows[others].argsort()]
            start = _lowest_gap(lows[others], highs[others], block.nbytes)
        lows[count], highs[count] = start, start + block.nbytes
    return int(highs.max(initial=0))


def _lowest_gap(lows: Array, highs: Array, nbytes: int) -> int:
    """The lowest offset that has room, between stretches sorted by their starts or after them."""
    if not len(lows) or lows[0] >= nbytes:
        return 0
    ends = np.maximum.accumulate(highs)
    [gaps] = (lows[1:] - ends[:-1] >= nbytes).nonzero()
    return int(ends[gaps[0] if len(gaps) else -1])


class Arena(NamedTuple):
    nbytes: int
    head: int
    peak: Operator | None
    """Where the most activations and scratch buffers live at once."""


def arena_of(model: Model, kernel_library: str = REFERENCE) -> Arena:
    """The arena in which every build with these kernels prepares the model and runs it."""
    arenas = (_arena_in(build, model) for build in KERNEL_LIBRARIES[kernel_library].builds)
    return max(arenas, key=lambda arena: arena.nbytes)


def _arena_in(build: MicroBuild, model: Model) -> Arena:
    sizes, needs = build.sizes, {op: build.needs_of(op) for op in model.operators}
    lifetimes = Lifetimes(model, needs)
    tensors = model.tensors
    names = len(variable_names(model))

    tail = sizes.allocators + _VARIABLES * bool(names) + _VARIABLE * names
    tail += sizes.subgraph * len(model.subgraphs)
    tail += sizes.tensor * len(tensors) + sizes.node * len(needs)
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
        seen = _full_tensors(each.inspected, sizes)
        most = max(most, tail + sizes.request * (requests + _SPARE_REQUESTS) + seen)

    tail += aligned(sizes.pointer * requests)
    tail += _buffers(nbytes(tensor) for tensor in tensors if tensor.is_variable)
    planning = sizes.lifetime * (len(tensors) + requests)
    planning = aligned(planning + sizes.pointer * len(model.subgraphs))
    planning += sizes.request * (requests + _SPARE_REQUESTS) + _PLACE * len(lifetimes.blocks)
    most = max(most, tail + planning)

    main = model.subgraphs[0]
    for side in (main.inputs, main.outputs):
        tail += aligned(sizes.pointer * len(side) + _full_tensors(side, sizes))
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


def _full_tensors(tensors: list[Tensor], sizes: RecordSizes) -> int:
    """The bytes of tensors as kernels see them, with a zero point for each scale."""
    counts = [tensor.form.scale.size for tensor in tensors if tensor.form.scale.size]
    zero_points = sum(aligned(4 + 4 * count, sizes.pointer) for count in counts)
    return sizes.full_tensor * len(tensors) + sizes.quantization * len(counts) + zero_points
