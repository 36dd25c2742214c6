"""Finds which columns of a table hold the inputs and the labels, and makes samples of its rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.data.feeding import (
    LABEL_NAME,
    Feeder,
    as_array,
    fitted_shape,
    shape_text,
    single_shape,
    squeezed,
)
from ptq.data.folders import natural_key
from ptq.data.labels import class_counts
from ptq.data.reading import Example, Remarks
from ptq.data.recordings import Recordings, Window
from ptq.data.tables import (
    INDEX_NAME,
    JSON_SUFFIXES,
    TIME_NAME,
    Row,
    Table,
    is_known_name,
    is_number,
    json_values,
    number_table,
    record_table,
)
from ptq.errors import DataError
from ptq.graph import Array
from ptq.text import counted, listed

_NUMBERED = re.compile(r"(.*?)(\d+|[xyz])")
_LAG = re.compile(r"lag|-$")
"""Past values are numbered backwards on purpose."""


class _Columns(NamedTuple):
    values: list[int]
    label: int | None
    has_time: bool = False


def table_file_examples(
    path: Path, feeder: Feeder, remarks: Remarks, recordings: Recordings
) -> Iterator[Example]:
    """The samples of a CSV or JSON file."""
    if path.suffix.lower() not in JSON_SUFFIXES:
        yield from table_examples(number_table(path), feeder, remarks, recordings)
        return
    others = json_values(path)
    if (first := next(others, None)) is None:
        raise DataError(f"{path} holds no samples; give at least one")
    records = chain([first], others)
    if isinstance(first[1], dict) and "payload" in first[1]:
        for _, record in records:
            yield from recordings.of_edge_impulse(record, path)
    elif isinstance(first[1], dict):
        yield from table_examples(record_table(str(path), records), feeder, remarks, recordings)
    else:
        for line, row in records:
            what = f"line {line} of {path}"
            feeds, label = feeder.feeds(row, what)
            yield Example(feeds, what, label)


def table_examples(
    table: Table, feeder: Feeder, remarks: Remarks, recordings: Recordings
) -> Iterator[Example]:
    """A sample for each row or, if the columns are the input's channels, for each window."""
    if not table.head:
        raise DataError(f"{table.source} holds no samples below its header; give at least one")
    table.has_gaps = feeder.takes_gaps
    if by_name := _inputs_by_name(table, feeder):
        used = {column for inputs in by_name.values() for column in chain(*inputs.values())}
        label = _label_column(table, [c for c in range(table.width) if c not in used])
        return _rows(table, by_name, label)
    if not feeder.sole_inputs:
        names = listed(map(repr, next(iter(feeder.signatures.values())).inputs))
        raise DataError(
            f"{table.source} lacks columns for the inputs {names}; name a column for each input, "
            "and number those of a longer one, as in x_0, x_1"
        )
    found = _by_role(table, feeder)
    for columns in chain([found], _without_unnamed(table, found, feeder)):
        values = _in_order(table, columns.values)
        window = recordings.window(len(values), has_time=columns.has_time)
        is_nested = len(values) == 1 and table.has_arrays(values[0])
        is_whole = window is not None and window.steps is None
        if is_nested or (feeder.takes((len(values),)) and not is_whole):
            _explain(table, columns, values, remarks)
            inputs = {i: {name: values} for i, (name, _) in feeder.sole_inputs.items()}
            return _rows(table, inputs, columns.label)
        if window:
            _explain(table, columns, values, remarks)
            return _windows(table, columns._replace(values=values), window, recordings)
    raise DataError(_misfit(table, found, feeder))


def _rows(
    table: Table, inputs: dict[int, dict[str, list[int]]], label: int | None
) -> Iterator[Example]:
    for row in table.rows():
        feeds = {
            i: {name: _values(table, row, columns) for name, columns in each.items()}
            for i, each in inputs.items()
        }
        yield Example(feeds, table.place(row), None if label is None else row.cell(label))


def _windows(
    table: Table, columns: _Columns, window: Window, recordings: Recordings
) -> Iterator[Example]:
    label = columns.label
    steps = (
        (table.numbers(row, columns.values), None if label is None else row.cell(label))
        for row in table.rows()
    )
    return recordings.of_steps(steps, window, table.source)


def _values(table: Table, row: Row, columns: list[int]) -> Array:
    if len(columns) == 1 and (cell := table.array(row, columns[0])) is not None:
        values = as_array(cell, table.place(row))
        with suppress(ValueError, TypeError):  # Numbers may be quoted, and null is NaN.
            return values if values.dtype.kind in "biuf" else values.astype(float)
        raise DataError(f"{table.place(row)} has an array that holds no numbers; give numbers")
    return table.numbers(row, columns)


def _inputs_by_name(table: Table, feeder: Feeder) -> dict[int, dict[str, list[int]]]:
    """The columns of each input, for the entries that find all of theirs by name."""

    def columns(name: str) -> list[int]:
        pattern = re.compile(re.escape(name.casefold()) + r"([ _.]?\d+)?")
        found = [at for at, each in enumerate(table.names) if name and pattern.fullmatch(each)]
        exact = [at for at in found if table.names[at] == name.casefold()]
        return exact or sorted(found, key=lambda at: natural_key(table.names[at]))

    found = {}
    for i, entry in feeder.signatures.items():
        inputs = {name: columns(name) or columns(t.name) for name, t in entry.inputs.items()}
        if not (inputs and all(inputs.values())):
            continue
        # The column x of a sensor is not all of an input that happens to be called x.
        [(name, first), *others] = inputs.items()
        is_nested = table.has_arrays(first[0])
        if others or is_nested or fitted_shape((len(first),), entry.inputs[name]) is not None:
            found[i] = inputs
    return found


