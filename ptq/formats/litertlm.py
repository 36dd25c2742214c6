"""Reads and writes LiteRT-LM's container: models, a tokenizer and metadata, in sections."""

from __future__ import annotations

import mmap
import struct
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, cast

from ptq.errors import ModelError, extra
from ptq.files import PathLike, Scratch
from ptq.formats import ModelFile
from ptq.formats.layouts import IDENTIFIER
from ptq.formats.reader import BUNDLE_MAGIC, parse_model
from ptq.graph import Model
from ptq.graph.buffers import MappedFile, Stored, results
from ptq.graph.options import enum_names
from ptq.text import printable

EXTRA = "litert-lm"
MAJOR_VERSION = 1
MODEL, WEIGHTS = "TFLiteModel", "TFLiteWeights"
MAIN = "prefill_decode"
"""The section that holds the language model itself."""
_PREAMBLE = struct.Struct("<8sIII4xQ")
"""The magic, three parts of the version, and where the header ends."""
_MAX_HEADER_BYTES = 1 << 26
_OFFSET_SLOTS = (6, 8)
"""Of a section's begin and end, in the table that describes it."""


def short_name(model_type: str) -> str:
    """Old bundles and the makers' tools spell one model type in several ways."""
    return model_type.lower().removeprefix("tf_lite_")


@dataclass(frozen=True)
class Section:
    kind: str
    """By the schema's name, such as TFLiteModel."""
    name: str
    """Its model type, such as `embedder`; empty if it is no part of a model."""
    begin: int
    end: int
    stated_at: tuple[int, ...]
    """Where the file states `begin` and `end`."""

    @property
    def nbytes(self) -> int:
        return self.end - self.begin


@dataclass(frozen=True)
class Bundle:
    path: Path
    label: str
    """What messages call it."""
    size: int
    header: bytes
    """All of it, from the start of the file."""
    uuid: bytes
    sections: tuple[Section, ...]
    scratch: Scratch | None
    """Holds the file of a bundle that has none of its own."""

    @property
    def main(self) -> Section:
        """The language model, or else the first model."""
        if (section := self.find(MODEL, MAIN) or self.find(MODEL)) is None:
            raise ModelError(f"{self.label} holds no {MODEL} section; export it again")
        return section

    @property
    def models(self) -> list[Section]:
        return [section for section in self.sections if section.kind == MODEL]

    def find(self, kind: str, name: str | None = None) -> Section | None:
        return next((s for s in self.sections if s.kind == kind and name in (None, s.name)), None)

    def content(self, section: Section) -> MappedFile | bytes:
        with self.path.open("rb") as file:
            if section.nbytes and section.begin % mmap.ALLOCATIONGRANULARITY == 0:
                return MappedFile.of(file, section.begin, section.nbytes)
            file.seek(section.begin)
            return file.read(section.nbytes)

    def copy(self, section: Section, file: BinaryIO) -> None:
        for piece in results(Stored(self.content(section)).pieces()):
            file.write(piece.data)

    def has_outside_weights(self, section: Section) -> bool:
        return self.find(WEIGHTS, section.name) is not None

    def model(self, section: Section) -> Model:
        label = self.label_of(section)
        if self.has_outside_weights(section):
            raise ModelError(
                f"{label} keeps its weights in a {WEIGHTS} section, which ptq cannot read; "
                "export the model with its weights inside"
            )
        return parse_model(self.content(section), label)

    def label_of(self, section: Section) -> str:
        return f"the section {section.name or section.kind} of {self.label}"


def is_bundle(source: PathLike | bytes) -> bool:
    """By its first bytes. A file that lacks them is a damaged bundle if its name claims so."""
    if isinstance(source, bytes):
        return source.startswith(BUNDLE_MAGIC)
    with suppress(OSError, ValueError), Path(source).open("rb") as file:
        start = file.read(len(BUNDLE_MAGIC))
        return start == BUNDLE_MAGIC or (
            Path(source).suffix == ".litertlm" and start[4:] != IDENTIFIER
        )
    return False


def read_bundle(source: PathLike | bytes) -> Bundle:
    if isinstance(source, bytes):
        scratch = Scratch()
        (path := scratch.path / "float.litertlm").write_bytes(source)
        return _read(path, "the bundle", scratch)
    try:
        return _read(Path(source), str(source), None)
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error.strerror}; check the path") from None


