"""Finds the files in and below a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ptq.errors import DataError
from ptq.files import PathLike

_SYSTEM_FILES = ("__macosx", "desktop.ini", "thumbs.db")
_LABEL_FILE = re.compile(r"(labels?|classes)\.(csv|jsonl?|np[yz]|tsv|txt)", re.IGNORECASE)


def is_folder(path: PathLike) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises where access is denied.


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise DataError(f"cannot read {str(path)[:300]}: {cause}; check the path") from None


def files_below(folder: Path, parents: tuple[Path, ...] = ()) -> list[Path]:
    """The visible files, also through links; `2.npy` comes before `10.npy`."""
    if (real := folder.resolve()) in parents:  # A link leads back to where the search has been.
        return []
    with reading_file(folder):
        names = [path.name for path in folder.iterdir()]
    found = []
    for name in sorted(names, key=lambda name: (natural_key(name), name)):
        if not name.startswith(".") and name.lower() not in _SYSTEM_FILES:
            path = folder / name
            found += files_below(path, (*parents, real)) if is_folder(path) else [path]
    return found


def sample_files(paths: Collection[Path], suffixes: Collection[str]) -> list[Path]:
    """The paths with these suffixes, except for such as `labels.csv`."""
    named = (path for path in paths if path.suffix.lower() in suffixes)
    return [path for path in named if len(paths) == 1 or not _LABEL_FILE.fullmatch(path.name)]


def natural_key(name: str) -> list[str | int]:
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", name))]
