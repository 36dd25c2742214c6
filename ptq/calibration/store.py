"""Measures by what they measure. The large ones wait on disk."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.calibration.measures import Measure, Unbuilt, blaming
from ptq.files import Scratch
from ptq.ops.weights import Patches

_LARGE_BYTES = 1 << 20


class Key(NamedTuple):
    stage: str
    """Tells apart the graphs that `prepare` steps make of one model; empty for the model itself."""
    kind: str
    subgraph: int
    tensor: int
    patches: Patches | None


class Store(Mapping[Key, Measure]):
    def __init__(self) -> None:
        self._measures: dict[Key, Measure | Path] = {}
        self._scratch: Scratch | None = None
        self.pins_shared = False
        """The measures are from a release whose passes left shared weights alone."""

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
