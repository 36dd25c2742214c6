"""Runs work in a child process, because a runtime may abort instead of raising an error.

`multiprocessing` would either fork, which is unsafe beside threads, or import the user's script
again.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import IO, ParamSpec, TypeVar

from ptq.errors import Error
from ptq.text import printable

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

_SERVE = "from ptq.runtime.isolation import serve; serve()"


class RuntimeFailure(Error):
    """A runtime refused a model or died on it. The message is the runtime's reason."""


def isolated(
    work: Callable[Arguments, Iterable[Item]], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Generator[Item, None, None]:
    """Yields what `work` yields in a child process. It, its arguments and its items are pickled."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as log:
        pickle.dump((work, args, kwargs), job)
        job.seek(0)
        command = [sys.executable, "-P", "-c", _SERVE]
        with subprocess.Popen(
            command, stdin=job, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child:
            assert child.stdout is not None
            try:
                while (message := pickle.load(child.stdout))[0] == "item":
                    yield message[1]
            except (EOFError, pickle.UnpicklingError):
                message = "failed", _ending(child.wait())
            finally:
                child.kill()
        if message[0] == "error":
            raise message[1]
        if message[0] == "failed":
            raise RuntimeFailure(_with_log(message[1], log))


def serve() -> None:
    # Runtimes print to the standard output, so the messages get a descriptor of their own.
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(kind: str, content: object = None) -> None:
        pickle.dump((kind, content), channel, pickle.HIGHEST_PROTOCOL)
        channel.flush()

    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            work, args, kwargs = pickle.load(sys.stdin.buffer)
            for item in work(*args, **kwargs):
                send("item", item)
            send("done")
        except Error as error:
            send("error", error)
        except Exception as error:
            send("failed", str(error) or type(error).__name__)
    os._exit(0)


def _ending(status: int) -> str:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"the runtime died ({how})"


def _with_log(reason: str, log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()
    said = [line for line in lines if line.strip() and not line.startswith("INFO:")][-3:]
    return printable(" ".join("; ".join([reason.strip(), *said]).split()))
