"""Cuts subgraphs into runs of operators, makes models of those, and walks through them in steps."""

from __future__ import annotations

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ptq.errors import suggestion
from ptq.graph.calls import callees_of, renumber_callees
from ptq.graph.forms import DType
from ptq.graph.model import Model, Operator, Signature, Subgraph, Tensor

_NOT_ARRAYS = ("string", "resource", "variant", "bfloat16", "float8")

Places = dict[int, int]
"""A place in each of some subgraphs, by their numbers."""


class SplitCache(NamedTuple):
    """A cache that the caller writes itself, since the model gives only the new slice."""

    shape: tuple[int, ...]
    axis: int
    """That of time. What does not fit overwrites the oldest."""

    @classmethod
    def of(cls, model: Model, name: str) -> SplitCache | None:
        for entry in model.entries:
            cache, part = entry.inputs.get(name), entry.outputs.get(_slice_name(name))
            if cache and part and name not in entry.outputs:
                for axis, (n, m) in enumerate(zip(cache.shape, part.shape, strict=False)):
                    if n != m:
                        return cls(cache.shape, axis)
        return None


def _slice_name(cache: str) -> str:
    return cache.replace("kv_cache", "kv_slice")


class State(NamedTuple):
    """A value that the caller hands on, with its input and output in one subgraph, if any."""

    name: str
    subgraph: int
    input: Tensor | None
    output: Tensor | None
    split: SplitCache | None = None


def states_of(model: Model, names: Collection[str]) -> list[State]:
    """The states that enter under these input names, in every signature that has them."""
    found, splits = [], {name: SplitCache.of(model, name) for name in names}
    for entry in model.entries if names else ():
        number = model.subgraphs.index(entry.subgraph)
        others = {tensor for name, tensor in entry.outputs.items() if name not in entry.inputs}
        for name in sorted(names):
            read, split = entry.inputs.get(name), splits[name]
            written = entry.outputs.get(_slice_name(name) if split else name)
            if read or written:
                found.append(State(name, number, read, written or successor(read, others), split))
    return found


def feedback_problems(model: Model, state: Mapping[str, str]) -> Iterator[str]:
    """What is wrong with `state`, which names for some inputs the output that is handed back."""
    inputs = [port for entry in model.entries for port in entry.inputs.items()]
    outputs = [port for entry in model.entries for port in entry.outputs.items()]
    for pair in state.items():
        tensors = []
        for name, side, ports in zip(pair, ("input", "output"), (inputs, outputs), strict=True):
            tensors += (named := [tensor for key, tensor in ports if key == name])
            if not named:
                yield f"state: the model has no {side} {name!r}; {suggestion(name, dict(ports))}"
        if len(kinds := dict.fromkeys(f"{t.dtype} {list(t.shape)}" for t in tensors)) > 1:
            yield f"state: {pair[1]!r} cannot become {pair[0]!r}: they are {' and '.join(kinds)}"


def successor(state: Tensor | None, outputs: Collection[Tensor]) -> Tensor | None:
    """The nearest of the `outputs` that is computed from a state input and has its shape."""
    seen = set(reached := [state] if state else [])
    for tensor in reached:
        if tensor in outputs and tensor.shape == reached[0].shape:
            return tensor
        results = dict.fromkeys(t for op in tensor.readers for t in op.outputs if t not in seen)
        reached += results
        seen.update(results)
    return None


def activation_name(subgraph: int, tensor: int) -> str:
    """The name of a tensor in every segment: its place in the model that they are cut from."""
    return f"{subgraph}.{tensor}"


