"""Calibration statistics that users keep, and their file: a zip archive of JSON and arrays.

Reading makes only numbers, arrays and containers, and imports nothing that a file names.
"""

from __future__ import annotations

import copy
import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ptq.calibration.calibrator import Calibrator
from ptq.calibration.measures import BUILT_IN, Fields, Measure, Unbuilt, fields_of
from ptq.calibration.store import Key, Store
from ptq.data import Samples
from ptq.errors import DataError, Error
from ptq.files import STATISTICS_FILE, PathLike, atomic_output
from ptq.graph import Array, Buffer
from ptq.graph.buffers import results
from ptq.ops.weights import Patches

Entry = dict[str, Any]
_CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset)}


def write_store(store: Store, archive: zipfile.ZipFile) -> list[Entry]:
    entries: list[Entry] = []
    for key, measure in store.items():
        try:
            for fields in _parts(measure):
                entries.append(key._asdict() | _write(fields, str(len(entries)), archive))
        except _NotData as reason:
            raise Error(
                f"cannot save the measure {key.kind}: {reason}; keep its state in dataclass "
                "fields that hold numbers, strings, arrays, or lists and dicts of them"
            ) from None
    return entries


def read_store(entries: list[Entry], archive: zipfile.ZipFile) -> Store:
    store, spellings = Store(), dict[Key, Key]()
    for number, entry in enumerate(entries):
        fields = {name: _decoded(value, archive) for name, value in entry.pop("numbers").items()}
        fields |= {name: _read_array(f"{number}/{name}", archive) for name in entry.pop("arrays")}
        if patches := entry["patches"]:
            parts: list[Any] = [tuple(part) if isinstance(part, list) else part for part in patches]
            entry["patches"] = Patches(*parts)
        kind = BUILT_IN.get(entry["kind"])
        # Older files can hold one measure under several geometries.
        given = Key(**entry)
        key = given._replace(patches=given.patches and given.patches.simplest())
        if spellings.setdefault(key, given) == given:
            store.absorb(key, kind(**fields) if kind else Unbuilt([fields]))
    return store


class _NotData(Exception):
    pass


def _parts(measure: Measure) -> Iterator[Fields]:
    if lost := [n for n in vars(measure).keys() - fields_of(measure) if not n.startswith("_")]:
        raise _NotData(f"its attribute {min(lost)!r} is not a field")
    yield from Unbuilt.of(measure).parts


def _write(fields: Fields, folder: str, archive: zipfile.ZipFile) -> Entry:
    arrays = [name for name, value in fields.items() if isinstance(value, np.ndarray)]
    encoded = {name: _encoded(value, f"{folder}/{name}", archive) for name, value in fields.items()}
    return {"numbers": {n: v for n, v in encoded.items() if n not in arrays}, "arrays": arrays}


def _encoded(value: Any, place: str, archive: zipfile.ZipFile) -> Any:
    """What JSON has no exact type for becomes a pair of a type's name and its content."""
    if isinstance(value, np.ndarray | np.generic):
        _write_array(np.asarray(value), place, archive)
        return ["array" if isinstance(value, np.ndarray) else "scalar", place]
    if isinstance(value, int | float | str | None):
        return value
    if type(value) not in _CONTAINERS.values():
        raise _NotData(f"it holds a {type(value).__name__}")
    items = enumerate(value.items() if isinstance(value, dict) else value)
    return [type(value).__name__, [_encoded(item, f"{place}/{i}", archive) for i, item in items]]


def _decoded(value: Any, archive: zipfile.ZipFile) -> Any:
    match value:
        case ["array", place]:
            return _read_array(place, archive)
        case ["scalar", place]:
            return _read_array(place, archive)[()]
        case [container, items]:
            return _CONTAINERS[container](_decoded(item, archive) for item in items)
    return value


def _write_array(values: Array, place: str, archive: zipfile.ZipFile) -> None:
    if values.dtype.hasobject:
        raise _NotData("it holds an array of objects")
    info = zipfile.ZipInfo(f"{place}.npy")
    if values.dtype.kind == "i":  # Counts are mostly 0; floats do not compress.
        info.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(info, "w", force_zip64=True) as member:
        np.save(member, values)


