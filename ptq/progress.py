"""Lets long work say how far it is. Nothing is shown unless a listener is set."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


def tracked(stage: str, items: Collection[Item]) -> Iterator[Item]:
    for done, item in enumerate(items):
        announce(stage, done, len(items))
        yield item
    announce(stage, len(items), len(items))
