"""Reads .npy and .npz files a row at a time, and never their pickles."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ptq.data.folders import reading_file
from ptq.errors import DataError
from ptq.files import ARCHIVE_ERRORS
from ptq.graph import Array

ARRAY_SUFFIXES = (".npy", ".npz")
_OTHER_TABLES = (".arrow", ".numbers", ".ods", ".parquet", ".xls", ".xlsx")
PASS_BYTES = 1 << 25
"""How much of a Fortran-order array is gathered in one pass over its file."""
_CHUNK_BYTES = 1 << 20


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]


def open_arrays(path: Path) -> FileArray | dict[str, FileArray]:
    """The array of an .npy file, or those of an .npz file by key. None is read yet."""
    if path.suffix.lower() in _OTHER_TABLES:
        raise DataError(f"ptq does not read {path.suffix} files; save {path} as CSV")
    with _reading(path):
        with path.open("rb") as file:
            start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            return FileArray(path)
        if not start.startswith(b"PK"):
            raise DataError(
                f"{path} is {'not a numpy file' if start else 'empty'}; "
                "write it with numpy.save or numpy.savez, or name a table .csv or .jsonl"
            )
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): FileArray(path, name) for name in archive.namelist()}


class FileArray:
    """An array that stays in its file, or in a member of its archive."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member

    @cached_property
    def shape(self) -> tuple[int, ...]:
        with self._opened() as (_, header):
            return header.shape

    def whole(self) -> Array:
        with self._opened() as (file, header):
            return _read(file, header.dtype, header.shape, header.is_fortran)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        with self._opened() as (file, header):
            if header.is_fortran:
                yield from _scattered_rows(file, header)
            else:
                for _ in range(len(self)):
                    yield _read(file, header.dtype, header.shape[1:])

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], _Header]]:
        with _reading(self._path):
            if self._member is None:
                with self._path.open("rb") as file:
                    yield file, self._header(file, self._path.stat().st_size)
            else:
                with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                    yield member, self._header(member, archive.getinfo(self._member).file_size)

    def _header(self, file: IO[bytes], file_size: int) -> _Header:
        is_short = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        header = _Header(*read(file))
        if header.dtype.hasobject:
            raise DataError(
                f"{self._path} holds pickled objects, which are never loaded; save arrays of "
                "numbers, one file for each sample if their shapes differ"
            )
        if not all(0 <= size < 1 << 31 for size in header.shape):
            raise ValueError(f"its shape is {list(header.shape)}")
        claimed, held = prod(header.shape) * header.dtype.itemsize, file_size - file.tell()
        if claimed > held:
            raise ValueError(f"its header claims {claimed:,} bytes, and {held:,} follow")
        return header


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with reading_file(path):
            yield
    except DataError:
        raise
    except (*ARCHIVE_ERRORS, SyntaxError, TokenError, TypeError) as error:  # Also numpy's parser.
        cause = "its archive is incomplete" if "not a zip" in str(error) else str(error)[:200]
        raise DataError(f"{path} is truncated or damaged: {cause}; save it again") from None


def _read(
    file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], is_fortran: bool = False
) -> Array:
    values = np.frombuffer(file.read(prod(shape) * dtype.itemsize), dtype, prod(shape))
    return values.reshape(shape, order="F" if is_fortran else "C")


def _scattered_rows(file: IO[bytes], header: _Header) -> Iterator[Array]:
    """In Fortran order the file holds the first value of every row, then the second, and so on."""
    (count, *row_shape), _, dtype = header
    origin, row_size = file.tell(), prod(row_shape)
    rows_per_pass = 1 + PASS_BYTES // (1 + row_size * dtype.itemsize)
    lines_per_chunk = 1 + _CHUNK_BYTES // (1 + count * dtype.itemsize)
    for first in range(0, count, rows_per_pass):
        file.seek(origin)
        rows = np.empty((min(rows_per_pass, count - first), row_size), dtype)
        for line in range(0, row_size, lines_per_chunk):
            chunk = _read(file, dtype, (min(lines_per_chunk, row_size - line), count))
            rows[:, line : line + len(chunk)] = chunk[:, first : first + len(rows)].T
        yield from (row.reshape(row_shape, order="F") for row in rows)
