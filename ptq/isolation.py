"""Runs work in a child process, because a runtime may abort instead of raising an error.

`multiprocessing` would either fork, which is unsafe beside threads, or import the user's script
again. A child that finished its work waits for more, since starting one takes longer than most
work on a small model.
"""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ptq.errors import Error
from ptq.files import child_scratch, using_pipe
from ptq.text import printable
from ptq.threads import QUIET_BLAS

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

_SERVE = "from ptq.isolation import serve; serve()"
_KILLED = -9
"""The status of a process that the system ended to get its memory."""
_idle: dict[int, list[_Child]] = defaultdict(list)
"""Idle children, by the id of their parent, so that a fork of this process starts its own."""


class RuntimeFailure(Error):
    """A runtime refused a model or died on it. The message is the runtime's reason."""


class OutOfMemory(Error):
    @classmethod
    def of(cls, detail: str) -> OutOfMemory:
        return cls(
            f"out of memory{f' ({detail})' if detail else ''}; use fewer --jobs, smaller samples "
            "or a machine with more memory"
        )


def isolated(
    work: Callable[Arguments, Iterable[Item]], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Generator[Item, None, None]:
    """Yields what `work` yields in a child process. It, its arguments and its items are pickled."""
    child, is_done = _idle_child() or _Child(), False
    try:
        child.send((work, args, kwargs))
        while (message := child.receive())[0] == "item":
            yield message[1]
        if isinstance(error := message[1], RuntimeFailure):
            raise RuntimeFailure(child.with_log(str(error)))
        if error:
            raise error
        is_done = True
    finally:
        if is_done:
            _idle[os.getpid()].append(child)
        else:
            child.close()


def start_ahead(count: int, *modules: str) -> None:
    """Lets children start up and import modules while this process is busy with something else."""
    idle = _idle[os.getpid()]
    idle += [_Child(*modules) for _ in range(count - len(idle))]


def _import_path() -> list[str]:
    return [str(folder) for folder in sys.path if folder]


def _idle_child() -> _Child | None:
    with suppress(IndexError):
        while not (child := _idle[os.getpid()].pop()).is_alive():
            child.close()
        return child
    return None


@atexit.register
def _close_idle() -> None:
    for child in _idle.pop(os.getpid(), []):
        child.close()


class _Child:
    def __init__(self, *modules: str) -> None:
        self._resources = ExitStack()
        self._log = self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        scratch = self._resources.enter_context(child_scratch())
        folders = map(os.path.abspath, _import_path())
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=os.sep,
            env=QUIET_BLAS | os.environ | scratch | {"PYTHONPATH": os.pathsep.join(folders)},
        )
        self._process = self._resources.enter_context(process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, job: object) -> None:
        assert self._process.stdin is not None
        self._log.seek(0)  # The child shares this position, and would write on after a gap.
        self._log.truncate()
        with suppress(BrokenPipeError), using_pipe():  # `receive` finds out why it died.
            # The path comes first, since the job may name modules that were added to it.
            for part in ((Path.cwd(), _import_path()), job):
                pickle.dump(part, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout is not None
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
        if status == _KILLED:
            return "end", OutOfMemory.of("it seems so, since a child process was killed")
        code = f"{status:#x}" if status > 255 else status  # Windows' own statuses are known in hex.
        how = signal.strsignal(-status) if status < 0 else f"exit status {code}"
        return "end", RuntimeFailure(f"the runtime died ({how})")

    def with_log(self, reason: str) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        said = [line for line in lines if line.strip() and not line.startswith("INFO:")][-3:]
        return printable(" ".join("; ".join([reason.strip(), *said]).split()))[:1000]

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), using_pipe():
            self._resources.close()


def serve() -> None:
    # Runtimes print to the standard output, so the messages get a descriptor of their own.
    jobs, channel = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.

    for module in sys.argv[1:]:
        import_module(module)
    gc.freeze()  # Collecting after each job then looks at far less.
    modules = len(sys.modules)

    def send(kind: str, content: object = None) -> None:
        with using_pipe():
            pickle.dump((kind, content), channel, pickle.HIGHEST_PROTOCOL)
            channel.flush()

    def do_one() -> None:
        folder, sys.path[:] = pickle.load(jobs)
        os.chdir(folder)
        work, args, kwargs = pickle.load(jobs)
        for item in work(*args, **kwargs):
            send("item", item)

    # It ends when the parent closes a pipe, or is gone.
    with suppress(BrokenPipeError):
        try:
            while jobs.peek(1):
                do_one()
                os.chdir(os.sep)  # Windows deletes no folder that a process is in.
                # A graph is full of cycles, and its file stays mapped until they are collected.
                gc.collect()
                if modules != (modules := len(sys.modules)):
                    gc.freeze()
                send("end")
        except Exception as error:
            send("end", _explained(error))
    os._exit(0)


def _explained(error: Exception) -> Error:
    """The error for the parent to raise, with the child's traceback as a note."""
    if isinstance(error, Error):
        explained = error
    elif isinstance(error, MemoryError):
        explained = OutOfMemory.of(str(error))
    else:
        place = traceback.extract_tb(error.__traceback__)[-1]
        explained = Error(
            printable(f"{error!r} at {place.filename}:{place.lineno}, in a child process; ")
            + "this is a fault in ptq or a plug-in, so please report it"
        )
    if cause := error.__cause__ if explained is error else error:
        explained.add_note("".join(traceback.format_exception(cause)))
    return explained
