"""Runs segments of a model on activations, which wait on disk between them."""

from __future__ import annotations

import pickle
import shutil
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, count, pairwise
from typing import NamedTuple, cast

import numpy as np

from ptq.data import Samples
from ptq.files import Scratch, using_temporary_room
from ptq.graph import Array, Form, Model, Tensor
from ptq.graph.segments import SplitCache, State, activation_name, states_of
from ptq.runtime.backends import Backend


class Carried(NamedTuple):
    """A state, with the names that segments give to its input and output in one subgraph."""

    name: str
    input: str | None
    output: str | None
    split: SplitCache | None = None


class Call(NamedTuple):
    """One run of a subgraph on one sample, as far as it has come."""

    number: int
    """The sample's place in the user's data."""
    subgraph: int
    slot: int
    """The call's place in the cache."""
    values: Mapping[str, Array]
    """Stored values, by the names that segments give to tensors."""
    carried: tuple[Carried, ...] = ()
    offset: int = 0
    """The sample's place in its passage."""
    is_first: bool = True
    """Whether it is the first of its passage to run these segments, so that state is cleared."""

    def only(self, names: Iterable[str]) -> Call:
        return self._replace(values={name: self.values[name] for name in names})


class _Row(NamedTuple):
    number: int
    subgraph: int
    sample: int
    slot: int
    offset: int
    inputs: Mapping[str, tuple[str, Form]]
    """For each input of the subgraph but the states, its name in the sample and its form."""
    carried: tuple[Carried, ...]


def fed_states(model: Model, samples: Samples) -> list[State]:
    """The states that these samples leave to the model, in the subgraphs that they call."""
    called = {model.subgraphs.index(model.entries[entry].subgraph) for entry in samples.entries}
    return [s for s in states_of(model, samples.state_names(model)) if s.subgraph in called]


@dataclass(frozen=True)
class ActivationCache:
    """On disk, for each sample: the model's inputs, and the activations that were `put`.

    Slices, selections and pickled copies are cheap, and all share one folder, which lasts as long
    as any of them in the process that made it. A tensor is written once, however long it is live.
    """

    _samples: Samples
    _passages: tuple[tuple[_Row, ...], ...]
    _selected: Mapping[int, list[str]] = field(default_factory=dict)
    _scratch: Scratch = field(default_factory=Scratch)

    @classmethod
    def of(cls, model: Model, samples: Samples, *, streams: bool = False) -> ActivationCache:
        """A cache of the samples alone. With `streams`, they run a second time, as one passage."""
        feeds, states = [], fed_states(model, samples)
        for entry in model.entries:
            number = model.subgraphs.index(entry.subgraph)
            names: dict[Tensor | None, str]
            names = {t: activation_name(number, i) for i, t in enumerate(entry.subgraph.tensors)}
            carried = tuple(
                Carried(name, names.get(read), names.get(written), split)
                for name, subgraph, read, written, split in states
                if subgraph == number
            )
            given = entry.inputs.keys() - {state.name for state in carried}
            inputs = {names[t]: (key, t.form) for key, t in entry.inputs.items() if key in given}
            feeds.append((number, inputs, carried))

        slots = count()

        def row(place: int, offset: int) -> _Row:
            one = samples[place : place + 1]
            subgraph, inputs, carried = feeds[one.entries.pop()]
            return _Row(one.numbers[0], subgraph, place, next(slots), offset, inputs, carried)

        ends = accumulate(map(len, samples.passages(model)), initial=0)
        spans = [*pairwise(ends), *[(0, len(samples))] * streams]
        passages = (
            tuple(row(at, at - start) for at in range(start, stop)) for start, stop in spans
        )
        return cls(samples, tuple(passages))

    def feeding(self, segments: Model) -> ActivationCache:
        """The samples that a model of segments can run. Iterating gives their calls."""
        selected = {int(entry.key or 0): list(entry.inputs) for entry in segments.entries}
        passages = (tuple(r for r in rows if r.subgraph in selected) for rows in self._passages)
        return replace(self, _passages=tuple(filter(None, passages)), _selected=selected)

    def __len__(self) -> int:
        """The number of samples. Here and in slices, a passage counts as one."""
        return len(self._passages)

    def __getitem__(self, part: slice) -> ActivationCache:
        return replace(self, _passages=self._passages[part])

    def __iter__(self) -> Iterator[Call]:
        wanted: dict[int, list[str]] = {}
        for rows in self._passages:
            stored = cache(partial(self._load, rows[0].slot - rows[0].offset))
            for row in rows:
                if (names := wanted.get(row.subgraph)) is None:
                    states = {state.input for state in row.carried}
                    names = [name for name in self._selected[row.subgraph] if name not in states]
                    wanted[row.subgraph] = names
                fed = self._fed(row, [name for name in names if name in row.inputs])
                values = fed | {n: stored(n)[row.slot] for n in names if n not in fed}
                place = row.number, row.subgraph, row.slot
                yield Call(*place, values, row.carried, row.offset, row is rows[0])

    def _fed(self, row: _Row, names: list[str]) -> dict[str, Array]:
        if not names:
            return {}
        [sample] = self._samples[row.sample : row.sample + 1]
        return {n: row.inputs[n][1].encode(sample.inputs[row.inputs[n][0]]) for n in names}

    def _load(self, passage: int, name: str) -> dict[int, Array]:
        """One tensor's values in a passage, by slot. A file for each token would be slow."""
        with (self._scratch.path / name / str(passage)).open("rb") as file:
            return dict(pickle.load(file) for _ in iter(file.peek, b""))

    def put(self, *calls: Call) -> None:
        """Stores the values of some calls of one passage. Others may be put at the same time."""
        with using_temporary_room():
            for name in dict.fromkeys(name for call in calls for name in call.values):
                (folder := self._scratch.path / name).mkdir(exist_ok=True)
                path = folder / str(calls[0].slot - calls[0].offset)
                with path.open("wb" if calls[0].is_first else "ab") as file:
                    for call in (call for call in calls if name in call.values):
                        pickle.dump((call.slot, call.values[name]), file, pickle.HIGHEST_PROTOCOL)

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            shutil.rmtree(self._scratch.path / name)


