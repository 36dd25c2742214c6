"""Results go to the standard output; progress, warnings and errors to the standard error."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import ceil
from typing import TYPE_CHECKING

import click

from ptq.files import using_pipe
from ptq.progress import listening
from ptq.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.progress import Progress

QUIET_SECONDS = 0.5
"""Work that is done sooner shows no progress."""
LOG_SECONDS = 5
"""Between two lines of progress, where they go to a file or a pipe."""
_LEAST_SHARE = 0.01
"""How much of a stage must be done to tell how long the rest takes."""


def print_result(text: str, end: str = "\n") -> None:
    with using_pipe():
        click.echo(text + end, nl=False)


def show(result: BaseModel, as_json: bool, warnings: Iterable[str] = ()) -> None:
    print_result(result.model_dump_json(indent=2) if as_json else str(result))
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
        self._start = "", 0.0, 0.0
        """The stage, with the share that was done and the time when it was first seen."""

    def update(self, stage: str, done: int, total: int) -> None:
        if done >= total:
            self.clear()
            self._start = "", 0.0, 0.0
            return
        now, share = time.monotonic(), done / total
        if stage != self._start[0] or share < self._start[1]:
            self._start = stage, share, now
        if now < self._due:
            return
        gained, seconds = share - self._start[1], now - self._start[2]
        is_telling = gained >= _LEAST_SHARE and seconds >= LOG_SECONDS / 2
        left = f"about {_duration((1 - share) * seconds / gained)} left" if is_telling else ""
        if self._is_terminal:
            self._bar = bar = self._bar or _started_bar()
            bar.update(bar.task_ids[0], description=stage, completed=done, total=total, left=left)
        else:
            click.echo(f"{stage}: {100 * done // total}%{left and ', '}{left}", err=True)
            self._due = now + LOG_SECONDS

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _duration(seconds: float) -> str:
    if seconds < 55:
        return f"{5 * ceil(seconds / 5)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _started_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[left]}"
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", left="")
    bar.start()
    return bar