@dataclass(frozen=True)
class Segment:
    """Consecutive operators of one subgraph. They and the tensors are still the model's own."""

    model: Model
    subgraph: int
    operators: list[Operator]
    """They include those that make its constants, wherever in the subgraph those stand."""
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class Cuts:
    """Where a subgraph may be cut. Place n lies before operator n."""

    def __init__(self, model: Model, subgraph: int, states: Iterable[State] = ()) -> None:
        """All users of one of the `states` stay in one segment, which gives its new value."""
        self._model, self._subgraph = model, subgraph
        self._graph = graph = model.subgraphs[subgraph]
        self.names = {t: activation_name(subgraph, i) for i, t in enumerate(graph.tensors)}
        self._positions = {op: position for position, op in enumerate(graph.operators)}
        self._constant_makers: dict[Tensor, Operator] = {}
        self._made = dict.fromkeys(graph.inputs, -1)
        self._first_read: dict[Tensor, int] = {}
        self._last_read: dict[Tensor, int] = {}
        for position, op in enumerate(graph.operators):
            if self._makes_constants(op):
                self._constant_makers |= dict.fromkeys(op.outputs, op)
                continue
            self._made |= dict.fromkeys(op.outputs, position)
            for tensor in op.operands:
                self._first_read.setdefault(tensor, position)
                self._last_read[tensor] = position
        self._last_read |= dict.fromkeys(graph.outputs, len(graph.operators))
        self._states = [state for state in states if state.subgraph == subgraph]
        self.spans = {s.name: span for s in self._states if (span := self._span(s))}
        """For each state, the first and the last operator that touch it."""
        for state in self._states:
            if state.output:
                self._last_read.pop(state.output, None)
        self.places = self._places()
        """Where it may be cut, in order, always with its start and its end."""

    def position(self, tensor: Tensor) -> int:
        """The operator at which a tensor can be watched: its producer, or else its first reader."""
        made = self._made.get(tensor, -1)
        return made if made >= 0 else self._first_read.get(tensor, 0)

    def before(self, place: int) -> int:
        """The nearest cut at or before a place."""
        return self.places[bisect_right(self.places, place) - 1]

    def after(self, place: int) -> int:
        return self.places[min(bisect_left(self.places, place), len(self.places) - 1)]

    def live(self, place: int, since: int = 0) -> list[Tensor]:
        """What the operators from `since` up to a place compute for later ones, or as outputs."""
        results = (t for op in self._graph.operators[since:place] for t in op.outputs)
        return [t for t in results if t in self._made and self._last_read.get(t, -1) >= place]

    def segment(self, start: int, stop: int, outputs: Iterable[Tensor] | None = None) -> Segment:
        """The operators between two of `places`. By default they give all that is needed later."""
        assert self.before(start) == start <= stop == self.after(stop), "that is no place to cut"
        if outputs is None:
            is_last = stop == self.places[-1]
            uncomputed = [t for t in self._graph.outputs if is_last and t not in self._made]
            outputs = self.live(stop, start) + uncomputed
        written = [
            s.output for s in self._states if start <= self.spans.get(s.name, [-1])[0] < stop
        ]
        given = {self.names[tensor]: tensor for tensor in (*outputs, *filter(None, written))}
        operators = {op for op in self._graph.operators[start:stop] if not self._is_constant(op)}
        read = [*(tensor for op in operators for tensor in op.operands), *given.values()]
        for tensor in read:
            if (maker := self._constant_makers.get(tensor)) and maker not in operators:
                operators.add(maker)
                read += maker.operands
        ordered = sorted(operators, key=self._positions.__getitem__)
        read = [*(tensor for op in ordered for tensor in op.operands), *given.values()]
        inputs = {self.names[t]: t for t in read if self._made.get(t, start) < start}
        return Segment(self._model, self._subgraph, ordered, inputs, given)

    def _makes_constants(self, op: Operator) -> bool:
        if op.kind in ("DEQUANTIZE", "DENSIFY"):
            return all(t.is_constant or t in self._constant_makers for t in op.operands)
        return any(tensor.is_constant for tensor in op.outputs)

    def _is_constant(self, op: Operator) -> bool:
        return any(tensor in self._constant_makers for tensor in op.outputs)

    def _span(self, state: State) -> tuple[int, int] | None:
        own = filter(None, (state.input, state.output))
        users = [self._positions[op] for t in own for op in (t.producer, *t.readers) if op]
        return (min(users), max(users)) if users else None

    def _places(self) -> list[int]:
        end = len(self._graph.operators)
        spans = [
            (self.position(tensor), last)
            for tensor, last in self._last_read.items()
            if tensor.is_variable or (self._made.get(tensor, -1) >= 0 and not _is_array(tensor))
        ]
        spans += self.spans.values()
        # One CALL_ONCE sets up all resources, so all their users stay together.
        users = [n for op, n in self._positions.items() if _uses_resources(self._model, op)]
        if users:
            is_shared = self._subgraph in sharing_state(self._model)
            spans.append((0, end) if is_shared else (users[0], users[-1]))
        changes = [0] * (end + 2)
        for first, last in spans:
            changes[first + 1] += 1
            changes[last + 1] -= 1
        spanning = accumulate(changes[:end])
        return [*(place for place, count in enumerate(spanning) if not count), end]


def sharing_state(model: Model) -> list[int]:
    """The subgraphs of signatures that may share resource variables, and so run in one model."""
    graphs = {entry.subgraph for entry in model.entries}
    users = [g for g in graphs if any(_uses_resources(model, op) for op in g.operators)]
    return sorted(map(model.subgraphs.index, users)) if len(users) > 1 else []


