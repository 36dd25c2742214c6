"""The options of built-in operators, as immutable mappings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

CALLEE_FIELDS = ("subgraph", "subgraph_index", "subgraph_indices", "called_computations")


def enum_names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


UNIONS = (enum_names(schema.BuiltinOptions), enum_names(schema.BuiltinOptions2))
_NAMED_VALUES = {
    "fused_activation_function": enum_names(schema.ActivationFunctionType),
    "padding": enum_names(schema.Padding),
    "quantized_bias_type": enum_names(schema.TensorType),
}


class Options(Mapping[str, Any]):
    """The fields of one options table of the schema, such as `Conv2DOptions`.

    Keys are the schema's, in snake case, and every one is present. Vectors are tuples. The values
    of `padding`, `fused_activation_function` and `quantized_bias_type` are names, such as "SAME".
    """

    def __init__(self, table: str, **fields: Any) -> None:
        self.table = table
        self._fields = _defaults(table) | fields
        if unknown := fields.keys() - _defaults(table).keys():
            raise TypeError(f"{table} has no field {unknown}")

    @classmethod
    def unpack(cls, table: str, data: Any, position: int) -> Options:
        return cls(table, **_fields(getattr(schema, f"{table}T").InitFromBuf(data, position)))

    def replace(self, **fields: Any) -> Options:
        return Options(self.table, **self._fields | fields)

    def with_attributes(self, added: Mapping[str, float]) -> Options:
        """The options of a composite, with further attributes."""
        old = bytes(self["composite_attributes"] or ())
        attributes = {**(flexbuffers.Loads(old) if old else {}), **added}
        return self.replace(composite_attributes=tuple(flexbuffers.Dumps(attributes)))

    def get(self, key: str, default: Any = None) -> Any:
        return self._fields.get(key, default)

    @cached_property
    def is_flat(self) -> bool:
        """Whether it has no vectors or strings, so that the bytes of its table say everything."""
        return all(
            isinstance(value, int | float | None) or key in _NAMED_VALUES
            for key, value in self.items()
        )

    @cached_property
    def union(self) -> tuple[int, int]:
        """Which of an operator's two unions holds this table, and under which code."""
        second = hasattr(schema.BuiltinOptions2, self.table)
        union = schema.BuiltinOptions2 if second else schema.BuiltinOptions
        return int(second), getattr(union, self.table)

    @cached_property
    def callees(self) -> list[int]:
        """The positions of the subgraphs that the operator runs."""
        found = [v for key, v in self.items() if key.endswith(CALLEE_FIELDS) and v is not None]
        return [index for value in found for index in np.atleast_1d(value).tolist()]

    def pack(self) -> bytes:
        native = getattr(schema, f"{self.table}T")()
        for attribute in vars(native):
            value = self[key := _snake_case(attribute)]
            if isinstance(value, str):
                codes = {name: code for code, name in _NAMED_VALUES.get(key, {}).items()}
                value = codes.get(value, value)
            setattr(native, attribute, value)
        return standalone(native)

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Options):
            return NotImplemented
        return self.table == other.table and self._fields == other._fields

    def __hash__(self) -> int:
        return hash((self.table, *self._fields.values()))

    def __repr__(self) -> str:
        return f"Options({self.table!r}, **{self._fields})"


def standalone(native: Any) -> bytes:
    """An object of the generated schema as a flatbuffer of its own."""
    builder = flatbuffers.Builder(64)
    builder.Finish(native.Pack(builder))
    return bytes(builder.Output())


@cache
def slot_count(table: str) -> int:
    """How many fields the installed schema knows of a table, deprecated ones included."""
    builder = flatbuffers.Builder(0)
    getattr(schema, f"{table}Start")(builder)
    return len(builder.current_vtable)


@cache
def option_names() -> dict[str, list[str]]:
    """The fields of all options tables, each with the names of its values if they have any."""
    tables = (table for union in UNIONS for code, table in union.items() if code)
    keys = {key for table in tables for key in _defaults(table)}
    return {key: list(_NAMED_VALUES.get(key, {}).values()) for key in sorted(keys)}


@cache
def _defaults(table: str) -> dict[str, Any]:
    return _fields(getattr(schema, f"{table}T")())


def _fields(native: Any) -> dict[str, Any]:
    fields = {}
    for attribute, value in vars(native).items():
        key = _snake_case(attribute)
        if isinstance(value, np.ndarray | list):
            value = tuple(np.asarray(value).tolist())
        fields[key] = _NAMED_VALUES[key].get(value, value) if key in _NAMED_VALUES else value
    return fields


@cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
