"""Reads and builds flatbuffer tables from a description of their fields.

The generated classes of the schema take ten times as long for each table, which decides the
running time on graphs with many operators. They serve for the rare tables only.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ptq.graph.buffers import MappedFile
from ptq.graph.dtypes import Array

OFFSET = "offset"
_UINT32 = struct.Struct("<I")
_INT32 = struct.Struct("<i")


class Layout:
    """A table's fields in slot order: OFFSET, a struct code, or a struct code and a default."""

    def __init__(self, table: str, /, **fields: str | tuple[str, int]) -> None:
        self.table = table
        self.codes = {name: k[0] if isinstance(k, tuple) else k for name, k in fields.items()}
        self.defaults = {name: k[1] if isinstance(k, tuple) else 0 for name, k in fields.items()}


class Parser:
    """Positions are counted from the start; 0 means absent. Bad ones raise struct.error."""

    def __init__(self, data: MappedFile | bytes) -> None:
        self.data = data
        self.unknown_tables: set[str] = set()
        self._plans: dict[tuple[int, Layout], list[tuple[str, int, Any, bool]]] = {}

    def root(self) -> int:
        return int(_UINT32.unpack_from(self.data)[0])

    def table(self, position: int, layout: Layout) -> dict[str, Any]:
        """Scalars by value, and the positions that offsets point at."""
        data = self.data
        vtable = position - _INT32.unpack_from(data, position)[0]
        if (plan := self._plans.get((vtable, layout))) is None:
            offsets = self.slots(position, layout.table, len(layout.codes))
            plan = self._plans[vtable, layout] = [
                (name, at, struct.Struct("<I" if code == OFFSET else f"<{code}"), code == OFFSET)
                for (name, code), at in zip(layout.codes.items(), offsets, strict=False)
                if at
            ]
        fields = layout.defaults.copy()
        for name, at, scalar, is_offset in plan:
            value = scalar.unpack_from(data, position + at)[0]
            fields[name] = position + at + value if is_offset else value
        return fields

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
        return (
            self.data[vtable : vtable + vtable_bytes]
            + self.data[position + 4 : position + table_bytes]
        )

    def length(self, position: int, item_bytes: int = 1) -> int:
        count: int = _UINT32.unpack_from(self.data, position)[0] if position else 0
        if position + 4 + count * item_bytes > len(self.data):
            raise struct.error("a vector ends after the file")
        return count

    def ints(self, position: int) -> tuple[int, ...]:
        return struct.unpack_from(f"<{self.length(position, 4)}i", self.data, position + 4)

    def array(self, position: int, dtype: type[np.generic]) -> Array:
        count = self.length(position, np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, count, position + 4)

    def raw(self, position: int) -> bytes:
        return self.data[position + 4 : position + 4 + self.length(position)]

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
        self._plans: dict[tuple[object, ...], tuple[struct.Struct, int, int, list[Any]]] = {}

    def _start(self, nbytes: int, alignment: int, skew: int = 0) -> int:
        """The reference of the next `nbytes`, placed so that their byte `skew` is aligned."""
        return self._size + nbytes + -(self._size + nbytes - skew) % alignment

    def _put(self, start: int, raw: bytes) -> int:
        self._parts.append(raw.ljust(start - self._size, b"\0"))
        self._size = start
        return start

    def raw(self, content: bytes, count: int | None = None, alignment: int = 4) -> int:
        raw = _UINT32.pack(len(content) if count is None else count) + content
        return self._put(self._start(len(raw), alignment, skew=4), raw)

    def text(self, text: str) -> int:
        encoded = text.encode()
        return self.raw(encoded + b"\0", len(encoded))

    def ints(self, values: Sequence[int]) -> int:
        return self.raw(struct.pack(f"<{len(values)}i", *values), len(values))

    def array(self, values: Array) -> int:
        return self.raw(values.tobytes(), values.size, max(4, values.itemsize))

    def references(self, targets: Sequence[int]) -> int:
        start = self._start(4 + 4 * len(targets), 4)
        return self.ints([start - 4 * i - target for i, target in enumerate(targets, 1)])

    def embedded(self, flatbuffer: bytes) -> int:
        """Takes in another flatbuffer, and refers to its root table."""
        start = self._put(self._start(len(flatbuffer), 8), flatbuffer)
        return int(start - _UINT32.unpack_from(flatbuffer)[0])

    def table(self, layout: Layout, /, **fields: int | None) -> int:
        """Fields that are None or hold their default are left out."""
        defaults = layout.defaults
        key = (
            layout,
            *[n for n, value in fields.items() if value is not None and value != defaults[n]],
        )
        if key not in self._plans:
            self._plans[key] = self._plan(layout, key[1:])
        packer, alignment, vtable, places = self._plans[key]
        start = self._start(packer.size, alignment, skew=4)
        given: dict[str, Any] = fields
        values = [start - at - given[name] if at else given[name] for name, at in places]
        return self._put(start, packer.pack(vtable - start, *values))

    def _plan(
        self, layout: Layout, names: Sequence[object]
    ) -> tuple[struct.Struct, int, int, list[Any]]:
        codes = {
            n: "I" if code == OFFSET else code for n, code in layout.codes.items() if n in names
        }
        # Widest first, so that every field is aligned without padding.
        order = sorted(codes, key=lambda name: -struct.calcsize(codes[name]))
        formats, places = "<i", {}
        for name in order:
            places[name] = struct.calcsize(formats)
            formats += codes[name]
        slots = [places.get(name, 0) for name in layout.codes]
        while slots and not slots[-1]:
            slots.pop()
        packer = struct.Struct(formats)
        vtable = struct.pack(f"<{len(slots) + 2}H", 2 * len(slots) + 4, packer.size, *slots)
        offsets = [(name, places[name] if layout.codes[name] == OFFSET else 0) for name in order]
        alignment = 8 if "Q" in formats else 4
        return packer, alignment, self._put(self._start(len(vtable), 2), vtable), offsets

    def finish(self, root: int, identifier: bytes) -> bytes:
        start = self._start(8, self.ALIGNMENT)
        self._put(start, _UINT32.pack(start - root) + identifier)
        return b"".join(reversed(self._parts))