def _by_role(table: Table, feeder: Feeder) -> _Columns:
    """Leaves out the label, any index and time, and columns of text."""
    names, everything = table.names, range(table.width)
    times = [at for at, name in enumerate(names) if TIME_NAME.fullmatch(name)]
    indices = [at for at, name in enumerate(names) if INDEX_NAME.fullmatch(name)]
    others = [at for at in everything if at not in times + indices]
    is_y_an_axis = "x" in names and not feeder.takes((1,))
    labels = [at for at, name in enumerate(names) if LABEL_NAME.fullmatch(name)]
    labels = [at for at in labels if not (names[at] == "y" and is_y_an_axis)]
    nested = [at for at in others if table.has_arrays(at)]
    numeric = [at for at in others if table.has_numbers(at)]
    values = [at for at in nested if at not in labels] or [c for c in numeric if c not in labels]
    texts = sorted(set(others) - {*numeric, *nested})
    return _Columns(values, _label_column(table, labels or texts), bool(times))


def _label_column(table: Table, columns: list[int]) -> int | None:
    """The column that is named as labels, or else the only one whose words both vary and recur."""
    named = [at for at in columns if table.header and LABEL_NAME.fullmatch(table.names[at])]
    if named:
        return max(named, key=table.has_numbers)
    texts = {at: table.column(at) for at in columns if not table.has_numbers(at)}
    varied = [at for at, cells in texts.items() if 1 < len(set(map(str, cells))) < len(cells)]
    return varied[0] if len(varied) == 1 else None


def _without_unnamed(table: Table, columns: _Columns, feeder: Feeder) -> Iterator[_Columns]:
    """The columns without an index, without labels, and without both, as their values show them."""
    if len(columns.values) < 2:
        return
    choices = [columns]
    if table.counts_up(columns.values[0]):
        yield (indexed := columns._replace(values=columns.values[1:], has_time=True))
        choices.append(indexed)
    classes = max(class_counts(feeder.model), default=0)
    for each in choices if columns.label is None else ():
        # A flag in the first column is more often an input than a label.
        ends = each.values[: classes > 2] + each.values[-1:]
        found = [at for at in ends if _holds_classes(table, at, classes)]
        if len(found) == 1 and len(each.values) > 1:
            yield each._replace(values=[at for at in each.values if at != found[0]], label=found[0])


def _holds_classes(table: Table, column: int, classes: int) -> bool:
    with suppress(DataError):
        values = np.array([table.numbers(row, [column])[0] for row in table.head])
        # The first rows of a sorted table may have one class, but a constant 0 is also a pixel.
        is_blank = not values.any() and any(
            not any(table.numbers(row, [other])[0] for row in table.head)
            for other in (column - 1, column + 1)
            if 0 <= other < table.width
        )
        return bool(np.isin(values, range(classes)).all()) and not is_blank
    return False


def _in_order(table: Table, columns: list[int]) -> list[int]:
    """Columns such as f0, f1, f2 or x, y, z go by their names, and others as they stand."""
    matches = [_NUMBERED.fullmatch(table.names[at]) for at in columns] if table.header else []
    stems = {match and match[1] for match in matches}
    if len(stems) != 1 or (stem := stems.pop()) is None or _LAG.search(stem):
        return columns
    ends = sorted((match[2] for match in matches if match), key=natural_key)
    first = int(ends[0]) if ends[0].isdecimal() else -1
    is_counted = first in (0, 1) and ends[-1].lstrip("0") == str(first + len(ends) - 1)
    if is_counted or ends == list("xyz"):
        return sorted(columns, key=lambda at: natural_key(table.names[at]))
    return columns


def _explain(table: Table, columns: _Columns, values: list[int], remarks: Remarks) -> None:
    """Says what is done with the columns, where their names do not."""
    if values != columns.values:
        remarks.note(f"The columns go by their names, from {table.title(values[0])} on.")
    label = columns.label
    if label is not None and not (table.header and LABEL_NAME.fullmatch(table.names[label])):
        remarks.note(f"Column {table.title(label)} is taken to hold the labels.")
    known = {at for at, name in enumerate(table.names) if not name or is_known_name(name)}
    left = [at for at in _left_out(table, columns) if at not in {label, *known}]
    if titles := [f"column {table.title(at)}" for at in left if table.column(at)]:
        remarks.note(f"These are no inputs: {listed(titles)}.")


def _left_out(table: Table, columns: _Columns) -> list[int]:
    return sorted(set(range(table.width)) - set(columns.values))


def _misfit(table: Table, columns: _Columns, feeder: Feeder) -> str:
    name, tensor = next(iter(feeder.sole_inputs.values()))
    shape = single_shape(tensor)

    def example(column: int) -> str:
        cells = sorted(table.column(column), key=is_number)
        return f"column {table.title(column)} ({f'as in {cells[0]!r:.30}' if cells else 'empty'})"

    left = listed(map(example, sorted(_left_out(table, columns), key=table.has_numbers)), 4)
    wanted = [f"{np.prod(shape)} columns for a sample in each row"] * (min(shape, default=1) > 0)
    if len(sizes := squeezed(shape)) == 2:
        wanted.append(f"{sizes[1]} for a time step in each row")
    return (
        f"{table.source} has {counted(len(columns.values), 'column')} of numbers"
        f"{f' besides {left}' if left else ''}, and the input {name!r} takes {shape_text(shape)}; "
        f"give {', or '.join(wanted) or 'JSON Lines with a nested array for each sample'}. "
        "A column is no input if its name is such as label, id or time"
    )
