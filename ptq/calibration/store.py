"""Holds measures under keys that say what was measured. Large ones are kept on disk."""

from __future__ import annotations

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
