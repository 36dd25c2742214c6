"""Holds measures under keys that say what was measured. Large ones are kept on disk."""

from __future__ import annotations

import copy
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.calibration.measures import Measure, Unbuilt, blaming
from ptq.files import Scratch
from ptq.ops.weights import Patches

_LARGE_BYTES = 1 << 20
_DIGEST = re.compile(r":[0-9a-f]{16}")
_CPU_TOLERANCE = 1e-4
"""How much checksums may differ between CPUs. A last bit can round one factor to the next level."""


class Stage(NamedTuple):
    """Identifies the graph that a sequence of passes makes of a model.

    Each pass adds a part to the name, which ends in the count of tensors that it added, or in a
    digest of the constants that it made. Saved statistics hold these names.
    """

    name: str = ""
    before: Stage | None = None
    unchanged: tuple[int, ...] = ()
    """For each subgraph, how many of its first tensors still have the values of `before`."""

    def name_for(self, subgraph: int, tensor: int) -> str:
        """The name of the earliest stage in which the tensor had its present values."""
        if self.before and subgraph < len(self.unchanged) and tensor < self.unchanged[subgraph]:
            return self.before.name_for(subgraph, tensor)
        return self.name

    @staticmethod
    def has_digest(name: str) -> bool:
        return bool(_DIGEST.search(name))

    @staticmethod
    def must_match(name: str) -> bool:
        """Whether statistics merge only if all have this stage.

        One without a digest may be missing, as in the statistics for another target.
        """
        return not re.search(r"\+-?\d+/?$", name)


class Key(NamedTuple):
    stage: str
    """The name of a `Stage`; empty for the model as it was given."""
    kind: str
    subgraph: int
    tensor: int
    patches: Patches | None


class Store(Mapping[Key, Measure]):
    """The measures that have been taken or loaded."""

    def __init__(self) -> None:
        self._measures: dict[Key, Measure | Path] = {}
        self._scratch: Scratch | None = None
        self.checksums: dict[str, list[float]] = {}
        """By the name of a stage that ends in a digest, the sum of each new constant's magnitudes.

        CPUs differ in the last bits of powers and products, and then so do the digests.
        """

    def name_of(self, stage: str, checksums: list[float]) -> str:
        """The name that a stage has here: that of one with nearly its constants, else its own."""
        alike = (
            name
            for name, known in self.checksums.items()
            if _undigested(name) == _undigested(stage) and len(known) == len(checksums)
            if np.allclose(known, checksums, rtol=_CPU_TOLERANCE, atol=0, equal_nan=True)
        )
        return stage if stage in self.checksums else next(alike, stage)

    def named_like(self, other: Store) -> Store:
        """A view of these measures, in which stages have the names that the other store has."""
        digests: dict[str, str] = {}

        def renamed(stage: str) -> str:
            return _DIGEST.sub(lambda found: digests.get(found[0], found[0]), stage)

        for stage in sorted(self.checksums, key=len):  # A name holds those of earlier stages.
            theirs = other.name_of(renamed(stage), self.checksums[stage])
            digests[_DIGEST.findall(stage)[-1]] = _DIGEST.findall(theirs)[-1]
        view = copy.copy(self)
        view.checksums = {renamed(stage): sums for stage, sums in self.checksums.items()}
        view._measures = {k._replace(stage=renamed(k.stage)): m for k, m in self._measures.items()}
        return view

    def put(self, key: Key, measure: Measure) -> None:
        parts = Unbuilt.of(measure).parts
        arrays = [v for fields in parts for v in fields.values() if isinstance(v, np.ndarray)]
        if sum(array.nbytes for array in arrays) < _LARGE_BYTES:
            self._measures[key] = measure
            return
        self._scratch = self._scratch or Scratch()
        known = self._measures.get(key)
        path = known if isinstance(known, Path) else self._scratch.path / str(len(self))
        with path.open("wb") as file:
            pickle.dump(measure, file, pickle.HIGHEST_PROTOCOL)
        self._measures[key] = path

    def absorb(self, key: Key, measure: Measure) -> None:
        """Merges in the measure of more samples. The store then owns it."""
        if key in self:
            known = self[key]
            if isinstance(known, Unbuilt) or isinstance(measure, Unbuilt):
                known, measure = Unbuilt.of(known), Unbuilt.of(measure)
            with blaming(key.kind):
                measure.merge(known)
        self.put(key, measure)

    def __getitem__(self, key: Key) -> Measure:
        measure = self._measures[key]
        if isinstance(measure, Measure):
            return measure
        with measure.open("rb") as file:
            loaded: Measure = pickle.load(file)
        return loaded

    def __contains__(self, key: object) -> bool:
        return key in self._measures

    def __iter__(self) -> Iterator[Key]:
        return iter(self._measures)

    def __len__(self) -> int:
        return len(self._measures)


def _undigested(stage: str) -> str:
    """The name of a stage without its last digest."""
    return "".join(stage.rsplit(_DIGEST.findall(stage)[-1], 1))
