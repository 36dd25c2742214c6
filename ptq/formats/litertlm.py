"""Reads and writes LiteRT-LM's container: models, a tokenizer and metadata, in sections."""

from __future__ import annotations

import os
import struct
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, cast

from ptq.errors import ModelError, extra
from ptq.files import BUNDLE_FILE, MODEL_FILE, FileKind, PathLike, Scratch
from ptq.formats import ModelFile
from ptq.formats.container import MODEL, OutputFile, Section
from ptq.formats.layouts import IDENTIFIER
from ptq.formats.reader import BUNDLE_MAGIC, parse_model
from ptq.graph import Model
from ptq.graph.buffers import Stored, results
from ptq.graph.options import enum_names
from ptq.text import printable

EXTRA = "litert-lm"
MAJOR_VERSION = 1
WEIGHTS = "TFLiteWeights"
MAIN = "prefill_decode"
"""The section that holds the language model itself."""
ALIGNMENT = 16 << 10
"""Sections start at multiples of this, since the runtime maps each one separately."""
_PREAMBLE = struct.Struct("<8sIII4xQ")
"""The magic, three parts of the version, and where the header ends."""
_MAX_HEADER_BYTES = 1 << 26
_OFFSET_SLOTS = (6, 8)
"""The vtable slots of a section's begin and end."""


def short_name(model_type: str) -> str:
    """The name of a section: its model type, which bundles spell in several ways, normalized."""
    return model_type.lower().removeprefix("tf_lite_")


@dataclass(frozen=True)
class Bundle:
    """A .litertlm file as a `Container`."""

    kind: ClassVar[FileKind] = BUNDLE_FILE
    suffix: ClassVar[str] = ".litertlm"
    is_archive: ClassVar[bool] = True

    path: Path
    label: str
    """What messages call it."""
    size: int
    sections: tuple[Section, ...]
    header: bytes = b""
    """The bytes from the start of the file to the end of the header."""
    uuid: bytes = b""
    offset_fields: tuple[tuple[int, ...], ...] = ()
    """Where the header stores each section's `begin` and `end`."""
    scratch: Scratch | None = None
    """Holds the temporary file of a bundle that was opened from bytes."""
    tokenizer: Path | None = None
    """A tokenizer that the user gives, in place of any in the file."""

    @property
    def main(self) -> Section:
        """The language model, or else the first model."""
        if (section := self.find(MODEL, MAIN) or self.find(MODEL)) is None:
            raise ModelError(f"{self.label} holds no {MODEL} section; export it again")
        return section

    @property
    def models(self) -> list[Section]:
        main = self.main
        return [main, *(s for s in self.sections if s.kind == MODEL and s != main)]

    def find(self, kind: str, name: str | None = None) -> Section | None:
        return next((s for s in self.sections if s.kind == kind and name in (None, s.name)), None)

    def content(self, section: Section) -> Stored:
        return Stored.mapped(self.path, section.begin, section.nbytes)

    def copy(self, section: Section, file: BinaryIO) -> None:
        for piece in results(self.content(section).pieces()):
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

    def with_models(self, replacements: Mapping[Section, ModelFile]) -> OutputFile:
        return BundleFile(self, replacements)


class BareModel(Bundle):
    """A .tflite file that runs on text: a bundle of one section, without a header."""

    kind = MODEL_FILE
    suffix = ".tflite"
    is_archive = False

    def model(self, section: Section) -> Model:
        model = super().model(section)
        model.path = self.path
        return model

    def label_of(self, section: Section) -> str:
        return self.label

    def with_models(self, replacements: Mapping[Section, ModelFile]) -> OutputFile:
        return replacements[self.main]


def is_bundle(source: PathLike | bytes) -> bool:
    """Whether it starts like a bundle, or is named .litertlm and is no .tflite model either."""
    if isinstance(source, bytes):
        return source.startswith(BUNDLE_MAGIC)
    with suppress(OSError, ValueError), Path(source).open("rb") as file:
        start = file.read(len(BUNDLE_MAGIC))
        return start == BUNDLE_MAGIC or (
            Path(source).suffix == ".litertlm" and start[4:] != IDENTIFIER
        )
    return False


