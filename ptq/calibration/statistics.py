"""Calibration statistics that users keep."""

from __future__ import annotations

import copy
import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterable

from ptq.calibration.calibrator import Calibrator
from ptq.calibration.serialization import read_store, write_store
from ptq.calibration.store import Store
from ptq.data import Samples
from ptq.errors import DataError
from ptq.files import STATISTICS_FILE, PathLike, atomic_output
from ptq.graph import Buffer
from ptq.graph.buffers import results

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
