"""Splits calibration into sweeps that fit in memory. Each goes on where the last one ended."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ptq.calibration.cells import sequence_of
from ptq.calibration.store import Key
from ptq.graph import Model, Tensor
from ptq.graph.calls import callees_of
from ptq.graph.segments import Cuts, as_model
from ptq.graph.states import State
from ptq.graph.walk import Walk

SWEEP_BYTES = 1 << 30
"""What one sweep may hold in measures, in tensors that are watched and in weights."""


class Sweep(NamedTuple):
    """One run of the samples through a segment of some subgraphs."""

    model: Model
    keys: list[Key]
    stored: list[str]
    """The outputs that later sweeps read."""
    spent: list[str]
    """What earlier sweeps stored, and no later one reads."""


def sweeps(
    model: Model, sizes: Mapping[Key, int], fed: Collection[int], states: Collection[State] = ()
) -> Iterator[Sweep]:
    """`sizes` has the bytes of each measure that is wanted; samples feed the subgraphs `fed`."""
    yield from _of_entries(model, {k: n for k, n in sizes.items() if k.subgraph in fed}, states)
    if inner := {key: size for key, size in sizes.items() if key.subgraph not in fed}:
        yield from _of_callees(model, inner, fed, states)


def _of_callees(
    model: Model, sizes: Mapping[Key, int], fed: Collection[int], states: Collection[State]
) -> Iterator[Sweep]:
    """Whole runs. Each called subgraph bears its old number as its name."""
    cuts = [Cuts(model, number, states) for number in sorted(fed)]
    segments = [each.segment(0, each.places[-1], ()) for each in cuts]
    whole = as_model(*segments)
    callees = callees_of(model, (op for segment in segments for op in segment.operators))
    for number, graph in zip(callees, whole.subgraphs[len(segments) :], strict=True):
        graph.name = str(number)
    reached = {key: size for key, size in sizes.items() if key.subgraph in callees}
    for keys in _groups(model, reached, dict.fromkeys(reached, -1)):
        yield Sweep(whole, keys, [], [])


def _of_entries(
    model: Model, sizes: Mapping[Key, int], states: Collection[State]
) -> Iterator[Sweep]:
    walk = Walk(model, {key.subgraph for key in sizes}, states)
    tensors = {key: model.subgraphs[key.subgraph].tensors[key.tensor] for key in sizes}
    positions = {key: walk.cuts[key.subgraph].position(tensors[key]) for key in sizes}
    firsts = {n: sorted(first for first, _ in cuts.spans.values()) for n, cuts in walk.cuts.items()}

    def order(key: Key) -> tuple[int, ...]:
        """Signatures that hand state to each other take turns, state by state."""
        passed = bisect_right(firsts[key.subgraph], positions[key])
        return passed, key.subgraph, positions[key], key.tensor

    waiting = sorted(sizes, key=order)
    for keys in list(_groups(model, {key: sizes[key] for key in waiting}, positions)):
        del waiting[: len(keys)]
        watched: dict[int, list[Tensor]] = {}
        for key in keys:
            needed = filter(None, [tensors[key], sequence_of(tensors[key])])
            watched.setdefault(key.subgraph, []).extend(needed)
        step = walk.step(watched, {key.subgraph: positions[key] for key in reversed(waiting)})
        yield Sweep(as_model(*step.segments), keys, step.stored, step.spent)


def _groups(
    model: Model, sizes: Mapping[Key, int], positions: Mapping[Key, int]
) -> Iterator[list[Key]]:
    """Splits the keys, in their order, so that each part fits in memory."""
    keys: list[Key] = []
    held: dict[object, int] = {}
    total = 0
    reached: dict[int, int] = {}
    for key in sizes:
        graph = model.subgraphs[key.subgraph]
        start, reached[key.subgraph] = reached.get(key.subgraph, 0), positions[key]
        operands = (t for op in graph.operators[start : positions[key] + 1] for t in op.operands)
        needs: dict[object, int] = {t.buffer: t.buffer.nbytes for t in operands if t.buffer}
        needs |= {key: sizes[key], graph.tensors[key.tensor]: 4 * graph.tensors[key.tensor].size}
        total += sum(nbytes for thing, nbytes in needs.items() if thing not in held)
        if keys and total > SWEEP_BYTES:
            yield keys
            keys, held, total = [], {}, sum(needs.values())
        keys.append(key)
        held |= needs
    if keys:
        yield keys