def read_bundle(source: PathLike | bytes, tokenizer: PathLike | None = None) -> Bundle:
    """Opens a .litertlm file, or a .tflite file as a `BareModel`."""
    if isinstance(source, bytes):
        scratch, label = Scratch(), "the bundle" if is_bundle(source) else "the model"
        bundle = replace(_read(scratch.put("float", source), label), scratch=scratch)
    else:
        try:
            bundle = _read(Path(source), str(source))
        except OSError as error:
            raise ModelError(f"cannot read {source}: {error.strerror}; check the path") from None
    if tokenizer is None:
        return bundle
    if not isinstance(tokenizer, str | os.PathLike):
        raise ModelError(f"the tokenizer should be a path, not {type(tokenizer).__name__}")
    return replace(bundle, tokenizer=Path(tokenizer).absolute())


def _read(path: Path, label: str) -> Bundle:
    size = path.stat().st_size
    with path.open("rb") as file:
        magic, major, minor, _, end = _PREAMBLE.unpack(
            file.read(_PREAMBLE.size).ljust(_PREAMBLE.size, b"\0")
        )
        if magic[4:] == IDENTIFIER:
            return BareModel(path.absolute(), label, size, (Section(MODEL, MAIN, 0, size),))
        if magic != BUNDLE_MAGIC:
            cause = "is not a LiteRT-LM bundle or a .tflite file" if size else "is empty"
            raise ModelError(f"{label} {cause}; export or download it again")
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
        entries = [table.Objects(i) for i in range(table.ObjectsLength())]
        sections = [_section(entry, schema) for entry in entries]
        offset_fields = tuple(map(_offset_fields, entries))
        pairs = [system.Entries(i) for i in range(system.EntriesLength())] if system else []
        uuid = _text(pairs, b"uuid", schema)
    # The generated classes check nothing, and raise these on offsets that are out of bounds.
    except (struct.error, AttributeError, TypeError, ValueError, IndexError, OverflowError):
        raise _damaged(label, "its header cannot be read") from None
    _check_places(sections, end, size, label)
    return Bundle(path.absolute(), label, size, tuple(sections), header, uuid, offset_fields)


def _section(entry: Any, schema: Any) -> Section:
    code = entry.DataType()
    kind = enum_names(schema.AnySectionDataType).get(code, f"type {code}")
    model_type = _text([entry.Items(i) for i in range(entry.ItemsLength())], b"model_type", schema)
    name = printable(short_name(model_type.decode())) or MAIN * (kind in (MODEL, WEIGHTS))
    return Section(kind, name, entry.BeginOffset(), entry.EndOffset())


def _offset_fields(entry: Any) -> tuple[int, ...]:
    # The generated classes cannot change a field in place. This attribute is why pyproject.toml
    # has an upper bound on their package.
    return tuple(entry._tab.Pos + entry._tab.Offset(slot) for slot in _OFFSET_SLOTS)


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


class BundleFile:
    """The `OutputFile` of a bundle in which some models are replaced."""

    kind: ClassVar[FileKind] = BUNDLE_FILE

    def __init__(self, bundle: Bundle, replacements: Mapping[Section, ModelFile]) -> None:
        self._bundle, self._files = bundle, replacements
        self._places: list[tuple[int, int]] = []
        self.size = len(bundle.header)
        for section in bundle.sections:
            begin = self.size + -self.size % ALIGNMENT
            self.size = begin + self._size_of(section)
            self._places.append((begin, self.size))

    def _size_of(self, section: Section) -> int:
        return self._files[section].size if section in self._files else section.nbytes

    def write(self, file: BinaryIO) -> None:
        summed = _Summed(file)
        for section, (begin, _) in zip(self._bundle.sections, self._places, strict=True):
            file.write(bytes(begin - file.tell()))
            if section in self._files:
                self._files[section].write(cast(BinaryIO, summed))
            else:
                self._bundle.copy(section, file)
        file.seek(0)
        file.write(self._header(summed.checksum))
        file.seek(self.size)

    def _header(self, checksum: int) -> bytes:
        """The old header, changed in place, so that fields from a newer schema are kept."""
        header = bytearray(self._bundle.header)
        for fields, place in zip(self._bundle.offset_fields, self._places, strict=True):
            for at, offset in zip(fields, place, strict=True):
                struct.pack_into("<Q", header, at, offset)
        # Other weights get another identity, and the same weights the same file.
        old = self._bundle.uuid
        new = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{old.hex()}/{checksum}")).encode()
        return bytes(header.replace(old, new) if len(old) == len(new) else header)


class _Summed:
    """Writes to a file, and keeps a checksum of what it wrote."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)
