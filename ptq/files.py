"""Writes files so that they appear whole or not at all, and never in place of a user's own."""

import atexit
import errno
import gc
import lzma
import os
import re
import shutil
import stat
import struct
import subprocess
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ptq.errors import Error

PathLike = str | os.PathLike[str]

ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)
"""What reading a damaged zip archive raises."""

RECIPE_NOTICE = (
    "# Written by ptq, which may replace this file. Delete this line to keep your edits."
)
SOURCE_NOTICE = "// Written by `ptq export`. Export the model again instead of editing this file."
RECORDING_NOTICE = "Written by `ptq run`."
NODE_DATA_NAME = "ptq: own SNR in dB"

_START_BYTES = 1 << 16
_SCRATCH_PREFIX = "PTQ_SCRATCH_PREFIX"
_REMOVE_LATER = """
import os, shutil, sys, time
for _ in range(300):
    if not (left := list(filter(os.path.exists, sys.argv[1:]))):
        break
    time.sleep(0.1)
    for folder in left:
        shutil.rmtree(folder, ignore_errors=True)
"""
_in_use: set[Path] = set()
"""Temporary folders that are due to go. Windows deletes no file while it is mapped."""
_waiting: ContextVar[dict[Path, Path] | None] = ContextVar("waiting", default=None)
"""Within `all_or_none`: the complete temporary files, by the path that each will take."""


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def _archive_header(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive, archive.open("header.json") as member:
        return member.read(_START_BYTES)


def _archive_listing(path: Path) -> bytes:
    """A zip archive's comment, and then a line with the name of each member."""
    with zipfile.ZipFile(path) as archive:
        return b"\n".join([archive.comment, *map(str.encode, archive.namelist())])


class FileKind(NamedTuple):
    """A kind of output, and how to tell that an existing file is of that kind."""

    noun: str
    pattern: str
    """A regular expression, which matches the start of what `part` reads from such a file."""
    part: Callable[[Path], bytes] = _start

    def matches(self, path: Path) -> bool:
        try:
            return re.match(self.pattern.encode(), self.part(path), re.DOTALL) is not None
        except (KeyError, *ARCHIVE_ERRORS):
            return False


MODEL_FILE = FileKind("a .tflite model", r"...\x00TFL3")
BUNDLE_FILE = FileKind("a .litertlm bundle", r"LITERTLM...\x00")
# The version of the format, and then the tag of another field of ModelProto.
ONNX_FILE = FileKind("an ONNX model", r"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
STATISTICS_FILE = FileKind("a statistics file", r'\{"format": "ptq-statistics"', _archive_header)
TASK_FILE = FileKind("a .task archive", r".*(\.(tflite|task)(\n|$)|\nTF_LITE_)", _archive_listing)
RECORDING_FILE = FileKind("an output of `ptq run`", re.escape(RECORDING_NOTICE), _archive_listing)
SOURCE_FILE = FileKind("C++ that ptq wrote", re.escape(SOURCE_NOTICE))
# Earlier releases wrote no notice, but always the second of these lines.
RECIPE_FILE = FileKind(
    "a recipe that ptq wrote",
    rf"{re.escape(RECIPE_NOTICE)}|.*\nmin_snr: null  # The rules are final\.",
)
REPORT_FILE = FileKind(
    "a report that ptq wrote",
    r'<!doctype html>.*<link rel="icon" href="data:,">\s+<title>[^<]*: \w+ report</title>',
)
NODE_DATA_FILE = FileKind(
    "a report that ptq wrote", rf'\{{\s+"[^\n]*": \{{\s+"name": "{re.escape(NODE_DATA_NAME)}"'
)


def check_output(path: PathLike, kind: FileKind, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuses a path where a file of this kind cannot or must not be written.

    An existing file must be writable, none of the `inputs`, and empty or of the same kind.
    A symbolic link stands for the file that it leads to.
    """
    path = Path(path)
    with _writing(path):
        folder = _destination(path).parent
        if not folder.is_dir():
            missing = folder if path.is_symlink() else path.parent
            raise Error(f"cannot write {path}: the folder {missing} does not exist; create it")
        with suppress(FileNotFoundError):
            _check_replaceable(path, kind, inputs)
    try:
        # Only a trial also finds read-only mounts, quotas and access lists.
        (trial := _partial_in(folder)).touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        raise Error(
            f"cannot write {path}: no file can be made in its folder ({error.strerror}); "
            "make the folder writable, or choose another output path"
        ) from None


def _check_replaceable(path: Path, kind: FileKind, inputs: Iterable[PathLike | None]) -> None:
    status, elsewhere = path.stat(), "choose another output path"
    if not stat.S_ISREG(status.st_mode):
        raise Error(f"cannot write {path}: it is not a regular file; {elsewhere}")
    for source in filter(None, inputs):
        with suppress(OSError):
            if path.samefile(source):
                raise Error(f"{path} is an input and would be replaced; {elsewhere}")
    # Root has access to any file, so the mode is asked too.
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise Error(f"cannot write {path}: it is read-only; make it writable, or {elsewhere}")
    if status.st_size and not kind.matches(path):
        raise Error(f"{path} is not {kind.noun}, and would be replaced; remove it, or {elsewhere}")


@contextmanager
def atomic_output(
    path: PathLike, kind: FileKind, inputs: Iterable[PathLike | None] = ()
) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is complete, if `check_output` allows that.

    It gets the mode of the file that it replaces and, where that is permitted, its owner.
    """
    check_output(path, kind, inputs)
    destination = _destination(path)
    partial = _partial_in(destination.parent)
    with all_or_none(), _writing(path):
        waiting = _waiting.get()
        assert waiting is not None
        if waiting.setdefault(destination, partial) != partial:
            raise Error(f"{path} is the same file as another output; give each a file of its own")
        try:
            with partial.open("xb") as file:
                _copy_permissions(destination, partial)
                yield file
        except BaseException:  # Even if the caller goes on, half a file never takes the name.
            waiting.pop(destination).unlink(missing_ok=True)
            raise


@contextmanager
def all_or_none() -> Iterator[None]:
    """Each `atomic_output` within takes its name only at the end, once all are complete."""
    if _waiting.get() is not None:
        yield
        return
    waiting: dict[Path, Path] = {}
    token = _waiting.set(waiting)
    try:
        yield
        for destination, partial in waiting.items():
            with _writing(destination):
                _replace(destination, partial)
    finally:
        _waiting.reset(token)
        for partial in waiting.values():
            partial.unlink(missing_ok=True)


def _partial_in(folder: Path) -> Path:
    return folder / f".ptq-{os.urandom(6).hex()}.partial"


def _replace(destination: Path, partial: Path) -> None:
    try:
        partial.replace(destination)
    except PermissionError:
        # Windows replaces no mapped file, and a model that was read keeps it so until collected.
        gc.collect()
        partial.replace(destination)


def _destination(path: PathLike) -> Path:
    """Where symbolic links lead. Unlike `Path.resolve`, it does not raise on a loop of them."""
    return Path(os.path.realpath(path))


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # There is no old file, or the file system has no permissions.
        status = old.stat()
        new.chmod(stat.S_IMODE(status.st_mode))
        if hasattr(os, "chown"):
            os.chown(new, -1, status.st_gid)  # Any member may set the group; only root the owner.
            os.chown(new, status.st_uid, -1)


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def using_temporary_room() -> Iterator[None]:
    """Explains a failure to write temporary files."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot write temporary files in {tempfile.gettempdir()}: {error.strerror or error}; "
            "set TMPDIR to a folder with more room"
        ) from None


@contextmanager
def using_pipe() -> Iterator[None]:
    """Raises BrokenPipeError for a closed pipe, which Windows calls an invalid argument."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        raise


def relative_path(path: PathLike, folder: PathLike) -> str:
    """The path from `folder` to `path`, with forward slashes. It is absolute only across drives."""
    path = Path(path)
    try:
        way = os.path.relpath(path, folder)
        if _destination(Path(folder, way)) != _destination(path):  # `..` left a linked folder.
            way = os.path.relpath(_destination(path.parent) / path.name, _destination(folder))
    except ValueError:
        return path.absolute().as_posix()
    return Path(way).as_posix()


class Scratch:
    """A temporary folder that lasts as long as this object. Pickled copies do not own it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_scratch_prefix()))
        weakref.finalize(self, _remove, self.path)

    def put(self, name: str, content: bytes | memoryview) -> Path:
        """Writes a file into the folder, and returns its path."""
        with using_temporary_room():
            (self.path / name).write_bytes(content)
        return self.path / name


def _remove(*folders: Path) -> None:
    """Removes temporary folders, and tries again those that were in use before."""
    for folder in (*_in_use, *folders):
        shutil.rmtree(folder, ignore_errors=True)
        (_in_use.add if folder.exists() else _in_use.discard)(folder)


@atexit.register
def _remove_the_rest() -> None:
    """What stays mapped until this process ends is left to another, which waits for that."""
    if _in_use:
        gc.unfreeze()
        gc.collect()
        _remove()
    if _in_use:
        quiet = subprocess.DEVNULL
        command: list[PathLike] = [sys.executable, "-I", "-c", _REMOVE_LATER, *_in_use]
        with suppress(OSError):
            subprocess.Popen(
                command, stdin=quiet, stdout=quiet, stderr=quiet, cwd=tempfile.gettempdir()
            )


@contextmanager
def child_scratch() -> Iterator[dict[str, str]]:
    """Environment variables for a child process, which may be killed before it can clean up.

    They mark its `Scratch` folders, and those that are left at the end are removed.
    """
    prefix = f"{_scratch_prefix()}{os.urandom(6).hex()}-"
    try:
        yield {_SCRATCH_PREFIX: prefix}
    finally:
        _remove(*Path(tempfile.gettempdir()).glob(f"{prefix}*"))


def _scratch_prefix() -> str:
    return os.environ.get(_SCRATCH_PREFIX, "ptq-")
