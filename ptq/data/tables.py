"""Reads CSV, TSV and JSON Lines a row at a time, and finds the header."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TextIO

import numpy as np

from ptq.data.feeding import LABEL_NAME
from ptq.data.folders import reading_file
from ptq.errors import DataError
from ptq.graph import Array

CSV_SUFFIXES = (".csv", ".tab", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

INDEX_NAME = re.compile(r"|unnamed: \d+|#|index|idx|no\.?|row|(\w+[ _])?id|file[ _]?(name)?|path")
TIME_NAME = re.compile(r"(time([ _]?stamp)?|date([ _]?time)?|t|ts)([ _]*[(\[]?[mnuµ]?s[)\]]?)?")

_SEPARATORS = "\t;,| "
"""Of two that split the rows equally well, the earlier counts: `1,5;2,5` has two cells."""
_HEAD_CHARACTERS, _HEAD_ROWS = 1 << 16, 16
"""The layout of a table is found from at least so much of its start."""
_NUMBER = re.compile(
    r"[-+\u2212]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)|true|false|n/?a|null|#\S+[!?]|#n/a"
    r"|\[[-\d\[].*\]",
    re.IGNORECASE,
)
"""What stands in a column of numbers, if only to mark a missing one, or an array of them."""
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_MISSING = ("", "none", "null", "na", "n/a", "#n/a", "?")
_TOTALS = ("total", "totals", "sum", "grand total")
_SURELY_NAMES = 16
"""A first row that counts from 0 through so many columns is pandas' header, even among integers."""


class Row(NamedTuple):
    line: int
    cells: Sequence[Any]
    """Stripped text from a CSV file, or else any value."""

    def cell(self, column: int) -> Any:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class Table:
    source: str
    header: list[str]
    """The names of the columns, which are none if the table has no header."""
    head: list[Row]
    """The first rows of data."""
    rest: Iterator[Row]
    separator: str = ""
    has_gaps: bool = False
    """The model handles missing values, so an empty cell is NaN."""

    @cached_property
    def names(self) -> list[str]:
        """The header in lower case."""
        return [name.casefold() for name in self.header]

    @cached_property
    def width(self) -> int:
        return len(self.header) or _commonest(len(row.cells) for row in self.head)

    def column(self, column: int) -> list[Any]:
        """The cells of a column in the first rows, except for empty ones."""
        return [cell for row in self.head if (cell := row.cell(column)) not in ("", None)]

    def has_numbers(self, column: int) -> bool:
        cells = self.column(column)
        return 2 * sum(map(is_number, cells)) >= len(cells) if cells else self.has_gaps

    def counts_up(self, column: int) -> bool:
        """Whether a column rises in even steps, as an index or a clock does."""
        with suppress(DataError):
            steps = np.diff([self.numbers(row, [column])[0] for row in self.head])
            return len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.1)
        return False

    def rows(self) -> Iterator[Row]:
        """All rows of data. They can be read once."""
        for row in chain(self.head, self.rest):
            if len(row.cells) > self.width:
                raise DataError(
                    f"{self.place(row)} has {len(row.cells)} cells, and the table {self.width} "
                    "columns; give each row the same columns, and quote text that has commas"
                )
            yield row

    def numbers(self, row: Row, columns: Sequence[int]) -> Array:
        if str(row.cell(0)).casefold() in _TOTALS:
            raise DataError(f"{self.place(row)} holds totals, which are no sample; remove it")
        if not self._has_decimal_commas:
            with suppress(ValueError, TypeError, IndexError, OverflowError):
                return np.array([float(row.cells[column]) for column in columns])
        return np.array([self._number(row, column) for column in columns])

    def array(self, row: Row, column: int) -> list[Any] | None:
        """A cell that holds a whole array, which pandas writes into CSV as JSON does."""
        if isinstance(cell := row.cell(column), str) and cell.startswith("["):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        if isinstance(cell, np.ndarray):
            cell = cell.tolist()
        return cell if isinstance(cell, list) else None

    def has_arrays(self, column: int) -> bool:
        return self.array(self.head[0], column) is not None

    def place(self, row: Row) -> str:
        return f"line {row.line} of {self.source}"

    def title(self, column: int) -> str:
        """What a message calls a column."""
        is_named = column < len(self.header) and self.header[column]
        return repr(self.header[column][:40]) if is_named else str(column + 1)

    def _number(self, row: Row, column: int) -> float:
        cell = row.cell(column)
        text = unicodedata.normalize("NFKC", str(cell)).replace("\u2212", "-").casefold()
        if self.has_gaps and text in _MISSING:
            return np.nan
        if not (self._has_decimal_commas and "." in text):
            with suppress(ValueError):
                spelled = text.replace(",", ".") if self._has_decimal_commas else text
                return _BOOLEANS[text] if text in _BOOLEANS else float(spelled)
        found = "nothing" if cell in ("", None) else repr(cell)[:40]
        raise DataError(
            f"{self.place(row)} has {found} in column {self.title(column)}; "
            "give a number there, without a unit or marks between thousands"
        )

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Raises where `1.234` or `1,234` may be a fraction as well as a thousand."""
        if not self.separator:
            return False
        cells = [cell for row in self.head for cell in row.cells if is_number(cell)]
        cells = [cell for cell in cells if not cell.startswith("[")]
        points, commas = ([cell for cell in cells if mark in cell] for mark in ".,")
        # Spreadsheets separate by semicolons where they write decimal commas.
        usual, other = (commas, points) if self.separator == ";" else (points, commas)
        if other and not usual and all(map(_THOUSANDS.fullmatch, other)):
            raise DataError(
                f"{self.source} has numbers like {other[0]}, whose mark may stand before decimals "
                "or between thousands; save it with decimal points and commas between the "
                "columns, and without marks between thousands"
            )
        is_usual = bool(usual) or not other
        return is_usual == (self.separator == ";")


def is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return _NUMBER.fullmatch(cell) is not None
    return isinstance(cell, Real | np.bool_)


def is_known_name(name: str) -> bool:
    """Whether a cell names a column of labels, an index or a time."""
    patterns = LABEL_NAME, INDEX_NAME, TIME_NAME
    return bool(name) and any(pattern.fullmatch(name.casefold()) for pattern in patterns)


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    try:
        with reading_file(path), path.open(encoding="utf-8-sig", errors=errors) as file:
            yield file
    except UnicodeError:
        raise _not_utf8(path) from None


def json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON Lines file with its line, or each item of a .json file's array."""
    with open_text(path) as file:
        if path.suffix.lower() == ".json":
            with suppress(ValueError, RecursionError):  # It may be JSON Lines even so.
                whole = json.load(file)
                yield from enumerate(whole if isinstance(whole, list) else [whole], 1)
                return
            file.seek(0)
        for number, line in enumerate(file, 1):
            try:
                yield from [(number, json.loads(line))] if line.strip() else ()
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"line {number} of {path} is not JSON ({getattr(error, 'msg', error)}); "
                    "write one value on each line, or one array in a .json file"
                ) from None


