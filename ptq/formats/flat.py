"""Reads and builds flatbuffer tables from a description of their fields.

The generated classes of the schema take ten times as long for each table, which decides the
running time on graphs with many operators. They serve for the rare tables only.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import compress
from operator import ne
from typing import Any

import numpy as np

from ptq.graph.forms import Array

OFFSET = "offset"
_UINT32 = struct.Struct("<I")
_INT32 = struct.Struct("<i")
_Packing = tuple[struct.Struct, list[str], list[tuple[str, int]]]
"""All fields of a table, their names, and the places of those that are offsets."""


@lru_cache(64)
def _ints(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}i")


class Layout:
    """A table's fields in slot order: OFFSET, a struct code, or a struct code and a default."""

    def __init__(self, table: str, /, **fields: str | tuple[str, int]) -> None:
        self.table = table
        self.codes = {name: k[0] if isinstance(k, tuple) else k for name, k in fields.items()}
        self.formats = {name: "I" if code == OFFSET else code for name, code in self.codes.items()}
        self.defaults = {name: k[1] if isinstance(k, tuple) else 0 for name, k in fields.items()}


class Parser:
    """Positions are counted from the start; 0 means absent. Bad ones raise struct.error."""

    def __init__(self, data: memoryview | bytes) -> None:
        self.data = data
        self.unknown_tables: set[str] = set()
        self._plans: dict[tuple[int, Layout], _Packing] = {}

    def root(self) -> int:
        return int(_UINT32.unpack_from(self.data)[0])

    def table(self, position: int, layout: Layout) -> dict[str, Any]:
        """Scalars by value, and the positions that offsets point at."""
        vtable = position - _INT32.unpack_from(self.data, position)[0]
        if (plan := self._plans.get((vtable, layout))) is None:
            plan = self._plans[vtable, layout] = self._plan(position, layout)
        packer, names, offsets = plan
        fields = layout.defaults.copy()
        fields.update(zip(names, packer.unpack_from(self.data, position), strict=True))
        for name, at in offsets:
            fields[name] += position + at
        return fields

    def _plan(self, position: int, layout: Layout) -> _Packing:
        slots = self.slots(position, layout.table, len(layout.codes))
        places = sorted((at, name) for name, at in zip(layout.codes, slots, strict=False) if at)
        formats = "<"
        for at, name in places:
            # Fields that overlap make the gap negative, which struct refuses.
            formats += f"{at - struct.calcsize(formats)}x{layout.formats[name]}"
        offsets = [(name, at) for at, name in places if layout.codes[name] == OFFSET]
        return struct.Struct(formats), [name for _, name in places], offsets

    def slots(self, position: int, table: str, known: int) -> tuple[int, ...]:
        """Where a table keeps each field. Notes the table if it has more than `known` fields."""
        vtable = position - _INT32.unpack_from(self.data, position)[0]
        if vtable < 0:
            raise struct.error("a table starts before the file")
        count = struct.unpack_from("<H", self.data, vtable)[0] // 2 - 2
        offsets = struct.unpack_from(f"<{count}H", self.data, vtable + 4)
        if any(offsets[known:]):
            self.unknown_tables.add(table)
        return offsets

    def inline_bytes(self, position: int) -> bytes:
        """A table's vtable and fields, without what they point at."""
        vtable = position - _INT32.unpack_from(self.data, position)[0]
        vtable_bytes, table_bytes = struct.unpack_from("<HH", self.data, vtable)
        fields = self.data[position + 4 : position + table_bytes]
        return b"".join((self.data[vtable : vtable + vtable_bytes], fields))

    def length(self, position: int, item_bytes: int = 1) -> int:
        count: int = _UINT32.unpack_from(self.data, position)[0] if position else 0
        if position + 4 + count * item_bytes > len(self.data):
            raise struct.error("a vector ends after the file")
        return count

    def ints(self, position: int) -> tuple[int, ...]:
        count = _UINT32.unpack_from(self.data, position)[0] if position else 0
        return _ints(count).unpack_from(self.data, position + 4)

    def array(self, position: int, dtype: type[np.generic]) -> Array:
        count = self.length(position, np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, count, position + 4)

    def raw(self, position: int) -> bytes:
        return bytes(self.data[position + 4 : position + 4 + self.length(position)])

    def text(self, position: int) -> str:
        return self.raw(position).decode(errors="replace")

    def positions(self, position: int) -> Iterator[int]:
        """Where the tables of a vector are."""
        offsets = struct.unpack_from(f"<{self.length(position, 4)}I", self.data, position + 4)
        return (position + 4 * i + offset for i, offset in enumerate(offsets, 1))


