"""Runs the function that `FILE.py:FUNCTION` names."""

from __future__ import annotations

import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from ptq.errors import DataError, Error, suggestion
from ptq.text import printable

_SCRIPT_AND_FUNCTION = re.compile(r"(.+\.py):([^:/\\]*)", re.DOTALL)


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