def record_table(source: str, records: Iterator[tuple[int, Any]]) -> Table:
    """A table of JSON objects, with a column for each key of the first ones."""

    def row(line: int, record: Any) -> Row:
        if not isinstance(record, dict):
            raise DataError(f"line {line} of {source} is no object, unlike the first; make it one")
        return Row(line, [record.get(key) for key in keys])

    head = list(islice(records, _HEAD_ROWS))
    keys = list(dict.fromkeys(key for _, each in head if isinstance(each, dict) for key in each))
    return Table(source, keys, [row(*each) for each in head], (row(*each) for each in records))


def frame_table(frame: Any) -> Table:
    """A table of a pandas DataFrame, without its index."""
    rows = (Row(*each) for each in enumerate(frame.itertuples(index=False, name=None), 1))
    return Table("the data", [*map(str, frame.columns)], list(islice(rows, _HEAD_ROWS)), rows)


def number_table(path: Path) -> Table:
    """A CSV file of numbers. What stands above them is a title, a header or a row of units."""
    separator, head, rest = _csv_rows(path, "backslashreplace")  # A header may be in any code page.
    counts = [0 if _is_comment(row) else sum(map(is_number, row.cells)) for row in head]
    if not any(counts):
        raise DataError(
            f"{path} holds no samples, as it has no rows of numbers; if it is text, "
            "give --tokenizer"
        )
    usual = median(filter(None, counts))
    start = next(at for at, count in enumerate(counts) if count > usual / 2)
    if _is_header_of_numbers(path, head[start], head[start + 1 :]):
        start += 1
    else:  # A row with few numbers is damaged data, and must not pass for a header.
        width = len(head[start].cells)
        while start and counts[start - 1]:
            above = head[start - 1]
            is_title = (
                counts[start - 1] < len(above.cells) - above.cells.count("")
                and len(above.cells) < width
            )
            if is_title or _is_header_of_numbers(path, above, head[start:]):
                break
            start -= 1
    body = [row for row in head[start:] if not _is_comment(row)]
    table = Table(str(path), [], body, (row for row in rest if not _is_comment(row)), separator)
    return Table(str(path), _header(head[:start], table), body, table.rest, separator)


