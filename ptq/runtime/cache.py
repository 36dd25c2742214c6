"""Activations that wait on disk between the segments of a model."""

from __future__ import annotations

import os
import pickle
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from ptq.data import Samples
from ptq.errors import Error
from ptq.files import Scratch
from ptq.graph import Array, Form, Model
from ptq.graph.segments import activation_name
from ptq.graph.states import State, states_of


class Carried(NamedTuple):
    """A state, with the names that segments give to its ends in one subgraph."""

    name: str
    input: str | None
    output: str | None


class Call(NamedTuple):
    """One run of a subgraph on one sample, as far as it has come."""

    number: int
    """The sample's place in the user's data."""
    subgraph: int
    slot: int
    """The sample's place in the cache."""
    step: int
    """Counts the calls of one sample."""
    values: Mapping[str, Array]
    """Stored values, by the names that segments give to tensors."""
    carried: tuple[Carried, ...] = ()
    continues: bool = False
    """It belongs to the passage of the sample before."""

    @property
    def is_first(self) -> bool:
        """All state is cleared before such a call."""
        return self.step == 0 and not self.continues

    def only(self, names: Iterable[str]) -> Call:
        return self._replace(values={name: self.values[name] for name in names})


class _Row(NamedTuple):
    number: int
    subgraph: int
    slot: int
    inputs: Mapping[str, tuple[str, Form]]
    """For each input of the subgraph but the states, its name in the sample and its form."""
    carried: tuple[Carried, ...]


def fed_states(model: Model, samples: Samples) -> list[State]:
    """The states that these samples leave to the model, in the subgraphs that they call."""
    called = {model.subgraphs.index(model.entries[entry].subgraph) for entry in samples.entries}
    return [s for s in states_of(model, samples.state_names(model)) if s.subgraph in called]


@dataclass(frozen=True)
class ActivationCache:
    """For each sample, the model's inputs and the tensors that were put in.

    Slices, selections and pickled copies are cheap, and all share one folder, which lasts as long
    as any of them in the process that made it. A tensor is written once, however long it is live.
    """

    _samples: Samples
    _passages: tuple[tuple[_Row, ...], ...]
    _steps: int
    _selected: Mapping[int, list[str]] = field(default_factory=dict)
    _scratch: Scratch = field(default_factory=Scratch)

    @classmethod
    def of(cls, model: Model, samples: Samples, steps: int = 1) -> ActivationCache:
        """Each sample makes `steps` calls in a row, with the same inputs."""
        feeds, states = [], fed_states(model, samples)
        for entry in model.entries:
            number = model.subgraphs.index(entry.subgraph)
            names = {t: activation_name(number, i) for i, t in enumerate(entry.subgraph.tensors)}
            carried = tuple(
                Carried(name, names[read] if read else None, names[written] if written else None)
                for name, subgraph, read, written in states
                if subgraph == number
            )
            given = entry.inputs.keys() - {state.name for state in carried}
            inputs = {names[t]: (key, t.form) for key, t in entry.inputs.items() if key in given}
            feeds.append((number, inputs, carried))

        def row(slot: int) -> _Row:
            one = samples[slot : slot + 1]
            subgraph, inputs, carried = feeds[one.entries.pop()]
            return _Row(one.numbers[0], subgraph, slot, inputs, carried)

        rows = map(row, range(len(samples)))
        passages = tuple(tuple(islice(rows, len(each))) for each in samples.passages(model))
        return cls(samples, passages, steps)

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
        for rows in self._passages:
            for row in rows:
                yield from self._calls(row, continues=row is not rows[0])

    def _calls(self, row: _Row, *, continues: bool) -> Iterator[Call]:
        states = {state.input for state in row.carried}
        names = [name for name in self._selected[row.subgraph] if name not in states]
        fed = {name: row.inputs[name] for name in names if name in row.inputs}
        inputs = {}
        if fed:
            [sample] = self._samples[row.slot : row.slot + 1]
            inputs = {name: form.encode(sample.inputs[key]) for name, (key, form) in fed.items()}
        for step in range(self._steps):
            values = inputs | {n: self._load(n, row.slot, step) for n in names if n not in fed}
            yield Call(row.number, row.subgraph, row.slot, step, values, row.carried, continues)

    def _load(self, name: str, slot: int, step: int) -> Array:
        with open(self._file(name, slot, step), "rb") as file:  # noqa: PTH123
            values: Array = pickle.load(file)
        return values

    def _file(self, name: str, slot: int, step: int) -> str:
        """With one token to a call, a Path or the header of a .npy costs more than the values."""
        return f"{self._scratch.path}/{name}/{slot}.{step}"

    def put(self, call: Call) -> None:
        """Stores all its values. Threads and processes may do so at the same time."""
        try:
            for name, values in call.values.items():
                with suppress(FileExistsError):
                    os.mkdir(f"{self._scratch.path}/{name}")  # noqa: PTH102
                with open(self._file(name, call.slot, call.step), "wb") as file:  # noqa: PTH123
                    pickle.dump(values, file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise Error(
                f"cannot keep activations in {self._scratch.path}: {error.strerror or error}; "
                "set TMPDIR to a folder with more room"
            ) from None

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            shutil.rmtree(self._scratch.path / name)