def _read(path: Path, label: str, scratch: Scratch | None) -> Bundle:
    size = path.stat().st_size
    with path.open("rb") as file:
        magic, major, minor, _, end = _PREAMBLE.unpack(
            file.read(_PREAMBLE.size).ljust(_PREAMBLE.size, b"\0")
        )
        if magic != BUNDLE_MAGIC:
            cause = "is not a LiteRT-LM bundle" if size else "is empty"
            raise ModelError(f"{label} {cause}; give a .litertlm file, or download it again")
        if not _PREAMBLE.size < end <= min(size, _MAX_HEADER_BYTES):
            raise _damaged(label, "its header is incomplete")
        if major != MAJOR_VERSION:
            raise ModelError(
                f"{label} has the format version {major}.{minor}, and ptq reads "
                f"{MAJOR_VERSION}.x; upgrade ptq, or export the model again"
            )
        file.seek(0)
        header = file.read(end)
    schema = extra("litert_lm_builder.litertlm_header_schema_py_generated", EXTRA)
    try:
        root = schema.LiteRTLMMetaData.GetRootAs(header, _PREAMBLE.size)
        table, system = root.SectionMetadata(), root.SystemMetadata()
        sections = [_section(table.Objects(i), schema) for i in range(table.ObjectsLength())]
        pairs = [system.Entries(i) for i in range(system.EntriesLength())] if system else []
        uuid = _text(pairs, b"uuid", schema)
    # The generated classes check nothing, and raise these on offsets that are out of bounds.
    except (struct.error, AttributeError, TypeError, ValueError, IndexError, OverflowError):
        raise _damaged(label, "its header cannot be read") from None
    _check_places(sections, end, size, label)
    return Bundle(path.absolute(), label, size, header, uuid, tuple(sections), scratch)


def _section(entry: Any, schema: Any) -> Section:
    code = entry.DataType()
    kind = enum_names(schema.AnySectionDataType).get(code, f"type {code}")
    model_type = _text([entry.Items(i) for i in range(entry.ItemsLength())], b"model_type", schema)
    name = printable(short_name(model_type.decode())) or MAIN * (kind in (MODEL, WEIGHTS))
    # The generated classes cannot change a field in place. This attribute is why pyproject.toml
    # has an upper bound on their package.
    stated_at = tuple(entry._tab.Pos + entry._tab.Offset(slot) for slot in _OFFSET_SLOTS)
    return Section(kind, name, entry.BeginOffset(), entry.EndOffset(), stated_at)


def _text(pairs: list[Any], key: bytes, schema: Any) -> bytes:
    for pair in pairs:
        if pair.Key() == key and pair.ValueType() == schema.VData.StringValue:
            value = schema.StringValue()
            value.Init(pair.Value().Bytes, pair.Value().Pos)
            return bytes(value.Value())
    return b""


def _check_places(sections: list[Section], header_end: int, size: int, label: str) -> None:
    places = sorted((section.begin, section.end) for section in sections)
    edges = [header_end, *(edge for place in places for edge in place)]
    if (last := max(edges)) > size:
        raise _damaged(label, f"it has {size:,} bytes, and its sections need {last:,}")
    if any(later < earlier for earlier, later in pairwise(edges)):
        raise _damaged(label, "its sections overlap")


def _damaged(label: str, cause: str) -> ModelError:
    return ModelError(f"{label} is truncated or damaged: {cause}; export or download it again")


ALIGNMENT = 16 << 10
"""The runtime maps each section on its own."""


class BundleFile:
    """A bundle as a file. Its size is known before any weight is rounded."""

    def __init__(self, bundle: Bundle, models: Mapping[Section, Model]) -> None:
        self._bundle = bundle
        self._files = {section: ModelFile(model) for section, model in models.items()}
        self._places: dict[Section, tuple[int, int]] = {}
        self.size = len(bundle.header)
        for section in bundle.sections:
            begin = self.size + -self.size % ALIGNMENT
            self.size = begin + self.size_of(section)
            self._places[section] = begin, self.size

    def size_of(self, section: Section) -> int:
        return self._files[section].size if section in self._files else section.nbytes

    def write(self, file: BinaryIO) -> None:
        summed = _Summed(file)
        for section, (begin, _) in self._places.items():
            file.write(bytes(begin - file.tell()))
            if section in self._files:
                self._files[section].write(cast(BinaryIO, summed))
            else:
                self._bundle.copy(section, file)
        file.seek(0)
        file.write(self._header(summed.checksum))
        file.seek(self.size)

    def _header(self, checksum: int) -> bytes:
        """The old one, changed in place, so that fields from a newer schema are kept."""
        header = bytearray(self._bundle.header)
        for section, place in self._places.items():
            for at, offset in zip(section.stated_at, place, strict=True):
                struct.pack_into("<Q", header, at, offset)
        # Other weights get another identity, and the same weights the same file.
        old = self._bundle.uuid
        new = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{old.hex()}/{checksum}")).encode()
        return bytes(header.replace(old, new) if len(old) == len(new) else header)


class _Summed:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)
