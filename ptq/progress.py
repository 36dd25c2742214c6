"""Lets long work say how far it is. Nothing is shown unless a listener is set."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]
"""Takes the name of a stage, the steps done and the steps in all."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(stage: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(stage, done, total)


def tracked(
    stage: str, items: Collection[Item], costs: Sequence[int] | None = None
) -> Iterator[Item]:
    """Yields the items. `costs` has the steps that each takes; by default, one."""
    done, total = 0, len(items) if costs is None else sum(costs)
    for item, cost in zip(items, repeat(1) if costs is None else costs, strict=False):
        announce(stage, done, total)
        yield item
        done += cost
    announce(stage, total, total)


def as_part(number: int, parts: int) -> AbstractContextManager[None]:
    """What is announced inside counts as one of several equal parts of its stage."""
    if (listener := _listener.get()) is None:
        return listening(None)
    return listening(
        lambda stage, done, total: listener(stage, number * total + done, parts * total)
    )