class Runner:
    """Runs calls through a model of segments. State carries over from call to call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._entries = {int(e.key or 0): (i, e) for i, e in enumerate(backend.model.entries)}
        self._states: dict[str, Array] = {}
        self._filled: dict[str, int] = {}
        self._carried: dict[int, list[Carried]] = {}

    def run(self, call: Call) -> Call:
        """The call with the outputs added, for later segments. They last until the next run."""
        position, entry = self._entries[call.subgraph]
        if call.is_first:
            self._backend.reset()
            self._states.clear()
            self._filled.clear()
        if (carried := self._carried.get(call.subgraph)) is None:
            io = {*entry.inputs, *entry.outputs}
            carried = [state for state in call.carried if io & {state.input, state.output}]
            self._carried[call.subgraph] = carried
        inputs = {}
        for name, read, *_ in carried:
            if read and (tensor := entry.inputs.get(read)):
                if name not in self._states:
                    self._states[name] = tensor.form.encode(np.zeros(tensor.shape, np.float32))
                inputs[read] = self._states[name]
        inputs |= {name: call.values[name] for name in entry.inputs if name not in inputs}
        outputs = self._backend.run(position, inputs)
        for name, _, written, split in carried:
            if written and written in entry.outputs:
                new = outputs[written]
                self._states[name] = self._appended(name, new, split) if split else new.copy()
        # A chain leaves each output in the runtime until it is read. It is never written to.
        earlier = call.values.maps if isinstance(call.values, ChainMap) else [call.values]
        maps = cast(list[MutableMapping[str, Array]], [outputs, *earlier])
        return call._replace(values=ChainMap(*maps))

    def _appended(self, name: str, part: Array, split: SplitCache) -> Array:
        """A split cache, with a slice after those of the earlier calls, which have no padding."""
        cache = (
            self._states[name].copy() if name in self._states else np.zeros(split.shape, part.dtype)
        )
        places = self._filled.get(name, 0) + np.arange(part.shape[split.axis])
        cache.swapaxes(0, split.axis)[places % split.shape[split.axis]] = part.swapaxes(
            0, split.axis
        )
        self._filled[name] = places[-1] + 1
        return cache
