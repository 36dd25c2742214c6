"""The bytes of constants: views of a mapped file, or made on demand, a piece at a time."""

from __future__ import annotations

import mmap
import os
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ptq.graph.dtypes import Array
from ptq.threads import CORES

Result = TypeVar("Result")

PIECE_BYTES = 1 << 20
"""A piece stays in the processor's cache while it is worked on."""
SMALL_BYTES = 1 << 16
"""Below this, a thread or a system call costs more than it saves."""


class Piece(NamedTuple, Generic[Result]):
    """Work on about `nbytes` of a constant, which any thread may do."""

    nbytes: int
    work: Callable[[], Result]


class Buffer(ABC):
    """Tensors that hold the same Buffer object share their bytes in the file."""

    __slots__ = ("nbytes",)
    nbytes: int

    @abstractmethod
    def pieces(self) -> Iterable[Piece[Array]]:
        """Consecutive stretches of the bytes."""

    def read(self) -> Array:
        return np.concatenate([np.empty(0, np.uint8), *results(self.pieces())])

    def release(self, start: int = 0, stop: int | None = None) -> None:  # noqa: B027
        """Gives back the memory of bytes that were read. They can still be read again."""


class Stored(Buffer):
    """A stretch of a mapped file, or of bytes in memory."""

    __slots__ = ("_source", "_start")

    def __init__(self, source: mmap.mmap | bytes, start: int = 0, nbytes: int | None = None):
        self._source, self._start = source, start
        self.nbytes = len(source) if nbytes is None else nbytes

    def read(self) -> Array:
        return np.frombuffer(self._source, np.uint8, self.nbytes, self._start)

    def pieces(self) -> Iterator[Piece[Array]]:
        for start in range(0, self.nbytes, PIECE_BYTES):
            yield Piece(min(PIECE_BYTES, self.nbytes - start), partial(self._copy, start))

    def _copy(self, start: int) -> Array:
        piece = self.read()[start : start + PIECE_BYTES].copy()
        self.release(start, start + piece.size)
        return piece

    def release(self, start: int = 0, stop: int | None = None) -> None:
        length = (self.nbytes if stop is None else stop) - start
        if length >= SMALL_BYTES and hasattr(self._source, "madvise"):
            skew = (self._start + start) % mmap.PAGESIZE
            self._source.madvise(mmap.MADV_DONTNEED, self._start + start - skew, length + skew)


class Computed(Buffer):
    """Bytes that are made each time that they are read, so they take no memory in between."""

    __slots__ = ("_pieces",)

    def __init__(self, nbytes: int, pieces: Callable[[], Iterable[Piece[Array]]]) -> None:
        self.nbytes, self._pieces = nbytes, pieces

    @classmethod
    def whole(cls, nbytes: int, make: Callable[[], Array]) -> Computed:
        return cls(nbytes, lambda: [Piece(0, make)])

    def pieces(self) -> Iterable[Piece[Array]]:
        return self._pieces()


def spilled(raw: Array) -> Stored:
    """Keeps bytes that were costly to make; large ones in a temporary file instead of memory."""
    if raw.nbytes < 4 * PIECE_BYTES:
        return Stored(raw.tobytes())
    with tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(raw).data)
        file.flush()
        return Stored(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def results(pieces: Iterable[Piece[Result]]) -> Iterator[Result]:
    """Does the work on all cores, a few pieces ahead, and yields the results in order."""
    ahead: deque[Future[Result]] = deque()
    for piece in pieces:
        is_small = piece.nbytes < SMALL_BYTES
        while len(ahead) > (0 if is_small else 4 * CORES):
            yield ahead.popleft().result()
        if is_small:
            yield piece.work()
        else:
            ahead.append(_threads(os.getpid()).submit(piece.work))
    while ahead:
        yield ahead.popleft().result()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(CORES)