class Builder:
    """Builds from the end towards the start, and refers to things by their distance from the end.

    So a negative reference points past the end, at bytes that the caller appends.
    """

    ALIGNMENT = 16

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0
        self._plans: dict[tuple[object, ...], tuple[_Packing, int, int]] = {}

    def _start(self, nbytes: int, alignment: int, skew: int = 0) -> int:
        """The reference of the next `nbytes`, placed so that their byte `skew` is aligned."""
        return self._size + nbytes + -(self._size + nbytes - skew) % alignment

    def _put(self, raw: bytes, alignment: int = 4, skew: int = 0) -> int:
        if gap := (skew - self._size - len(raw)) % alignment:
            raw += bytes(gap)
        self._parts.append(raw)
        self._size += len(raw)
        return self._size

    def raw(self, content: bytes, count: int | None = None, alignment: int = 4) -> int:
        raw = _UINT32.pack(len(content) if count is None else count) + content
        return self._put(raw, alignment, skew=4)

    def text(self, text: str) -> int:
        encoded = text.encode()
        return self.raw(encoded + b"\0", len(encoded))

    def ints(self, values: Sequence[int]) -> int:
        return self._put(_ints(len(values) + 1).pack(len(values), *values))

    def array(self, values: Array) -> int:
        return self.raw(values.tobytes(), values.size, max(4, values.itemsize))

    def references(self, targets: Sequence[int]) -> int:
        start = self._start(4 + 4 * len(targets), 4)
        return self.ints([start - 4 * i - target for i, target in enumerate(targets, 1)])

    def embedded(self, flatbuffer: bytes) -> int:
        """Takes in another flatbuffer, and refers to its root table."""
        start = self._put(flatbuffer, 8)
        return int(start - _UINT32.unpack_from(flatbuffer)[0])

    def table(self, layout: Layout, /, **given: int) -> int:
        """Fields that hold their default, which for a reference is 0, are left out."""
        fields = layout.defaults | given
        key = layout, *map(ne, fields.values(), layout.defaults.values())
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(layout, list(compress(fields, key[1:])))
        (packer, names, offsets), alignment, vtable = plan
        start = self._start(packer.size, alignment, skew=4)
        for name, at in offsets:
            fields[name] = start - at - fields[name]
        raw = packer.pack(vtable - start, *map(fields.__getitem__, names))
        return self._put(raw, alignment, skew=4)

    def _plan(self, layout: Layout, present: list[str]) -> tuple[_Packing, int, int]:
        """The packing, its alignment, and the reference of its vtable."""
        # Widest first, so that every field is aligned without padding.
        names = sorted(present, key=lambda name: -struct.calcsize(layout.formats[name]))
        formats, places = "<i", {}
        for name in names:
            places[name] = struct.calcsize(formats)
            formats += layout.formats[name]
        slots = [places.get(name, 0) for name in layout.codes]
        while slots and not slots[-1]:
            slots.pop()
        packer = struct.Struct(formats)
        vtable = struct.pack(f"<{len(slots) + 2}H", 2 * len(slots) + 4, packer.size, *slots)
        offsets = [(name, places[name]) for name in names if layout.codes[name] == OFFSET]
        return (packer, names, offsets), 8 if "Q" in formats else 4, self._put(vtable, 2)

    def finish(self, root: int, identifier: bytes) -> bytes:
        start = self._start(8, self.ALIGNMENT)
        self._put(_UINT32.pack(start - root) + identifier, self.ALIGNMENT)
        return b"".join(reversed(self._parts))
