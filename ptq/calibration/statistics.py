"""Calibration statistics that users keep, and their file: a zip archive of JSON and arrays.

Reading makes only numbers, arrays and containers, and imports nothing that a file names.
"""

from __future__ import annotations

import copy
import hashlib
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptq.analysis.aliases import shared_matrices
from ptq.calibration.calibrator import Calibrator
from ptq.calibration.measures import BUILT_IN, Measure, Range, Unbuilt, fields_of
from ptq.calibration.store import Key, Stage, Store
from ptq.data import Samples
from ptq.errors import DataError, Error
from ptq.files import STATISTICS_FILE, PathLike, atomic_output
from ptq.graph import Array, Buffer, Model, Tensor
from ptq.graph.buffers import results
from ptq.ops.weights import Patches

FORMAT = "ptq-statistics"
VERSION = 2
_HEADER = "header.json"
_CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset)}
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_UNREADABLE = (*_MALFORMED, EOFError, zipfile.BadZipFile, zlib.error)

_Json = dict[str, Any]


@dataclass(eq=False, repr=False)
class Statistics:
    """What a recipe needs to know of the samples. `Quantizer.calibrate` makes them."""

    _model: str
    """The fingerprint of the model file."""
    samples: int
    """How many samples they cover."""
    _store: Store
    _inputs: Sequence[PathLike | None] = ()
    """The files that they were made from, which `save` must not replace."""
    _freezes_shared: bool = False
    """They were measured after passes that left shared matrices unchanged."""
    _is_folded: bool = True
    """They were measured after folding. Before, computed weights made no layer."""

    def merge(self, *others: Statistics) -> Statistics:
        """The statistics of all their samples together. No argument is changed."""
        parts = (self, *others)
        if any(part._model != self._model for part in parts):
            raise DataError(
                "the statistics belong to different models; calibrate one model for all"
            )
        stores = [part._store.named_like(self._store) for part in parts]
        stages = ({key.stage for key in store if Stage.must_match(key.stage)} for store in stores)
        if len(set(map(frozenset, stages))) > 1:
            raise DataError(
                "the statistics come from differently prepared models: `prepare` differed, or "
                "adapted to each set of samples; calibrate on all samples in one run (see --jobs)"
            )
        return Statistics(
            self._model,
            sum(part.samples for part in parts),
            _merged(stores),
            [path for part in parts for path in part._inputs],
            any(part._freezes_shared for part in parts),
            all(part._is_folded for part in parts),
        )

    def save(self, path: PathLike) -> None:
        """Writes a zip archive: a JSON header, and one .npy member for each array."""
        with (
            atomic_output(path, STATISTICS_FILE, self._inputs) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            header = {
                "format": FORMAT,  # First, since `STATISTICS_FILE` looks for it there.
                "version": VERSION,
                "model": self._model,
                "samples": self.samples,
                "freezes_shared": self._freezes_shared,
                "is_folded": self._is_folded,
                "checksums": self._store.checksums,
                "measures": _write_store(self._store, archive),
            }
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))

    @classmethod
    def load(cls, path: PathLike) -> Statistics:
        """Reads a file that `save` wrote, in this release or an earlier one."""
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
                if header["version"] == 1:
                    header = _from_format_1(header)
                store = _read_store(header["measures"], archive)
                store.checksums = _read_checksums(header.get("checksums", {}))
                passes = header["freezes_shared"], header.get("is_folded", False)
                return cls(header["model"], header["samples"], store, (), *passes)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}; check the path") from None
        except _UNREADABLE:
            raise DataError(
                f"{path} is damaged or holds no statistics; make them with `ptq calibrate`"
            ) from None


def saved_calibrator(statistics: Statistics, model: Model, samples: Samples | None) -> Calibrator:
    """A calibrator that serves the statistics. Raises if they belong to another model.

    It keeps the samples for `sequential`, unless they are fewer than the statistics cover.
    """
    assert model.source is not None
    if statistics._model != fingerprint(model.source):
        raise DataError("the statistics belong to another model; run `ptq calibrate` on this one")
    are_enough = samples and len(samples.numbers) >= statistics.samples
    frozen = shared_matrices(model) if statistics._freezes_shared else set()
    return Calibrator(
        samples if are_enough else None, statistics._store, is_saved=True, frozen=frozen
    )


