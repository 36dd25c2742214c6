"""Samples that were checked against a model, kept on disk so that memory stays flat."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from ptq.files import Scratch
from ptq.graph import Array, Model
from ptq.graph.segments import has_state


class Sample(NamedTuple):
    number: int
    """Its place in the user's data. One that feeds several signatures appears once for each."""
    entry: int
    """Which of `model.entries` it feeds."""
    inputs: dict[str, Array]
    """By input name, in the model's shapes. Float and quantized inputs get real float32 values.

    An input that is left out is state. The sample before, if it has the same number, gives it as
    an output; otherwise it is zero. Such a run of samples is a passage.
    """


Label = int | str
"""A class, by its number or its name."""
UNLABELLED = -1


@dataclass(frozen=True)
class Origin:
    """Where samples come from, and what came with them."""

    text: str = "the data"
    """For a summary, such as `20 images in photos`."""
    labels: tuple[Label, ...] = ()
    """By sample number, if the data itself holds classes."""
    files: tuple[str, ...] = ()
    """By sample number, if the data is a folder: the path within it, with forward slashes."""


class _Record(NamedTuple):
    number: int
    entry: int
    start: int
    names: frozenset[str]


@dataclass(frozen=True)
class Samples:
    """Samples on disk. They can be read many times, and pickled cheaply for child processes."""

    _scratch: Scratch
    _records: tuple[_Record, ...]
    feedback: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Inputs that a model gets from its own last output of that name, after the first sample."""
    origin: Origin = field(default=Origin(), compare=False)

    @classmethod
    def spool(cls, samples: Iterable[Sample]) -> Samples:
        scratch, records = Scratch(), []
        with (scratch.path / "samples").open("wb") as file:
            for sample in samples:
                start = file.tell()
                pickle.dump(sample.inputs, file, pickle.HIGHEST_PROTOCOL)
                records.append(
                    _Record(sample.number, sample.entry, start, frozenset(sample.inputs))
                )
        return cls(scratch, tuple(records))

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Sample]:
        with (self._scratch.path / "samples").open("rb") as file:
            for record in self._records:
                file.seek(record.start)
                yield Sample(record.number, record.entry, pickle.load(file))

    def __getitem__(self, part: slice) -> Samples:
        return replace(self, _records=self._records[part])

    @property
    def numbers(self) -> list[int]:
        """The distinct sample numbers, in order."""
        return list(dict.fromkeys(record.number for record in self._records))

    @property
    def entries(self) -> set[int]:
        return {record.entry for record in self._records}

    def numbered(self, numbers: Iterable[int]) -> Samples:
        """Only the samples with these numbers."""
        wanted = set(numbers)
        return replace(self, _records=tuple(r for r in self._records if r.number in wanted))

    def in_order(self, numbers: Iterable[int]) -> Samples:
        """Only the samples with these numbers, in their order."""
        places = {number: place for place, number in enumerate(numbers)}
        records = sorted(self.numbered(places)._records, key=lambda record: places[record.number])
        return replace(self, _records=tuple(records))

    def until(self, entry: int, calls: int) -> Samples:
        """The passages, each cut off after it has called `entry` this many times."""
        records = []
        for _, passage in groupby(self._records, lambda record: record.number):
            seen = 0
            for record in passage:
                if (seen := seen + (record.entry == entry)) <= calls:
                    records.append(record)
        return replace(self, _records=tuple(records))

    def digests(self) -> dict[int, tuple[tuple[int, ...], bytes]]:
        """By the number of each sample: the entries that it feeds, and a hash of its values."""
        found: dict[int, tuple[tuple[int, ...], bytes]] = {}
        for sample in self:
            entries, digest = found.get(sample.number, ((), b""))
            found[sample.number] = (*entries, sample.entry), digest + _digest(sample)
        return found

    def are_a_stream(self, model: Model) -> bool:
        """Whether state carries over from sample to sample, so that their order matters."""
        return bool(self.feedback) or has_state(model)

    def state_names(self, model: Model) -> set[str]:
        """The inputs that samples leave out."""
        entries, kinds = model.entries, {(record.entry, record.names) for record in self._records}
        return {name for entry, names in kinds for name in entries[entry].inputs.keys() - names}

    def passages(self, model: Model | None) -> list[Samples]:
        """The runs that must stay together. Without state, each sample is one."""
        key = (lambda record: record.number) if model and self.state_names(model) else id
        return [replace(self, _records=tuple(run)) for _, run in groupby(self._records, key)]

    def in_canonical_order(self, model: Model | None = None) -> Samples:
        """The samples sorted by their content, so that sums over them round alike every time.

        Given the model, it keeps passages whole.
        """
        passages = sorted(self.passages(model), key=lambda passage: list(map(_digest, passage)))
        return replace(self, _records=tuple(r for passage in passages for r in passage._records))


def _digest(sample: Sample) -> bytes:
    digest = hashlib.sha256(str(sample.entry).encode())
    for _, values in sorted(sample.inputs.items()):
        digest.update(values.tobytes())
    return digest.digest()
