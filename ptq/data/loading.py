"""Reads every form of data, once, into samples."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ptq.data.arrays import ARRAY_SUFFIXES, open_arrays
from ptq.data.batches import STAGE, array_examples, is_stacked, iterated, stacked
from ptq.data.columns import table_examples, table_file_examples
from ptq.data.encoders import Texts, text_examples
from ptq.data.feeding import Feeder
from ptq.data.folders import files_below, is_folder, sample_files
from ptq.data.images import IMAGE_SUFFIXES, ImageFolder, image_examples
from ptq.data.labels import as_label
from ptq.data.reading import Example, Remarks
from ptq.data.recordings import CBOR_SUFFIX, SOUND_SUFFIXES, Recordings, SoundFolder
from ptq.data.samples import UNLABELLED, Label, Origin, Sample, Samples
from ptq.data.scripts import names_code, script_function, script_path
from ptq.data.tables import CSV_SUFFIXES, JSON_SUFFIXES, frame_table
from ptq.data.text import source_of
from ptq.errors import DataError
from ptq.files import PathLike
from ptq.graph import Model
from ptq.progress import tracked
from ptq.text import counted, printable

Data: TypeAlias = (
    PathLike
    | ImageFolder
    | SoundFolder
    | Texts
    | Samples
    | Mapping[str, Any]
    | Iterable[Any]
    | Callable[[], Any]
)


class _FileType(NamedTuple):
    noun: str
    suffixes: tuple[str, ...]
    weight: float = 1
    """A folder holds the type with the most files. One that often annotates others counts less."""


_ARRAYS = _FileType("array file", ARRAY_SUFFIXES)
_IMAGES = _FileType("image file", IMAGE_SUFFIXES)
_SOUNDS = _FileType("WAV file", SOUND_SUFFIXES)
_TABLES = _FileType("file", (*CSV_SUFFIXES, *JSON_SUFFIXES, CBOR_SUFFIX), 0.4)
_PLAIN_TABLES = _FileType("file", (".txt",), 1e-9)
_FILE_TYPES = _ARRAYS, _IMAGES, _SOUNDS, _TABLES, _PLAIN_TABLES


def load_samples(data: Data, model: Model) -> Samples:
    """Reads `data` once, and checks each sample against the inputs of `model`.

    Only a `str` can name code. A `Path` never does, so pass one for data that a recipe names.
    """
    if isinstance(data, Samples):
        return data
    return _load(data, Feeder(model), Remarks(source_of(_unwrapped(data))))


def data_files(data: Data | None) -> list[Path]:
    """The files that `data` names, which no output may replace."""
    tokenizers = [Path(data.tokenizer)] if isinstance(data, Texts) else []
    if not isinstance(source := _unwrapped(data), str | os.PathLike):
        return tokenizers
    if isinstance(source, str) and names_code(source):
        return [script_path(source), *tokenizers]
    if not is_folder(source):
        return [Path(source), *tokenizers]
    paths = files_below(Path(source))
    return [*sample_files(paths, _file_type(data, paths).suffixes), *tokenizers]


def _unwrapped(data: Any) -> Any:
    if isinstance(data, ImageFolder | SoundFolder):
        return Path(data.path)
    return data.data if isinstance(data, Texts) else data


def _load(data: Any, feeder: Feeder, remarks: Remarks) -> Samples:
    if isinstance(data, Samples):
        return data
    if isinstance(data, str) and names_code(data):
        with script_function(data) as function:
            return _load(function, feeder, remarks)
    if callable(data) and not isinstance(data, Iterable):
        return _load(data(), feeder, remarks)
    labels: list[Label | None] = []
    files: list[str] = []
    source = _unwrapped(data)
    folder = source if isinstance(source, str | os.PathLike) and is_folder(source) else None

    def numbered() -> Iterator[Sample]:
        for number, example in enumerate(_read(data, feeder, remarks)):
            yield from feeder.samples(number, example.feeds, printable(example.what))
            labels.append(UNLABELLED if example.label is None else as_label(example.label))
            if folder is not None and example.file:
                files.append(example.file.relative_to(folder).as_posix())

    try:
        samples = Samples.spool(numbered())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DataError(
            f"the samples do not fit in {tempfile.gettempdir()}; give fewer, or set TMPDIR"
        ) from None
    if not samples:
        used_up = " (a generator that has run before is used up)" * isinstance(data, Iterator)
        raise DataError(f"{remarks.source} holds no samples{used_up}; give at least one")
    # If one target is no class, as in a regression, the whole numbers among them are none either.
    classes = tuple(label for label in labels if label is not None)
    has_classes = len(classes) == len(labels) and set(classes) != {UNLABELLED}
    origin = Origin(str(remarks), classes if has_classes else (), tuple(files))
    return replace(samples, origin=origin)


def _read(data: Any, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    if isinstance(data, Texts):
        return text_examples(data, feeder, remarks)
    if isinstance(data, str | os.PathLike | ImageFolder | SoundFolder):
        return _files(data, feeder, remarks)
    if hasattr(data, "itertuples"):
        recordings = Recordings(feeder, remarks, is_folder=False)
        return table_examples(frame_table(data), feeder, remarks, recordings)
    if is_stacked(data, feeder):
        return stacked(data, feeder, remarks)
    if isinstance(data, Iterable | Sized) and not isinstance(data, bytes):
        return iterated(data, feeder, remarks)
    raise DataError(
        f"the data is of type {type(data).__name__}; give a path, an array, a dict of arrays, "
        "an iterable of samples, or a function that yields them"
    )


def _file_type(data: Any, paths: list[Path]) -> _FileType:
    """The type of the files that hold the samples."""
    if isinstance(data, ImageFolder):
        return _IMAGES
    types = (_SOUNDS, _TABLES) if isinstance(data, SoundFolder) else _FILE_TYPES
    return max(types, key=lambda each: each.weight * len(sample_files(paths, each.suffixes)))


def _files(data: Any, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    """The samples of one file, or of the files in and below a folder."""
    root = Path(_unwrapped(data))
    if root.suffix == ".py":
        raise DataError(f"{root} is a script; name its function too, as in {root}:FUNCTION")
    found = files_below(root) if (has_many := is_folder(root)) else [root]
    file_type = _file_type(data, found)
    if file_type is _ARRAYS and not has_many:
        yield from stacked(open_arrays(root), feeder, remarks)
        return
    if not (paths := sample_files(found, file_type.suffixes)):
        raise DataError(_lacks_samples(data, root))
    if has_many:
        remarks.source = f"{counted(len(paths), file_type.noun)} in {root}"
        remarks.leave_out(sorted(set(found) - set(paths)))
    if file_type is _IMAGES:
        settings = data if isinstance(data, ImageFolder) else ImageFolder(root)
        yield from image_examples(paths, settings, feeder)
        return
    rate = data.sample_rate if isinstance(data, SoundFolder) else None
    recordings = Recordings(feeder, remarks, is_folder=has_many, rate=rate)
    for path in tracked(STAGE, paths):
        if file_type is _ARRAYS:
            examples = array_examples(path, feeder, remarks)
        elif file_type is _SOUNDS:
            examples = recordings.of_sound(path)
        elif path.suffix.lower() == CBOR_SUFFIX:
            examples = recordings.of_cbor(path)
        else:
            examples = table_file_examples(path, feeder, remarks, recordings)
        yield from (example._replace(file=path) for example in examples)


def _lacks_samples(data: Any, path: Path) -> str:
    if isinstance(data, ImageFolder):
        return f"{path} is not a folder with images; give one with JPEG, PNG or TIFF files"
    if isinstance(data, SoundFolder):
        return f"{path} holds no recordings; give WAV files, or leave out the sample rate"
    return f"{path} holds no samples; put arrays, images, WAV, CSV or JSON files there"
