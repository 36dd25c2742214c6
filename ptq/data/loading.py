"""Reads every form of data, once, into samples, and their labels."""

from __future__ import annotations

import errno
import os
import re
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ptq.data.arrays import ARRAY_SUFFIXES, FileArray, open_arrays
from ptq.data.feeding import Feeder, as_array
from ptq.data.images import IMAGE_SUFFIXES, ImageFolder, files_in, image_files, image_samples
from ptq.data.samples import Sample, Samples
from ptq.errors import DataError, Error, suggestion
from ptq.files import PathLike
from ptq.graph import Array, Model
from ptq.progress import announce, tracked
from ptq.text import byte_size, counted, printable

_SCRIPT_AND_FUNCTION = re.compile(r"(.+\.py):([^:/\\]*)", re.DOTALL)

Data: TypeAlias = (
    PathLike | ImageFolder | Samples | Mapping[str, Any] | Iterable[Any] | Callable[[], Any]
)

MAX_GENERATED_SAMPLES = 100_000
MAX_GENERATED_BYTES = 10_000_000_000
"""Beyond either, an iterable without a length is taken to be endless."""
_STAGE = "Reading samples"


def names_code(text: str) -> bool:
    """Whether loading `text` as data would run code, also once it is tidied as a path."""
    return _SCRIPT_AND_FUNCTION.fullmatch(str(Path(text))) is not None


def script_path(text: str) -> Path:
    return Path(text.rpartition(":")[0])


@contextmanager
def script_function(text: str) -> Iterator[Any]:
    """The function that `FILE.py:FUNCTION` names. Read a generator within this context."""
    path, name = script_path(text), text.rpartition(":")[2]
    if not path.is_file():
        raise DataError(f"cannot read {path}: there is no such file; check the path")
    # As when Python runs the file, it can import its neighbours.
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        with _output_to_stderr():
            found = runpy.run_path(str(path), run_name=path.stem + "_data")
            if name not in found:
                functions = [key for key, value in found.items() if callable(value)]
                fix = suggestion(name, functions) if functions else "define it there"
                raise DataError(f"{path} has no function {name!r}; {fix}")
            yield found[name]
    except Error:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}," if lines else text
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise DataError(printable(f"{where} raised {cause}; correct the script")) from error
    finally:
        sys.path[:] = [entry for entry in sys.path if entry is not folder]


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error, also that of native libraries and children."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def load_samples(data: Data, model: Model) -> Samples:
    """Reads `data` once, and checks each sample against the inputs of `model`.

    Only a `str` can name code. A `Path` never does, so pass one for data that a recipe names.
    """
    if isinstance(data, Samples):
        return data
    if isinstance(data, str) and names_code(data):
        with script_function(data) as function:
            return load_samples(function, model)
    if callable(data) and not isinstance(data, Iterable):
        return load_samples(data(), model)
    try:
        samples = Samples.spool(_read(data, Feeder(model)))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DataError(
            f"the samples do not fit in {tempfile.gettempdir()}; give fewer, or set TMPDIR"
        ) from None
    if not samples:
        what = data if isinstance(data, str | os.PathLike) else "the data"
        used_up = " (a generator that has run before is used up)" * isinstance(data, Iterator)
        raise DataError(f"{what} holds no samples{used_up}; give at least one")
    return samples


def data_files(data: Data | None) -> list[Path]:
    """The files that `data` names, which no output may replace."""
    if isinstance(data, ImageFolder):
        return image_files(Path(data.path))
    if not isinstance(data, str | os.PathLike):
        return []
    if isinstance(data, str) and names_code(data):
        return [script_path(data)]
    if not _is_folder(path := Path(data)):
        return [path]
    return image_files(path) if _holds_images(path) else files_in(path, ARRAY_SUFFIXES)


def _is_folder(path: PathLike) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises where access is denied.


def _read(data: Any, feeder: Feeder) -> Iterator[Sample]:
    if isinstance(data, ImageFolder):
        return image_samples(data, feeder)
    if isinstance(data, str | os.PathLike):
        if _is_folder(path := Path(data)):
            return _folder(path, feeder)
        if path.suffix == ".py":
            raise DataError(f"{path} is a script; name its function too, as in {path}:FUNCTION")
        return _stacked(open_arrays(path), feeder, str(path))
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return _stacked(data, feeder, "the data")
    if isinstance(data, Iterable | Sized) and not isinstance(data, bytes):
        return _iterated(data, feeder)
    raise DataError(
        f"the data is of type {type(data).__name__}; give a path, an array, a dict of arrays, "
        "an iterable of samples, or a function that yields them"
    )


