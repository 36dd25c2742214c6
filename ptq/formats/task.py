"""Reads and writes MediaPipe's .task: a zip archive of models, other files and further archives."""

from __future__ import annotations

import io
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import IO, BinaryIO, ClassVar, cast

from ptq.errors import ModelError
from ptq.files import ARCHIVE_ERRORS, TASK_FILE, FileKind, PathLike, Scratch, using_temporary_room
from ptq.formats.container import MODEL, OutputFile, Section, SingleModel
from ptq.formats.layouts import IDENTIFIER
from ptq.formats.litertlm import short_name
from ptq.graph import Model
from ptq.text import printable

ALIGNMENT = 64
"""Members start at multiples of this, since MediaPipe runs a model where it lies in the file."""
_PADDING_FIELD = struct.Struct("<HHH")
"""Android's extra field for alignment: its tag, its length and the alignment. Zeros follow."""
_PADDING_TAG = 0xD935
_ZIP64_BYTES = 1 << 30
_MAX_DEPTH = 4


def is_task(source: PathLike | bytes) -> bool:
    """Whether it is a zip archive or is named .task, and is no model with attached files."""
    with (
        suppress(*ARCHIVE_ERRORS),
        io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file,
    ):
        is_named = not isinstance(source, bytes) and Path(source).suffix.lower() == Task.suffix
        return file.read(8)[4:] != IDENTIFIER and (is_named or zipfile.is_zipfile(file))
    return False


class Task:
    """A .task file as a `Container`. Its models stand alone; the largest is the main one."""

    kind: ClassVar[FileKind] = TASK_FILE
    suffix: ClassVar[str] = ".task"
    is_archive: ClassVar[bool] = True

    def __init__(self, source: PathLike | bytes) -> None:
        self._scratch = Scratch()
        is_content = isinstance(source, bytes)
        self.label = "the archive" if is_content else str(source)
        if isinstance(source, bytes):
            source = self._scratch.put("float.task", source)
        self.path = Path(source).absolute()
        self.size = self.path.stat().st_size
        self.sections: list[Section] = []
        self._files: dict[Section, Path] = {}
        """The models, unpacked."""
        self._inside: dict[Path, list[Section | Path | None]] = {}
        """For each archive, what its members are: a model, an unpacked archive, or neither."""
        self._unpack(self.path, ())
        if not self._files:
            raise ModelError(
                f"{self.label} is not a TFLite file, and holds none; "
                "convert the model to .tflite first"
            )
        self.models = sorted(self._files, key=lambda section: -section.nbytes)
        self.main = self.models[0]

    def member(self, section: Section) -> SingleModel:
        """A model as a file of its own, which lasts as long as this archive."""
        return SingleModel(self._files[section], self.label_of(section))

    def model(self, section: Section) -> Model:
        member = self.member(section)
        return member.model(member.main)

    def has_outside_weights(self, section: Section) -> bool:
        return False

    def label_of(self, section: Section) -> str:
        return f"the model {section.name} in {self.label}"

    def with_models(self, replacements: Mapping[Section, OutputFile]) -> OutputFile:
        scratch = Scratch()
        with using_temporary_room():
            return _Packed(self._packed(self.path, replacements, scratch), scratch)

    def _unpack(self, path: Path, parents: tuple[str, ...]) -> None:
        """Lists an archive's members, and puts its models and archives in temporary files."""
        if len(parents) > _MAX_DEPTH:
            raise ModelError(f"{self.label} nests over {_MAX_DEPTH} archives; export it again")
        inside = self._inside.setdefault(path, [])
        with self._opened(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as content:
                    is_model = content.read(8)[4:] == IDENTIFIER
                name, begin = printable(member.filename), sum(s.nbytes for s in self.sections)
                is_model |= name.lower().endswith(SingleModel.suffix)
                names = *parents, short_name(name).removesuffix(".tflite").removesuffix(".task")
                if is_model:
                    section = Section(MODEL, "/".join(names), begin, begin + member.file_size)
                    self._files[section] = self._extracted(archive, member)
                    self.sections.append(section)
                    inside.append(section)
                elif name.lower().endswith(self.suffix):
                    inside.append(inner := self._extracted(archive, member))
                    self._unpack(inner, names)
                else:
                    whole = "/".join([*parents, name])
                    self.sections.append(Section(whole, "", begin, begin + member.file_size))
                    inside.append(None)

    def _extracted(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Path:
        path = self._scratch.path / str(len(self._files) + len(self._inside))
        with using_temporary_room(), archive.open(member) as content, path.open("wb") as file:
            shutil.copyfileobj(content, file)
        return path

    @contextmanager
    def _opened(self, path: Path) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except ARCHIVE_ERRORS as error:
            raise ModelError(
                f"{self.label} is truncated or damaged: {printable(str(error))}; "
                "export or download it again"
            ) from None

    def _packed(self, path: Path, models: Mapping[Section, OutputFile], scratch: Scratch) -> Path:
        """A temporary copy of one archive, in which the given models are replaced."""
        result = scratch.path / f"{list(self._inside).index(path)}.task"
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(result, "w") as new:
            new.comment = old.comment
            for member, what in zip(old.infolist(), self._inside[path], strict=True):
                replacement = models.get(what) if isinstance(what, Section) else None
                if isinstance(what, Path):
                    replacement = _Packed(self._packed(what, models, scratch), scratch)
                size = replacement.size if replacement else member.file_size
                with _aligned(new, member, size) as file:
                    if replacement:
                        replacement.write(cast(BinaryIO, file))
                    else:
                        with self._opened(path), old.open(member) as content:
                            shutil.copyfileobj(content, file)
        return result


def _aligned(archive: zipfile.ZipFile, like: zipfile.ZipInfo, size: int) -> IO[bytes]:
    """A new member to write, with the name, date and compression of an old one."""
    assert archive.fp is not None
    member, is_large = copy(like), size > _ZIP64_BYTES
    member.file_size, member.compress_size, member.extra = size, 0, b""
    start = archive.fp.tell() + len(member.FileHeader(is_large)) + _PADDING_FIELD.size
    zeros = bytes(-start % ALIGNMENT)
    member.extra = _PADDING_FIELD.pack(_PADDING_TAG, 2 + len(zeros), ALIGNMENT) + zeros
    return archive.open(member, "w", force_zip64=is_large)


class _Packed:
    """The `OutputFile` of an archive. It waits in a temporary file, since only that has a size."""

    kind: ClassVar[FileKind] = TASK_FILE

    def __init__(self, path: Path, scratch: Scratch) -> None:
        self._path, self._scratch, self.size = path, scratch, path.stat().st_size

    def write(self, file: BinaryIO) -> None:
        with self._path.open("rb") as content:
            shutil.copyfileobj(content, file)