def _read_array(place: str, archive: zipfile.ZipFile) -> Array:
    with archive.open(f"{place}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


FORMAT = "ptq-statistics"
VERSION = 1
_HEADER = "header.json"
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_UNREADABLE = (*_MALFORMED, EOFError, zipfile.BadZipFile, zlib.error)


def fingerprint(*buffers: Buffer) -> str:
    digest = hashlib.sha256()
    for piece in results(piece for buffer in buffers for piece in buffer.pieces()):
        digest.update(piece.data)
    return digest.hexdigest()


class Statistics:
    """What a recipe needs to know of the samples. `Quantizer.calibrate` makes them."""

    def __init__(
        self, model: str, samples: int, store: Store, inputs: Iterable[PathLike | None] = ()
    ) -> None:
        self.samples = samples
        """How many samples they cover."""
        self._model, self._store, self._inputs = model, store, list(inputs)

    def merge(self, *others: Statistics) -> Statistics:
        """The statistics of all their samples together. No argument is changed."""
        parts = (self, *others)
        if any(part._model != self._model for part in parts):
            raise DataError(
                "the statistics belong to different models; calibrate one model for all"
            )
        if len({_essential_stages(part._store) for part in parts}) > 1:
            raise DataError(
                "the statistics come from differently prepared models: `prepare` differed, or "
                "adapted to each set of samples; calibrate on all samples in one run (see --jobs)"
            )
        merged = Store()
        merged.pins_shared = any(part._store.pins_shared for part in parts)
        signatures = [{key.subgraph for key in part._store} for part in parts]
        for key in dict.fromkeys(key for part in parts for key in part._store):
            # A measure counts only if it covers all samples of its signature.
            fed = [
                p._store for p, seen in zip(parts, signatures, strict=True) if key.subgraph in seen
            ]
            if all(key in store for store in fed):
                for store in fed:
                    merged.absorb(key, copy.deepcopy(store[key]))
        inputs = [path for part in parts for path in part._inputs]
        return Statistics(self._model, sum(part.samples for part in parts), merged, inputs)

    def save(self, path: PathLike) -> None:
        """Writes a zip archive: a JSON header, and one .npy member for each array."""
        with (
            atomic_output(path, STATISTICS_FILE, self._inputs) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            entries = write_store(self._store, archive)
            header = {"format": FORMAT, "version": VERSION, "model": self._model}
            header |= {"samples": self.samples, "measures": entries}
            header["pins_shared"] = self._store.pins_shared
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))

    @classmethod
    def load(cls, path: PathLike) -> Statistics:
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read(_HEADER))
                if header["format"] != FORMAT:
                    raise ValueError
                if header["version"] > VERSION:
                    raise DataError(
                        f"{path} holds statistics of format version {header['version']}, "
                        f"and this release reads up to {VERSION}; upgrade ptq"
                    )
                store = read_store(header["measures"], archive)
                store.pins_shared = bool(header.get("pins_shared", True))
                return cls(header["model"], header["samples"], store)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}; check the path") from None
        except _UNREADABLE:
            raise DataError(
                f"{path} is damaged or holds no statistics; make them with `ptq calibrate`"
            ) from None


def saved_calibrator(statistics: Statistics, model: Buffer, samples: Samples | None) -> Calibrator:
    """Serves the measures, if they are those of this model file.

    `sequential` runs on the samples, unless they are fewer than the statistics know.
    """
    if statistics._model != fingerprint(model):
        raise DataError("the statistics belong to another model; run `ptq calibrate` on this one")
    are_enough = samples and len(samples.numbers) >= statistics.samples
    return Calibrator(samples if are_enough else None, statistics._store, is_saved=True)


def _essential_stages(store: Store) -> frozenset[str]:
    """Not those of passes that only add tensors, which an older release or another target lacks."""
    return frozenset(key.stage for key in store if not re.search(r"\+-?\d+/?$", key.stage))
