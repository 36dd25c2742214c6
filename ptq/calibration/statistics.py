"""Calibration statistics that users keep, and their file format."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from ptq.calibration.kinds import BUILT_IN
from ptq.calibration.store import Key, Store
from ptq.errors import DataError
from ptq.files import PathLike, atomic_output
from ptq.graph import Buffer
from ptq.graph.buffers import results
from ptq.ops.patches import Patches

FORMAT = "ptq-statistics"
VERSION = 1
_HEADER = "header.json"
_UNREADABLE = (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)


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
        if len({frozenset(key.stage for key in part._store) for part in parts}) > 1:
            raise DataError(
                "the statistics come from differently prepared models: `prepare` differed, or "
                "adapted to each set of samples; calibrate on all samples in one run (see --jobs)"
            )
        merged = Store()
        signatures = [{key.subgraph for key in part._store} for part in parts]
        for key in dict.fromkeys(key for part in parts for key in part._store):
            # A measure counts only if it covers all samples of its signature.
            fed = [
                p._store for p, seen in zip(parts, signatures, strict=True) if key.subgraph in seen
            ]
            if all(key in store for store in fed):
                for store in fed:
                    merged.absorb(key, copy.deepcopy(store[key]))
        return Statistics(self._model, sum(part.samples for part in parts), merged)

    def save(self, path: PathLike) -> None:
        """Writes a zip archive: a JSON header, and one .npy member for each array."""
        entries = []
        with atomic_output(path, self._inputs) as file, zipfile.ZipFile(file, "w") as archive:
            for number, (key, measure) in enumerate(self._store.items()):
                numbers, arrays = {}, []
                for field in dataclasses.fields(measure):
                    value = getattr(measure, field.name)
                    if not isinstance(value, np.ndarray):
                        numbers[field.name] = value
                        continue
                    arrays.append(field.name)
                    info = zipfile.ZipInfo(f"{number}/{field.name}.npy")
                    if value.dtype.kind == "i":  # Counts are mostly 0; floats do not compress.
                        info.compress_type = zipfile.ZIP_DEFLATED
                    with archive.open(info, "w", force_zip64=True) as member:
                        np.save(member, value)
                entries.append(key._asdict() | {"numbers": numbers, "arrays": arrays})
            header = {"format": FORMAT, "version": VERSION, "model": self._model}
            header |= {"samples": self.samples, "measures": entries}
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
                return cls(header["model"], header["samples"], _read(header["measures"], archive))
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}; check the path") from None
        except _UNREADABLE:
            raise DataError(
                f"{path} is damaged or holds no statistics; make them with `ptq calibrate`"
            ) from None


def store_of(statistics: Statistics, model: Buffer) -> Store:
    """The measures, if they are those of this model file."""
    if statistics._model != fingerprint(model):
        raise DataError("the statistics belong to another model; run `ptq calibrate` on this one")
    return statistics._store


def _read(entries: list[dict[str, Any]], archive: zipfile.ZipFile) -> Store:
    store = Store()
    for number, entry in enumerate(entries):
        fields = entry.pop("numbers")
        for name in entry.pop("arrays"):
            with archive.open(f"{number}/{name}.npy") as member:
                fields[name] = np.lib.format.read_array(member)
        if patches := entry["patches"]:
            parts: list[Any] = [tuple(part) if isinstance(part, list) else part for part in patches]
            entry["patches"] = Patches(*parts)
        store.put(Key(**entry), BUILT_IN[entry["kind"]](**fields))
    return store