def as_model(*segments: Segment, make: Callable[[Model], Model] = Model.copy) -> Model:
    """A model of segments from different subgraphs, each as a signature named by that number.

    `make` builds the copy from a view that holds the whole model's own operators and tensors.
    """
    source = segments[0].model
    callees = callees_of(source, (op for segment in segments for op in segment.operators))
    signatures = [Signature(str(s.subgraph), _subgraph(s), s.inputs, s.outputs) for s in segments]
    graphs = [entry.subgraph for entry in signatures] + [source.subgraphs[i] for i in callees]
    model = make(Model(graphs, signatures))
    renumber_callees(model, {old: new for new, old in enumerate(callees, len(segments))})
    return model


def has_state(model: Model) -> bool:
    """Whether a call leaves something behind for the next."""
    return any(tensor.is_variable or tensor.dtype is DType.RESOURCE for tensor in model.tensors)


def _subgraph(segment: Segment) -> Subgraph:
    # A new Subgraph would link the tensors, which still belong to the whole model.
    graph = copy.copy(segment.model.subgraphs[segment.subgraph])
    graph.inputs, graph.outputs = list(segment.inputs.values()), list(segment.outputs.values())
    graph.operators, graph.debug_metadata_index = segment.operators, -1
    used = [t for op in graph.operators for t in (*op.operands, *op.outputs, *op.intermediates)]
    used = [*graph.inputs, *used, *graph.outputs]
    graph.tensors = list(dict.fromkeys(used + [t.block_scales for t in used if t.block_scales]))
    return graph


def _uses_resources(model: Model, op: Operator) -> bool:
    """Whether it uses state that others see too: a resource, or a called subgraph's variable."""
    inner = [tensor for i in callees_of(model, [op]) for tensor in model.subgraphs[i].tensors]
    return (
        op.kind == "CALL_ONCE"
        or any(tensor.is_variable for tensor in inner)
        or any(tensor.dtype is DType.RESOURCE for tensor in (*op.operands, *op.outputs, *inner))
    )


def _is_array(tensor: Tensor) -> bool:
    """Whether a runtime can give a tensor's values as an array, and take them back."""
    return not tensor.dtype.startswith(_NOT_ARRAYS) and tensor.dtype.bits >= 8


class WalkStep(NamedTuple):
    segments: list[Segment]
    stored: list[str]
    """The outputs that later steps read."""
    spent: list[str]
    """What earlier steps stored, and no later one reads."""


class Walk:
    """Steps through subgraphs. Those that share state move side by side, so none is stored."""

    def __init__(self, model: Model, numbers: Iterable[int], states: Collection[State]) -> None:
        self._shared, self._linked = sharing_state(model), {state.subgraph for state in states}
        self.cuts = {n: Cuts(model, n, states) for n in {*numbers, *self._shared, *self._linked}}
        self.starts = dict.fromkeys(self.cuts, 0)
        """For each subgraph, where its next segment begins."""

    def step(self, watched: Mapping[int, list[Tensor]], limits: Mapping[int, int]) -> WalkStep:
        """The segments that compute these tensors. Later steps need nothing before `limits`."""
        numbers = set(watched)
        for together in (self._linked, self._shared, self._linked):
            numbers.update(together if numbers.intersection(together) else ())
        resumes = self._resumes(numbers, limits)
        stops = {n: resumes.get(n, self.starts[n]) for n in sorted(numbers)}
        for number, tensors in watched.items():
            graph = self.cuts[number]
            last = max(map(graph.position, tensors), default=-1)
            stops[number] = graph.after(max(stops[number], last + 1))
        stops |= {n: self.cuts[n].places[-1] for n in numbers.intersection(self._shared)}
        step = WalkStep([], [], [])
        # Only what cannot be cut, or is wanted in both steps, runs twice.
        for number, stop in self._ahead(stops).items():
            graph, start = self.cuts[number], self.starts[number]
            self.starts[number] = resume = resumes.get(number, start)
            handed = graph.live(resume, start)
            kept = set(graph.live(resume) if number in resumes else ())
            step.stored.extend(graph.names[t] for t in handed)
            step.spent.extend(graph.names[t] for t in graph.live(start) if t not in kept)
            segment = graph.segment(start, stop, [*watched.get(number, ()), *handed])
            if segment.operators or segment.outputs:
                step.segments.append(segment)
        return step

    def _resumes(self, numbers: Collection[int], limits: Mapping[int, int]) -> Places:
        """The last cuts within the limits before which all subgraphs have passed equal states."""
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
        """The first cuts from `stops` on before which all subgraphs have passed equal states."""
        spans = [(n, *each) for n in stops for each in self.cuts[n].spans.items()]
        while True:
            begun = {name for n, name, (first, _) in spans if first < stops[n]}
            lacking = [(n, b) for n, name, (_, b) in spans if name in begun and b >= stops[n]]
            if not lacking:
                return stops
            for number, last in lacking:
                stops[number] = max(stops[number], self.cuts[number].after(last + 1))