def predate_folding(statistics: Statistics) -> bool:
    """Whether they lack measures that the layers with computed weights would ask for."""
    has_only_ranges = {key.kind for key in statistics._store} == {Range.__name__}
    return not (statistics._is_folded or has_only_ranges)


def fingerprint(*buffers: Buffer) -> str:
    """The SHA-256 of their bytes."""
    digest = hashlib.sha256()
    for piece in results(piece for buffer in buffers for piece in buffer.pieces()):
        digest.update(piece.data)
    return digest.hexdigest()


def checksum(constant: Tensor) -> float:
    """The sum of a constant's magnitudes, which its last bits hardly change."""
    return float(sum(results(constant.pieces(lambda values, _: np.abs(values).sum(dtype=float)))))


def _merged(stores: list[Store]) -> Store:
    """Keeps only the measures that cover all samples of their subgraph."""
    merged = Store()
    merged.checksums = {name: sums for store in stores for name, sums in store.checksums.items()}
    subgraphs = [{key.subgraph for key in store} for store in stores]
    for key in dict.fromkeys(key for store in stores for key in store):
        fed = [store for store, seen in zip(stores, subgraphs, strict=True) if key.subgraph in seen]
        if all(key in store for store in fed):
            for store in fed:
                merged.absorb(key, copy.deepcopy(store[key]))
    return merged


def _from_format_1(header: _Json) -> _Json:
    """The header of format 2 for the same archive.

    Format 1 lists arrays apart from other fields, and may hold one measure twice: for a 1x1
    convolution and for a matrix product. Its first writers never changed a shared matrix.
    """
    measures, first_spelling = [], dict[Key, Key]()
    for number, entry in enumerate(header["measures"]):
        spelled = _key_of(entry)
        key = spelled._replace(patches=spelled.patches and spelled.patches.simplest())
        if first_spelling.setdefault(key, spelled) == spelled:
            arrays = {name: ["array", f"{number}/{name}"] for name in entry["arrays"]}
            measures.append(key._asdict() | {"fields": entry["numbers"] | arrays})
    return header | {"measures": measures, "freezes_shared": header.get("pins_shared", True)}


class _NotData(Exception):
    """A measure holds something that the file cannot."""


def _write_store(store: Store, archive: zipfile.ZipFile) -> list[_Json]:
    """Writes the arrays, and returns the header's entry for each measure."""
    entries: list[_Json] = []
    for key, measure in store.items():
        try:
            _require_fields(measure)
            for part in Unbuilt.of(measure).parts:
                fields = {n: _encoded(v, f"{len(entries)}/{n}", archive) for n, v in part.items()}
                entries.append(key._asdict() | {"fields": fields})
        except _NotData as reason:
            raise Error(
                f"cannot save the measure {key.kind}: {reason}; keep its state in dataclass "
                "fields that hold numbers, strings, arrays, or lists and dicts of them"
            ) from None
    return entries


def _require_fields(measure: Measure) -> None:
    others = vars(measure).keys() - fields_of(measure)
    if public := [name for name in others if not name.startswith("_")]:
        raise _NotData(f"its attribute {min(public)!r} is not a field")


def _read_store(entries: list[_Json], archive: zipfile.ZipFile) -> Store:
    store = Store()
    for entry in entries:
        fields = {name: _decoded(value, archive) for name, value in entry["fields"].items()}
        kind = BUILT_IN.get(entry["kind"])
        store.absorb(_key_of(entry), kind(**fields) if kind else Unbuilt([fields]))
    return store


def _read_checksums(entries: _Json) -> dict[str, list[float]]:
    if not all(map(Stage.has_digest, entries)):
        raise ValueError
    return {stage: list(map(float, sums)) for stage, sums in entries.items()}


def _key_of(entry: _Json) -> Key:
    parts: list[Any] = [tuple(p) if isinstance(p, list) else p for p in entry["patches"] or ()]
    patches = Patches(*parts) if parts else None
    return Key(entry["stage"], entry["kind"], entry["subgraph"], entry["tensor"], patches)


def _encoded(value: Any, place: str, archive: zipfile.ZipFile) -> Any:
    """A JSON value. What JSON has no exact type for becomes [the name of a type, its content]."""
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
