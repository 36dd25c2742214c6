"""Results go to the standard output; progress, warnings and errors to the standard error."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from ptq.progress import listening
from ptq.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.progress import Progress

QUIET_SECONDS = 0.5
"""Work that is done sooner shows no progress."""
LOG_SECONDS = 5
"""Between two lines of progress, where they go to a file or a pipe."""


def show(result: BaseModel, as_json: bool, warnings: Iterable[str] = ()) -> None:
    click.echo(result.model_dump_json(indent=2) if as_json else str(result))
    for warning in warnings:
        complain("Warning", warning)


def complain(kind: str, message: str) -> None:
    click.echo("\n".join(map(printable, f"{kind}: {message}".split("\n"))), err=True)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Shows progress, and the notes that ptq logs, on the standard error."""
    display, log, notes = _Display(), logging.getLogger("ptq"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        with listening(display.update):
            yield
    finally:
        display.clear()
        log.removeHandler(notes)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("Note", record.getMessage())


class _Display:
    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (QUIET_SECONDS if self._is_terminal else LOG_SECONDS / 2)
        self._bar: Progress | None = None

    def update(self, stage: str, done: int, total: int) -> None:
        if done >= total:
            self.clear()
        elif (now := time.monotonic()) < self._due:
            return
        elif self._is_terminal:
            self._bar = self._bar or _started_bar()
            self._bar.update(self._bar.task_ids[0], description=stage, completed=done, total=total)
        else:
            click.echo(f"{stage}: {100 * done // total}%", err=True)
            self._due = now + LOG_SECONDS

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _started_bar() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("")
    bar.start()
    return bar