def _holds_images(folder: Path) -> bool:
    """Whether a folder's samples are its images, though it may hold arrays too, such as labels."""
    count = len(files_in(folder, ARRAY_SUFFIXES))
    return len(files_in(folder, IMAGE_SUFFIXES) if count > 1 else image_files(folder)) > count


def _folder(folder: Path, feeder: Feeder) -> Iterator[Sample]:
    if _holds_images(folder):
        yield from image_samples(ImageFolder(folder), feeder)
        return
    if not (paths := files_in(folder, ARRAY_SUFFIXES)):
        raise DataError(f"{folder} holds no samples; put .npy files, .npz files or images there")
    for number, path in enumerate(tracked(_STAGE, paths)):
        what = printable(f"sample {number} ({path})")
        yield from feeder.samples(number, feeder.feeds(open_arrays(path), what), what)


def _stacked(data: Any, feeder: Feeder, source: str) -> Iterator[Sample]:
    """The samples in an array, or in arrays by key, that has them on axis 0."""
    held, keys = feeder.located(data, source)
    used = dict.fromkeys(key for names in keys.values() for key in names.values())
    columns = {key: _column(held[key], source) for key in used}
    counts = {}
    for i, names in keys.items():
        lengths = {name: len(columns[key]) for name, key in names.items()}
        if len(set(lengths.values())) > 1:
            each = ", ".join(f"{length} of {name!r}" for name, length in lengths.items())
            raise DataError(f"{source} holds unequal numbers of samples ({each}); make them equal")
        counts[i] = max(lengths.values(), default=1)
    rows = {key: iter(column) for key, column in columns.items()}
    for number in tracked(_STAGE, range(max(counts.values()))):
        what = f"sample {number} of {source}"
        row = {k: as_array(next(rows[k]), what) for k in rows if number < len(columns[k])}
        feeds = {
            i: {name: row[key] for name, key in names.items()}
            for i, names in keys.items()
            if number < counts[i]
        }
        yield from feeder.samples(number, feeds, what)


def _column(values: Any, source: str) -> FileArray | Array | list[Any] | tuple[Any, ...]:
    """The samples of one input. In a list, their shapes may differ."""
    if isinstance(values, list | tuple):
        return values
    column = values if isinstance(values, FileArray) else as_array(values, source)
    if not column.shape:
        raise DataError(f"{source} holds a single value for an input; stack samples on axis 0")
    return column


def _iterated(data: Any, feeder: Feeder) -> Iterator[Sample]:
    total, number, nbytes = _length(data), 0, 0
    for done, item in enumerate(data, 1):
        for feeds in feeder.unbatched(feeder.feeds(item, f"sample {number}")):
            for sample in feeder.samples(number, feeds, f"sample {number}"):
                nbytes += sum(values.nbytes for values in sample.inputs.values())
                yield sample
            number += 1
        if total is not None and done <= total:
            announce(_STAGE, done, total)
        elif number > MAX_GENERATED_SAMPLES or nbytes > MAX_GENERATED_BYTES:
            raise DataError(
                f"the data does not end within {MAX_GENERATED_SAMPLES:,} samples or "
                f"{byte_size(MAX_GENERATED_BYTES)}; stop the generator after a few hundred samples"
            )


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # Also what a TensorFlow dataset of unknown length raises.
        return None


def load_labels(source: PathLike | ArrayLike, samples: Samples) -> Array:
    """Integer classes, to be indexed by `Sample.number`: one for each sample, or for each token.

    A token whose label is negative, such as padding, is not counted.
    """
    if isinstance(source, str | os.PathLike):
        what, found = f"the labels in {source}", open_arrays(Path(source))
        if isinstance(found, dict):
            raise DataError(f"{source} is an archive; save the labels alone, with numpy.save")
        labels = found.whole()
    else:
        what, labels = "the labels", as_array(source, "the list of labels")
    if not labels.size or not labels.ndim or _is_one_hot(labels):
        raise DataError(
            f"{what} have the shape {list(labels.shape)}; give one class for each sample or token "
            "(for one-hot labels, their argmax)"
        )
    if len(labels) != (count := max(samples.numbers, default=-1) + 1):
        raise DataError(
            f"got {counted(len(labels), 'label')} for {counted(count, 'sample')}; "
            "give one class for each sample, in the same order"
        )
    if labels.dtype.kind not in "biu":
        raise DataError(f"{what} have the type {labels.dtype}; give class numbers as integers")
    is_per_token = labels.size > len(labels)
    if (least := labels.max() if is_per_token else labels.min()) < 0:
        raise DataError(f"{what} hold {least}; number the classes from 0")
    return (labels if is_per_token else labels.reshape(-1)).astype(np.int64)


def _is_one_hot(labels: Array) -> bool:
    if labels.ndim < 2 or labels.shape[-1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(labels.min() == 0 and (labels.sum(-1) == 1).all())
