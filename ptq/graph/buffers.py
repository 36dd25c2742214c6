"""The bytes of constants: views of a mapped file, or made on demand, a piece at a time."""

from __future__ import annotations

import mmap
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ptq.files import Scratch
from ptq.graph.forms import Array
from ptq.threads import CORES

Result = TypeVar("Result")

PIECE_BYTES = 4 << 20
"""The size of one piece of work: small enough for the CPU's cache, large enough for a thread."""
SMALL_BYTES = 1 << 16
"""Below this, a thread or a system call costs more than it saves."""
_SPILLED_BYTES = 1 << 18
_THREADS = min(CORES, 8)
"""More threads would only wait for memory, or for the file."""
_AHEAD = 2 * _THREADS + 4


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

    def will_read(self, start: int, nbytes: int) -> None:  # noqa: B027
        """Announces work on a part of what `read` gave, so that memory can be kept in bounds."""


class MappedFile(mmap.mmap):
    """A mapped file that releases its pages now and then, which keeps resident memory low."""

    _BLOCK_BYTES = 1 << 21
    """Reading one byte can map this much."""
    _HELD_BYTES = 32 << 20
    _held = 0
    _last_block = -1

    def will_read(self, start: int, nbytes: int) -> None:
        if self._held > self._HELD_BYTES and hasattr(self, "madvise"):
            self._held = 0
            self.madvise(mmap.MADV_DONTNEED)
        block = start // self._BLOCK_BYTES
        self._held += nbytes + self._BLOCK_BYTES * (block != self._last_block)
        self._last_block = block


class Stored(Buffer):
    """A stretch of a mapped file, or of bytes in memory."""

    __slots__ = ("_source", "_start")

    def __init__(self, source: MappedFile | bytes, start: int = 0, nbytes: int | None = None):
        self._source, self._start = source, start
        self.nbytes = len(source) if nbytes is None else nbytes

    @classmethod
    def mapped(cls, path: Path, start: int = 0, nbytes: int | None = None) -> Stored:
        """Maps a part of a file or, without `nbytes`, all from `start` on."""
        with path.open("rb") as file:
            nbytes = os.fstat(file.fileno()).st_size - start if nbytes is None else nbytes
            if not nbytes:
                return cls(b"")
            # A mapping starts at a multiple of 64 KiB on Windows, and of the page size elsewhere.
            lead = start % mmap.ALLOCATIONGRANULARITY
            access, offset = mmap.ACCESS_READ, start - lead
            source = MappedFile(file.fileno(), lead + nbytes, access=access, offset=offset)
        return cls(source, lead, nbytes)

    def part(self, start: int, nbytes: int) -> Stored:
        return Stored(self._source, self._start + start, nbytes)

    def memory(self) -> memoryview:
        """The bytes, for a reader that looks at few of them."""
        return memoryview(self._source)[self._start : self._start + self.nbytes]

    def read(self) -> Array:
        return self._view(0, self.nbytes)

    def pieces(self) -> Iterator[Piece[Array]]:
        for start in range(0, self.nbytes, PIECE_BYTES):
            yield Piece(0, partial(self._view, start, min(PIECE_BYTES, self.nbytes - start)))

    def will_read(self, start: int, nbytes: int) -> None:
        if isinstance(self._source, MappedFile):
            self._source.will_read(self._start + start, nbytes)

    def _view(self, start: int, nbytes: int) -> Array:
        self.will_read(start, nbytes)
        return np.frombuffer(self._source, np.uint8, nbytes, self._start + start)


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


class Spilled(Buffer):
    """Bytes in a temporary file. They take memory only while an array of them is in use."""

    __slots__ = ("_scratch",)

    def __init__(self, source: Buffer) -> None:
        self._scratch, self.nbytes = Scratch(), source.nbytes
        with (self._scratch.path / "bytes").open("wb") as file:
            for raw in results(source.pieces()):
                file.write(np.ascontiguousarray(raw).data)

    def read(self) -> Array:
        return self._mapped().read()

    def pieces(self) -> Iterator[Piece[Array]]:
        return self._mapped().pieces()

    def _mapped(self) -> Stored:
        return Stored.mapped(self._scratch.path / "bytes")


def spilled(raw: Array | Buffer) -> Buffer:
    """Keeps bytes that were costly to make; large ones in a temporary file instead of memory."""
    source = raw if isinstance(raw, Buffer) else Computed.whole(raw.nbytes, raw.ravel)
    if source.nbytes >= _SPILLED_BYTES:
        return Spilled(source)
    return Stored(b"".join(piece.tobytes() for piece in results(source.pieces())))


def results(pieces: Iterable[Piece[Result]]) -> Iterator[Result]:
    """Does the work on all cores, a few pieces ahead, and yields the results in order."""
    ahead: deque[Callable[[], Result]] = deque()
    for nbytes, work in pieces:
        ahead.append(work if nbytes < SMALL_BYTES else _threads(os.getpid()).submit(work).result)
        if len(ahead) > _AHEAD:
            yield ahead.popleft()()
    while ahead:
        yield ahead.popleft()()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because threads do not survive a fork."""
    # Once it has freed a block this large, glibc keeps smaller ones instead of mapping each anew.
    np.empty(2 * PIECE_BYTES, np.uint8)
    return ThreadPoolExecutor(_THREADS)
