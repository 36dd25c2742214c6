"""Reads labels in any form, and turns the names of classes into their numbers."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ptq.data.arrays import open_arrays
from ptq.data.feeding import LABEL_NAME, as_array, squeezed
from ptq.data.samples import UNLABELLED, Label, Origin, Samples
from ptq.data.tables import (
    CSV_SUFFIXES,
    INDEX_NAME,
    JSON_SUFFIXES,
    Table,
    is_known_name,
    is_number,
    json_values,
    named_table,
    record_table,
)
from ptq.errors import DataError
from ptq.files import PathLike
from ptq.formats.metadata import class_names, descriptions
from ptq.graph import Array, Model
from ptq.text import counted, listed

_WORDS: dict[str, Label] = {"": UNLABELLED, "nan": UNLABELLED, "false": 0, "true": 1}
_MOST_TITLE_ROWS = 4
_MOST_CLASSES = 1 << 31


class Labels(NamedTuple):
    values: Array
    """Class numbers by `Sample.number`: one for each sample, or for each of its tokens.

    A negative one, as for padding, is not counted.
    """
    names: Sequence[str] = ()
    """The classes, if only their alphabetical order gave them their numbers."""
    is_guess: bool = False
    """Nothing says that these are the model's classes: they may be any folders, for one."""


def class_counts(model: Model) -> set[int]:
    """How many classes each output could tell apart. One score tells two."""
    shapes = (tensor.shape for entry in model.entries for tensor in entry.outputs.values())
    return {max((*squeezed(shape)[-1:], 2)) for shape in shapes}


def as_label(value: Any) -> Label | None:
    """The class that a number, a name or a one-hot row gives. None if it is none of those."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        name = unicodedata.normalize("NFKC", value).strip()
        if name.casefold() in _WORDS:
            return _WORDS[name.casefold()]
        try:
            value = float(name.replace(",", "."))
        except ValueError:
            return name
    try:
        values = as_array(value, "the label")
    except DataError:
        return None
    if values.dtype.kind in "SU" and values.size == 1:
        return as_label(values.item())
    if values.dtype.kind not in "biuf" or len(squeezed(values.shape)) > 1:
        return None
    if values.size != 1:
        return int(values.argmax()) if _is_one_hot(values.reshape(1, -1)) else None
    if np.isnan(number := float(values.item())):
        return UNLABELLED
    return int(number) if number.is_integer() and abs(number) < _MOST_CLASSES else None


def own_labels(samples: Samples, model: Model) -> Labels | None:
    """The classes in the data itself, or in the names of its folders or files, if they vary.

    Raises DataError if it is not known which of the model's classes the names mean.
    """
    origin = samples.origin
    found = origin.labels or _from_paths(origin.files)
    if len({label for label in found if isinstance(label, str) or label >= 0}) < 2:
        return None
    labels = _numbered(found, model, "the labels in the data")
    return labels._replace(is_guess=bool(labels.names) or not origin.labels)


def load_labels(source: PathLike | ArrayLike, samples: Samples, model: Model) -> Labels:
    """The labels that the user gives, or the data's own names in the order of a list of classes."""
    count, origin = max(samples.numbers, default=-1) + 1, samples.origin
    if isinstance(source, str | os.PathLike):
        what, given = f"the labels in {source}", _read(Path(source), origin, count)
    else:
        what, given = "the labels", as_array(source, "the list of labels")
    if not given.size or not given.ndim:
        raise DataError(f"{what} have the shape {list(given.shape)}; give one for each sample")
    if given.size > len(given):
        labels = _of_rows(given, what)
    else:
        found = [_given_label(*each, what) for each in enumerate(given.ravel().tolist())]
        own = origin.labels or _from_paths(origin.files)
        if len(found) != count and _lists_classes(found, own):
            return _numbered(own, model, what, [str(name) for name in found])
        labels = _numbered(_without_title(found, count), model, what)
    if len(values := labels.values) != count:
        raise DataError(
            f"got {counted(len(values), 'label')} for {counted(count, 'sample')}; "
            "give one class for each sample, in the same order"
        )
    if (least := values.max() if values.ndim > 1 else values.min()) < 0:
        raise DataError(f"{what} hold {least}; number the classes from 0")
    return labels


