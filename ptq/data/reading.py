"""What the reader of each form of data yields, and what it tells the user."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ptq.data.feeding import Feeds
from ptq.text import counted, listed, printable

_log = logging.getLogger(__name__)


class Example(NamedTuple):
    """One sample, before it is checked against the model."""

    feeds: Feeds
    what: str
    """What a message calls it."""
    label: Any = None
    file: Path | None = None


class Remarks:
    """Collects what became of the data, so that nothing is left out in silence."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._counts: Counter[tuple[str, str]] = Counter()
        self._notes: set[str] = set()

    def note(self, text: str) -> None:
        """Tells the user how a file is understood, once for all files."""
        if text not in self._notes:
            self._notes.add(text)
            _log.warning(printable(text))

    def count(self, count: int, noun: str, fate: str) -> None:
        """Adds to a figure of the summary, such as `3 recordings padded with silence`."""
        if count:
            self._counts[noun, fate] += count

    def leave_out(self, paths: Collection[Path]) -> None:
        if paths:
            self.count(len(paths), "other file", "left out")
            self.note(f"These files are not read as samples: {listed(p.name for p in paths)}.")

    def __str__(self) -> str:
        counts = (f"{counted(count, noun)} {fate}" for (noun, fate), count in self._counts.items())
        return printable("; ".join([self.source, *counts]))
