"""Activations that wait on disk between the segments of a model."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ptq.data import Samples
from ptq.errors import Error
from ptq.files import Scratch
from ptq.graph import Array, Form, Model
from ptq.graph.segments import activation_name


class Call(NamedTuple):
    """One run of a subgraph on one sample, as far as it has come."""

    number: int
    """The sample's place in the user's data."""
    subgraph: int
    slot: int
    """The sample's place in the cache."""
    step: int
    """Counts the calls of one sample. State tensors are cleared before the first."""
    values: Mapping[str, Array]
    """Stored values, by the names that segments give to tensors."""


class _Row(NamedTuple):
    number: int
    subgraph: int
    slot: int
    inputs: Mapping[str, tuple[str, Form]]
    """For each input of the subgraph, its name in the sample and its form."""


@dataclass(frozen=True)
class ActivationCache:
    """For each sample, the model's inputs and the tensors that were put in.

    Slices, selections and pickled copies are cheap, and all share one folder, which lasts as long
    as any of them in the process that made it. A tensor is written once, however long it is live.
    """

    _samples: Samples
    _rows: tuple[_Row, ...]
    _steps: int
    _selected: Mapping[int, list[str]] = field(default_factory=dict)
    _scratch: Scratch = field(default_factory=Scratch)

    @classmethod
    def of(cls, model: Model, samples: Samples, steps: int = 1) -> ActivationCache:
        """Each sample makes `steps` calls in a row, with the same inputs."""
        feeds = []
        for entry in model.entries:
            number = model.subgraphs.index(entry.subgraph)
            names = {t: activation_name(number, i) for i, t in enumerate(entry.subgraph.tensors)}
            feeds.append((number, {names[t]: (key, t.form) for key, t in entry.inputs.items()}))
        rows = []
        for slot in range(len(samples)):
            one = samples[slot : slot + 1]
            subgraph, inputs = feeds[one.entries.pop()]
            rows.append(_Row(one.numbers[0], subgraph, slot, inputs))
        return cls(samples, tuple(rows), steps)

    def feeding(self, segments: Model) -> ActivationCache:
        """The samples that a model of segments can run. Iterating gives their calls."""
        selected = {int(entry.key or 0): list(entry.inputs) for entry in segments.entries}
        rows = tuple(row for row in self._rows if row.subgraph in selected)
        return replace(self, _rows=rows, _selected=selected)

    def __len__(self) -> int:
        """The number of samples."""
        return len(self._rows)

    def __getitem__(self, part: slice) -> ActivationCache:
        return replace(self, _rows=self._rows[part])

    def __iter__(self) -> Iterator[Call]:
        for row in self._rows:
            names = self._selected[row.subgraph]
            fed = {name: row.inputs[name] for name in names if name in row.inputs}
            inputs = {}
            if fed:
                [sample] = self._samples[row.slot : row.slot + 1]
                inputs = {
                    name: form.encode(sample.inputs[key]) for name, (key, form) in fed.items()
                }
            for step in range(self._steps):
                stored = {
                    name: np.load(self._scratch.path / name / f"{row.slot}.{step}.npy")
                    for name in names
                    if name not in fed
                }
                yield Call(row.number, row.subgraph, row.slot, step, inputs | stored)

    def put(self, call: Call) -> None:
        """Stores all its values. Threads and processes may do so at the same time."""
        try:
            for name, values in call.values.items():
                (folder := self._scratch.path / name).mkdir(exist_ok=True)
                np.save(folder / f"{call.slot}.{call.step}.npy", values)
        except OSError as error:
            raise Error(
                f"cannot keep activations in {self._scratch.path}: {error.strerror or error}; "
                "set TMPDIR to a folder with more room"
            ) from None

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            shutil.rmtree(self._scratch.path / name)
