"""Measures in a zip archive: entries of a JSON header, and one .npy member for each array.

Reading makes only numbers, arrays and containers, and imports nothing that a file names.
"""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from ptq.calibration.kinds import BUILT_IN, Fields, Unbuilt, fields_of
from ptq.calibration.measures import Measure
from ptq.calibration.store import Key, Store
from ptq.errors import Error
from ptq.graph import Array
from ptq.ops.patches import Patches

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