def _given_label(place: int, value: Any, what: str) -> Label:
    if (label := as_label(value)) is None or str(value).casefold() in ("", "nan"):
        raise DataError(
            f"{what} hold {value!r:.40} for sample {place}; "
            "give each class as a whole number or a name"
        )
    return label


def _of_rows(given: Array, what: str) -> Labels:
    """Labels that are one-hot, or one for each token."""
    if given.dtype.kind not in "biuf":
        raise DataError(f"{what} have the type {given.dtype}; give class numbers")
    if _is_one_hot(given):
        given = given.argmax(-1)
    elif given.dtype.kind == "f" and (fractions := given[given != np.floor(given)]).size:
        raise DataError(f"{what} hold {fractions[0]:g}; give class numbers, or one-hot rows")
    return Labels((given if given.size > len(given) else given.ravel()).astype(np.int64))


def _is_one_hot(rows: Array) -> bool:
    """Whether each row gives shares of its classes. Smoothed labels count too."""
    return bool(rows.shape[-1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-3))


def _without_title(labels: list[Label], count: int) -> list[Label]:
    """A plain list may start with a title or a header, which no label repeats."""
    extra, seen = len(labels) - count, Counter(labels)
    is_title = (isinstance(label, str) and seen[label] == 1 for label in labels[:extra])
    return labels[extra:] if 0 < extra <= _MOST_TITLE_ROWS and all(is_title) else labels


def _lists_classes(names: Sequence[Label], own: Sequence[Label]) -> bool:
    keys = {str(name).casefold() for name in names}
    used = {label.casefold() for label in own if isinstance(label, str)}
    return len(keys) == len(names) and bool(used) and used <= keys


def _numbered(
    labels: Sequence[Label], model: Model, what: str, order: Sequence[str] = ()
) -> Labels:
    """Numbers the classes: by `order`, by the model's label file, or else alphabetically."""
    spellings = Counter(label for label in labels if isinstance(label, str))
    if not spellings:
        return Labels(np.array(labels, np.int64))
    names = {name.casefold(): name for name in spellings}
    numbers = {label for label in labels if isinstance(label, int) and label != UNLABELLED}
    if numbers and 2 * spellings.total() < len(labels):
        raise DataError(f"{what} hold {next(iter(spellings))!r:.40} among numbers; correct it")
    names |= {str(number): str(number) for number in numbers}
    stated = (class_names(model, said) for said in descriptions(model).values())
    known = next((each for each in (order, *stated) if names.keys() <= _places(each).keys()), None)
    # As Keras, torchvision and scikit-learn sort them, unless their letter case is careless.
    is_careless = len(set(map(str.casefold, spellings))) < len(spellings)
    alphabetical = sorted(names.values(), key=str.casefold if is_careless else str)
    if known is None and len(names) not in class_counts(model):
        raise DataError(
            f"{what} name {len(names)} classes ({listed(map(repr, alphabetical), 12)}), and no "
            "output has that many, so their numbers are not known; give class numbers, or if the "
            "data itself has the names, --labels with all classes in the model's order"
        )
    places = _places(known or alphabetical)
    values = [places.get(str(label).casefold(), UNLABELLED) for label in labels]
    return Labels(np.array(values, np.int64), () if known else alphabetical)


def _places(names: Iterable[str]) -> dict[str, int]:
    return {str(as_label(name)).casefold(): place for place, name in enumerate(names)}


def _from_paths(files: Sequence[str]) -> list[Label]:
    """The class of each file: `cat` for `cat.12.jpg`, as in Edge Impulse, or for `cat/12.jpg`."""
    paths = [PurePosixPath(file) for file in files]
    prefixes = [path.name.partition(".")[0] for path in paths]
    is_prefixed = all("." in path.stem for path in paths)
    if not (is_prefixed and 1 < len(set(prefixes)) <= len(set(paths)) / 2):
        prefixes = [path.parent.name for path in paths]
    labels = {name: as_label(name) for name in set(prefixes)}
    return [name if (label := labels[name]) is None else label for name in prefixes]


