"""When each activation and scratch buffer lives, and where TFLite Micro's planner puts it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ptq.firmware.kernels import Needs, nbytes
from ptq.graph import Array, Model, Operator, Subgraph, Tensor

ALIGNMENT = 16
OFFLINE_PLAN = "OfflineMemoryAllocation"
"""The metadata in which a compiler, such as Vela, fixes the places of tensors."""
NEVER = -1
"""The step of all that the first subgraph does not reach. It takes room nonetheless."""
_MOST_BLOCKS = 10_000
"""Placing takes quadratic time. Beyond this, the blocks count as packed without gaps."""
_MOST_STEPS, _MOST_DEPTH = 1_000_000, 64
"""These end the walk through a damaged model, whose subgraphs call each other."""


@dataclass(eq=False, slots=True)
class Block:
    nbytes: int
    offset: int = -1
    """Negative where the planner is free to choose."""
    first: int = NEVER
    last: int = NEVER


def aligned(count: int, alignment: int = ALIGNMENT) -> int:
    return count + -count % alignment


class Lifetimes:
    def __init__(self, model: Model, needs: Mapping[Operator, Needs]) -> None:
        self._model = model
        tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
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
            for callee in op.options.callees if op.options else ():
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
    """After three words of its own, an offline plan has an offset for each tensor."""
    plan = dict(model.metadata).get(OFFLINE_PLAN)
    if plan is None or plan.nbytes != 4 * (3 + count):
        return [-1] * count
    return list(map(int, np.frombuffer(plan.read(), "<i4")[3:]))


def _extent(blocks: list[Block]) -> int:
    """The largest block comes first, the later of equal ones, and takes the lowest gap it fits."""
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
    """Between stretches that are sorted by their starts, or after them."""
    if not len(lows) or lows[0] >= nbytes:
        return 0
    ends = np.maximum.accumulate(highs)
    [gaps] = (lows[1:] - ends[:-1] >= nbytes).nonzero()
    return int(ends[gaps[0] if len(gaps) else -1])
