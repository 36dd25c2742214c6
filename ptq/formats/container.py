"""A file as a list of named models. A .tflite file is a list of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, ClassVar, Protocol

from ptq.files import MODEL_FILE, FileKind, PathLike, Scratch
from ptq.formats.reader import read_model
from ptq.formats.writer import ModelFile
from ptq.graph import Model

MODEL = "TFLiteModel"
"""The kind of a section that holds a model."""


@dataclass(frozen=True)
class Section:
    """A range of bytes in a file: a model, or something that comes with one, like a tokenizer."""

    kind: str
    name: str
    """As recipes select it, such as `embedder`. Empty if it belongs to no model."""
    begin: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.begin


class OutputFile(Protocol):
    """A file that has yet to be written. Its size is known before any weight is rounded."""

    kind: ClassVar[FileKind]
    size: int

    def write(self, file: BinaryIO) -> None: ...


class Container(Protocol):
    """An open file of models. `open_container` returns one, and each file format implements it."""

    kind: ClassVar[FileKind]
    suffix: ClassVar[str]
    is_archive: ClassVar[bool]
    """Whether the format can hold more than one model, so that reports list its sections."""

    @property
    def path(self) -> Path:
        """Where child processes find it: a temporary file, if it was opened from bytes."""

    @property
    def size(self) -> int: ...

    @property
    def sections(self) -> Sequence[Section]:
        """All that it holds, in the order of the file."""

    @property
    def main(self) -> Section:
        """The model that the user's samples are for."""

    @property
    def models(self) -> Sequence[Section]:
        """The sections that hold a model, the main one first."""

    def model(self, section: Section) -> Model:
        """Reads a model. Its constants stay in the file until they are used."""

    def has_outside_weights(self, section: Section) -> bool:
        """Whether the model's weights lie in another section, so that `model` refuses it."""

    def label_of(self, section: Section) -> str:
        """What messages call the section."""

    def with_models(self, replacements: Mapping[Section, ModelFile]) -> OutputFile:
        """A copy in which the main model, and perhaps others, are replaced."""


class SingleModel:
    """A .tflite file as a `Container`."""

    kind: ClassVar[FileKind] = MODEL_FILE
    suffix: ClassVar[str] = ".tflite"
    is_archive: ClassVar[bool] = False

    def __init__(self, source: PathLike | bytes, label: str | None = None) -> None:
        """Messages call it `label`, or else by its path."""
        self._source, self._label, self._model = source, label, read_model(source, label)
        assert self._model.source is not None
        self.size = self._model.source.nbytes
        self.main = Section(MODEL, "main", 0, self.size)
        self.sections = self.models = (self.main,)

    @cached_property
    def path(self) -> Path:
        if not isinstance(self._source, bytes):
            return Path(self._source)
        self._scratch = Scratch()
        return self._scratch.put("model.tflite", self._source)

    def model(self, section: Section) -> Model:
        return self._model

    def has_outside_weights(self, section: Section) -> bool:
        return False

    def label_of(self, section: Section) -> str:
        return str(self._label or self._model.path or "the model")

    def with_models(self, replacements: Mapping[Section, ModelFile]) -> OutputFile:
        return replacements[self.main]
