"""Writes files so that they appear whole or not at all."""

import lzma
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ptq.errors import Error

PathLike = str | os.PathLike[str]

ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)
"""What reading a damaged zip archive raises."""


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuses an output path that cannot work, before any time is spent on its content."""
    path = Path(path)
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: the folder {path.parent} does not exist; create it")
    if path.exists() and not path.is_file():
        raise Error(f"cannot write {path}: it is not a regular file; choose another output path")
    for source in filter(None, inputs):
        if path.exists() and Path(source).exists() and path.samefile(source):
            raise Error(f"{path} is an input and would be replaced; choose another output path")


@contextmanager
def atomic_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is complete."""
    check_output(path, inputs)
    partial = Path(path).with_name(f".ptq-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


class Scratch:
    """A temporary folder that lasts as long as this object. Pickled copies do not own it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="ptq-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
