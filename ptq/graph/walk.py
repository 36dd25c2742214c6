"""Moves through a model in steps, each of which goes on where the last one ended."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ptq.graph.model import Model, Tensor
from ptq.graph.segments import Cuts, Segment, sharing_state
from ptq.graph.states import State

Places = dict[int, int]
"""A place in each of some subgraphs, by their numbers."""


class Step(NamedTuple):
    segments: list[Segment]
    stored: list[str]
    """The outputs that later steps read."""
    spent: list[str]
    """What earlier steps stored, and no later one reads."""


class Walk:
    """Subgraphs that hand state to each other move abreast, so that no state is ever stored."""

    def __init__(self, model: Model, numbers: Iterable[int], states: Collection[State]) -> None:
        self._shared, self._linked = sharing_state(model), {state.subgraph for state in states}
        self.cuts = {n: Cuts(model, n, states) for n in {*numbers, *self._shared, *self._linked}}
        self._starts = dict.fromkeys(self.cuts, 0)

    def step(self, watched: Mapping[int, list[Tensor]], limits: Mapping[int, int]) -> Step:
        """Computes these tensors. Later steps want nothing before `limits`, or nothing at all."""
        numbers = set(watched)
        for together in (self._linked, self._shared, self._linked):
            numbers.update(together if numbers.intersection(together) else ())
        resumes = self._resumes(numbers, limits)
        stops = {n: resumes.get(n, self._starts[n]) for n in sorted(numbers)}
        for number, tensors in watched.items():
            graph = self.cuts[number]
            stops[number] = graph.after(max(stops[number], 1 + max(map(graph.position, tensors))))
        stops |= {n: self.cuts[n].places[-1] for n in numbers.intersection(self._shared)}
        step = Step([], [], [])
        # Only what cannot be cut, or is wanted in both steps, runs twice.
        for number, stop in self._ahead(stops).items():
            graph, start = self.cuts[number], self._starts[number]
            self._starts[number] = resume = resumes.get(number, start)
            handed = graph.live(resume, start)
            kept = set(graph.live(resume) if number in resumes else ())
            step.stored.extend(graph.names[t] for t in handed)
            step.spent.extend(graph.names[t] for t in graph.live(start) if t not in kept)
            segment = graph.segment(start, stop, [*watched.get(number, ()), *handed])
            if segment.operators or segment.outputs:
                step.segments.append(segment)
        return step

    def _resumes(self, numbers: Collection[int], limits: Mapping[int, int]) -> Places:
        """The last cuts within the limits that have the same states behind them."""
        places = {n: self.cuts[n].before(limits[n]) for n in numbers if n in limits}
        if not (self._linked.intersection(limits) and self._linked.intersection(numbers)):
            return places
        places = {n: self.cuts[n].places[-1] for n in self._linked} | places
        while True:
            spans = [(n, *each) for n in self._linked for each in self.cuts[n].spans.items()]
            to_come = {name for n, name, (first, _) in spans if first >= places[n]}
            passed = [(n, a) for n, name, (a, _) in spans if name in to_come and a < places[n]]
            if not passed:
                return places
            for number, first in passed:
                places[number] = min(places[number], self.cuts[number].before(first))

    def _ahead(self, stops: Places) -> Places:
        """The first cuts from there on that have the same states behind them."""
        spans = [(n, *each) for n in stops for each in self.cuts[n].spans.items()]
        while True:
            begun = {name for n, name, (first, _) in spans if first < stops[n]}
            lacking = [(n, b) for n, name, (_, b) in spans if name in begun and b >= stops[n]]
            if not lacking:
                return stops
            for number, last in lacking:
                stops[number] = max(stops[number], self.cuts[number].after(last + 1))
