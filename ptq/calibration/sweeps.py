"""Splits calibration into sweeps that fit in memory. Each goes on where the last one ended."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

from ptq.calibration.store import Key
from ptq.graph import Model
from ptq.graph.segments import Cuts, as_model, sharing_state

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


def sweeps(model: Model, sizes: Mapping[Key, int]) -> Iterator[Sweep]:
    """`sizes` has the bytes of each measure that is wanted."""
    shared = sharing_state(model)
    cuts = {number: Cuts(model, number) for number in {*shared, *(key.subgraph for key in sizes)}}
    tensors = {key: model.subgraphs[key.subgraph].tensors[key.tensor] for key in sizes}
    positions = {key: cuts[key.subgraph].position(tensors[key]) for key in sizes}
    groups = list(_groups(model, sizes, positions))
    starts = dict.fromkeys(cuts, 0)
    cached: list[str] = []
    for keys, following in zip_longest(groups, groups[1:], fillvalue=list[Key]()):
        numbers = {key.subgraph for key in keys}
        segments, stored, live = [], [], []
        for number in sorted(numbers.union(shared) if numbers.intersection(shared) else numbers):
            graph, start = cuts[number], starts[number]
            own = [key for key in keys if key.subgraph == number]
            stop = max((positions[key] + 1 for key in own), default=graph.places[-1])
            handed = []
            if following and following[0].subgraph == number:
                # Only what cannot be cut, or is measured in both sweeps, runs twice.
                starts[number] = resume = graph.before(positions[following[0]])
                stop, handed = max(stop, resume), graph.live(resume, start)
                stored = [graph.names[tensor] for tensor in handed]
                live = [graph.names[tensor] for tensor in graph.live(resume)]
            outputs = [tensors[key] for key in own] + handed
            segments.append(graph.segment(start, graph.after(stop), outputs))
        yield Sweep(as_model(*segments), keys, stored, list(set(cached).difference(live)))
        cached = live


def _groups(
    model: Model, sizes: Mapping[Key, int], positions: Mapping[Key, int]
) -> Iterator[list[Key]]:
    """Splits the keys, in the order of the operators, so that each part fits in memory."""
    keys: list[Key] = []
    held: dict[object, int] = {}
    total = 0
    for key in sorted(sizes, key=lambda key: (key.subgraph, positions[key], key.tensor)):
        graph = model.subgraphs[key.subgraph]
        start = positions[keys[-1]] if keys and keys[-1].subgraph == key.subgraph else 0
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
