"""Reads samples that are stacked in arrays, or that an iterable yields alone or in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

from ptq.data.arrays import FileArray, open_arrays
from ptq.data.feeding import Feeder, as_array
from ptq.data.reading import Example, Remarks
from ptq.errors import DataError
from ptq.graph import Array
from ptq.progress import announce, tracked
from ptq.text import byte_size

MAX_GENERATED_SAMPLES = 100_000
MAX_GENERATED_BYTES = 10_000_000_000
"""Beyond either, an iterable without a length is taken to be endless."""
STAGE = "Reading samples"


def is_stacked(data: Any, feeder: Feeder) -> bool:
    """Whether the data is an array, arrays by key, or a pair of those and their labels."""
    if isinstance(data, tuple | list) and len(data) == 2:
        inputs, labels = data
        if isinstance(inputs, Mapping | tuple | list) and hasattr(labels, "__array__"):
            return feeder.without_labels(data)[1] is labels
        with suppress(DataError):
            x, y = (as_array(each, "the data").shape for each in data)
            # The second may be a sample, or a batch, as well. A tuple is more often a pair.
            is_sample = feeder.takes(y) or feeder.takes(y[1:])
            signs = len(y) < len(x), not is_sample
            is_pair = any(signs) if isinstance(data, tuple) else all(signs)
            return x[:1] == y[:1] > (1,) and is_pair and feeder.takes(x[1:])
    return isinstance(data, Mapping) or hasattr(data, "__array__")


def stacked(data: Any, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    """The samples of data that `is_stacked`, which has them on axis 0."""
    source = remarks.source
    data, labels = feeder.without_labels(data)
    held, keys = feeder.located(data, source)
    if labels is None and (label_key := feeder.label_key(held, keys)) is not None:
        labels = held[label_key]
    used = dict.fromkeys(key for names in keys.values() for key in names.values())
    columns = {key: _column(held[key], source) for key in used}
    counts = {}
    for i, names in keys.items():
        lengths = {name: len(columns[key]) for name, key in names.items()}
        if len(set(lengths.values())) > 1:
            each = ", ".join(f"{length} of {name!r}" for name, length in lengths.items())
            raise DataError(f"{source} holds unequal numbers of samples ({each}); make them equal")
        counts[i] = max(lengths.values(), default=1)
    rows, total = {key: iter(column) for key, column in columns.items()}, max(counts.values())
    labelled = zip(tracked(STAGE, range(total)), _each_label(labels, total, remarks), strict=False)
    for number, label in labelled:
        what = f"sample {number} of {source}"
        row = {k: as_array(next(rows[k]), what) for k in rows if number < len(columns[k])}
        feeds = {
            i: {name: row[key] for name, key in names.items()}
            for i, names in keys.items()
            if number < counts[i]
        }
        yield Example(feeds, what, label)


def iterated(data: Any, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    """The samples of an iterable, such as a loader of `(x, y)` batches."""
    total, number, nbytes = _length(data), 0, 0
    for done, item in enumerate(data, 1):
        for example in _of_item(item, f"sample {number}", feeder, remarks):
            yield example._replace(what=f"sample {number}")
            nbytes += sum(v.nbytes for arrays in example.feeds.values() for v in arrays.values())
            number += 1
        if total is not None and done <= total:
            announce(STAGE, done, total)
        elif number > MAX_GENERATED_SAMPLES or nbytes > MAX_GENERATED_BYTES:
            raise DataError(
                f"the data does not end within {MAX_GENERATED_SAMPLES:,} samples or "
                f"{byte_size(MAX_GENERATED_BYTES)}; stop the generator after a few hundred samples"
            )


def array_examples(path: Path, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    """The sample, or the batch, in one .npy or .npz file of a folder."""
    return _of_item(open_arrays(path), str(path), feeder, remarks)


def _of_item(item: Any, what: str, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    feeds, labels = feeder.feeds(item, what)
    if len(rows := feeder.unbatched(feeds, _label_count(labels))) == 1:
        yield Example(feeds, what, labels)
        return
    for row, label in zip(rows, _each_label(labels, len(rows), remarks), strict=False):
        yield Example(row, what, label)


def _label_count(labels: Any) -> int | None:
    """None unless the labels are a list, or an array of numbers or names."""
    with suppress(DataError):
        return len(_column(labels, "the labels"))
    return None


def _each_label(labels: Any, count: int, remarks: Remarks) -> Iterable[Any]:
    """The label of each of `count` samples, or else None without end."""
    if (found := _label_count(labels)) == count:
        return _column(labels, "the labels")
    if found is not None:
        remarks.note("The labels in the data are left out: there is not one for each sample.")
    return repeat(None)


def _column(values: Any, source: str) -> FileArray | Array | list[Any] | tuple[Any, ...]:
    """The samples of one input. In a list, their shapes may differ."""
    if isinstance(values, list | tuple):
        return values
    column = values if isinstance(values, FileArray) else as_array(values, source)
    if not column.shape:
        raise DataError(f"{source} holds a single value for an input; stack samples on axis 0")
    return column


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # Also what a TensorFlow dataset of unknown length raises.
        return None