def named_table(path: Path, is_name: Callable[[str], bool], errors: str = "strict") -> Table:
    """A CSV file whose header, if it has one, is the first row with a cell that `is_name`."""
    separator, head, rest = _csv_rows(path, errors)
    seen = Counter(cell for row in head for cell in row.cells)
    for at, row in enumerate(head[:_HEAD_ROWS]):
        if any(is_name(cell) and seen[cell] == 1 for cell in row.cells):
            return Table(str(path), list(row.cells), head[at + 1 :], rest, separator)
    return Table(str(path), [], [row for row in head if not _is_comment(row)], rest, separator)


def _csv_rows(path: Path, errors: str) -> tuple[str, list[Row], Iterator[Row]]:
    """The separator, the first rows and the others. Empty rows and empty last cells are gone."""
    with open_text(path, errors) as file:
        lines = [*file.readlines(_HEAD_CHARACTERS), *islice(file, _HEAD_ROWS)]
    if lines and "\0" in lines[0]:
        raise _not_utf8(path)
    separator = _separator([line for line in lines if line.strip()])

    def rows() -> Iterator[Row]:
        with open_text(path, errors) as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                for cells in reader:
                    cells = [cell.strip() for cell in cells]
                    while cells and not cells[-1]:
                        cells.pop()
                    yield from [Row(reader.line_num, cells)] if cells else ()
            except csv.Error as error:
                raise DataError(
                    f"line {reader.line_num} of {path} is not CSV ({error}); check its quotes"
                ) from None

    rest = rows()
    return separator, list(islice(rest, len(lines))), rest


def _separator(lines: list[str]) -> str:
    """The separator that gives the most rows the same number of cells, below any title."""

    def evenness(separator: str) -> int:
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
            rows = rows[len(rows) // 2 :]
            # Spaces separate numbers, as numpy.savetxt writes them, but not the words of a text.
            if separator != " " or all(any(map(is_number, row)) for row in rows):
                widths = [len(row) for row in rows]
                width = _commonest(widths)
                return widths.count(width) if width > 1 else 0
        return 0

    scores = {separator: evenness(separator) for separator in _SEPARATORS[:-1]}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    lines = [line.strip() for line in lines]
    return " " if evenness(" ") else ","


def _is_header_of_numbers(path: Path, row: Row, below: list[Row]) -> bool:
    """Whether a row of mostly numbers holds names: `400,410,label`, or pandas' `0,1,2`."""
    names = [cell for cell in row.cells if is_known_name(cell)]
    if below and any(name not in below[0].cells for name in names):
        return True
    columns = [at for at, cell in enumerate(row.cells) if is_number(cell)]
    if not columns or any(
        row.cells[column] not in (str(n), f"{n}.0") for n, column in enumerate(columns)
    ):
        return False
    fractions = [
        any(re.search(r"[.,]\d*[1-9]", other.cell(column)) for column in columns) for other in below
    ]
    if not row.cells[0] or len(columns) >= _SURELY_NAMES or (any(fractions) and len(columns) > 1):
        return True
    # Flags often are 0 and 1, and a signal starts at 0. But pandas would write that as 0.0.
    is_odd_zero = row.cells == ["0"] and below and all(fractions)
    if len(columns) < 3 and not is_odd_zero:
        return False
    raise DataError(
        f"line {row.line} of {path} counts from 0, and may be a header as well as a sample; "
        "give the columns names that are no numbers"
    )


def _header(above: list[Row], table: Table) -> list[str]:
    """The names of the columns: the fullest row above the data that is as wide as that."""
    candidates = []
    for row in above:
        names = [row.cells[0].removeprefix("#").strip(), *row.cells[1:]]  # As from numpy.savetxt.
        names = names[table.separator == " " and row.cells[0] == "#" :]
        # R gives its row names no column of their own in the header.
        if 1 < len(names) == table.width - 1 and (table.counts_up(0) or not table.has_numbers(0)):
            names = ["", *names]
        if len(names) >= table.width and not (_is_comment(row) and len(names) > table.width):
            candidates.append(names)
    return max(
        candidates,
        key=lambda names: (any(map(is_known_name, names)), sum(map(bool, names))),
        default=[],
    )


def _is_comment(row: Row) -> bool:
    first: str = row.cells[0]
    return first == "#" or first.startswith("# ")


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _not_utf8(path: Path) -> DataError:
    return DataError(f"{path} is not UTF-8 text; save it as that")