def _read(path: Path, origin: Origin, count: int) -> Array:
    """The labels in a file, as it holds them."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        records = list(json_values(path))
        if records and isinstance(records[0][1], dict):
            return _of_table(record_table(str(path), iter(records)), origin, count)
        return as_array([value for _, value in records], str(path))
    if suffix in (*CSV_SUFFIXES, ".txt"):
        return _of_table(named_table(path, is_known_name, "backslashreplace"), origin, count)
    if not isinstance(found := open_arrays(path), Mapping):
        return found.whole()
    keys = list(filter(LABEL_NAME.fullmatch, found)) or list(found)
    if len(keys) != 1:
        raise DataError(f"{path} has the keys {listed(found)}; save the labels under the key y")
    return found[keys[0]].whole()


def _of_table(table: Table, origin: Origin, count: int) -> Array:
    """The labels in a table. If a column names the samples' files, that decides their order."""
    rows = list(table.rows())
    if not rows:
        raise DataError(f"{table.source} holds no labels; give one for each sample")
    if not table.header:  # A title fills fewer cells than the table.
        rows = rows[next((at for at, r in enumerate(rows) if len(r.cells) == table.width), 0) :]
        rows = rows[len(rows) == count + 1 and _is_header(rows[0].cells, rows[1].cells) :]
    if len(rows) == 1 and len(rows[0].cells) == count:
        return np.array(rows[0].cells)
    columns = {at: [row.cell(at) for row in rows] for at in range(table.width)}
    for at, cells in columns.items():
        if len(columns) > 1 and (places := _rows_of_files(cells, origin.files, table.source)):
            columns = {c: [each[p] for p in places] for c, each in columns.items() if c != at}
            break
    chosen = _label_columns(table, columns)
    if len(chosen) == 1:
        return as_array(columns[chosen[0]], table.source)
    with suppress(ValueError, TypeError):
        if chosen:
            cells = [[_WORDS.get(str(v).casefold(), v) for v in columns[at]] for at in chosen]
            values = np.array(cells, float).T
            is_indexed = values[:, 0].max() > 1 and _is_one_hot(values[:, 1:])
            return values[:, 1:] if is_indexed else values
    raise DataError(f"it is not clear which column of {table.source} has the labels; name it label")


def _is_header(cells: Sequence[Any], below: Sequence[Any]) -> bool:
    """Whether a row that is one too many holds names, or the numbers that pandas gives columns."""
    names = [cell for cell in cells if cell]
    has_words = any(
        is_number(under) > is_number(cell) for cell, under in zip(cells, below, strict=False)
    )
    return has_words or names == [*map(str, range(len(names)))]


def _label_columns(table: Table, columns: Mapping[int, list[Any]]) -> list[int]:
    """The one column of labels, or the several of one-hot labels or those for each token."""
    names = {at: table.names[at] if table.header else "?" for at in columns}
    if named := [at for at, name in names.items() if LABEL_NAME.fullmatch(name)]:
        return [max(named, key=table.has_numbers)]
    if len(columns) == 1 and not any(map(INDEX_NAME.fullmatch, names.values())):
        return list(columns)
    # An index has no value twice, and a remark that is always the same tells nothing.
    distinct = {at: len(set(map(str, cells))) for at, cells in columns.items()}
    first = min(columns, default=0)
    return [
        at
        for at, cells in columns.items()
        if not INDEX_NAME.fullmatch(names[at])
        and not (at == first and len(columns) == 2 and distinct[at] == len(cells))
        and (distinct[at] > 1 or table.has_numbers(at))
    ]


def _rows_of_files(cells: Sequence[Any], files: Sequence[str], source: str) -> list[int]:
    """For each sample, the row that names its file; empty if the cells name no files."""
    rows = {str(cell).replace("\\", "/").removeprefix("./"): at for at, cell in enumerate(cells)}
    if not files or len(rows) < len(cells):
        return []
    paths = list(map(PurePosixPath, files))
    by_name = {PurePosixPath(key).name: at for key, at in rows.items()}
    by_name = by_name if len(by_name) == len(rows) else {}
    places = [rows.get(str(p), by_name.get(p.name, by_name.get(p.stem, -1))) for p in paths]
    if -1 not in places:
        return places
    if any(str(path) in rows or path.name in by_name for path in paths):
        raise DataError(f"{source} has no row for {files[places.index(-1)]}; add one")
    return []
