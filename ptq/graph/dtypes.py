"""Element types, and how those narrower than a byte are packed."""

from enum import StrEnum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(StrEnum):
    """The members stand in the order of their codes in the file format."""

    FLOAT32 = auto()
    FLOAT16 = auto()
    INT32 = auto()
    UINT8 = auto()
    INT64 = auto()
    STRING = auto()
    BOOL = auto()
    INT16 = auto()
    COMPLEX64 = auto()
    INT8 = auto()
    FLOAT64 = auto()
    COMPLEX128 = auto()
    UINT64 = auto()
    RESOURCE = auto()
    VARIANT = auto()
    UINT32 = auto()
    UINT16 = auto()
    INT4 = auto()
    BFLOAT16 = auto()
    INT2 = auto()
    UINT4 = auto()
    FLOAT8_E4M3FN = auto()
    FLOAT8_E5M2 = auto()

    @cached_property
    def code(self) -> int:
        return list(DType).index(self)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type that holds one value in memory; raw bits where numpy has no such type."""
        return np.dtype(_HELD_AS.get(self, self.value))

    @cached_property
    def bits(self) -> int:
        """Bits per value in a file; 0 where values have no fixed size."""
        return _ODD_BITS.get(self, 8 * self.numpy.itemsize)

    @cached_property
    def is_integer(self) -> bool:
        return self.startswith(("int", "uint"))

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        least = 0 if self.startswith("u") else -(1 << self.bits - 1)
        return least, least + (1 << self.bits) - 1

    def nbytes(self, count: int) -> int:
        return (count * self.bits + 7) // 8

    def pack(self, values: Array) -> Array:
        """The bytes of `values`. Narrow values fill each byte from its lowest bits."""
        raw = np.ascontiguousarray(values, self.numpy).reshape(-1).view(np.uint8)
        if self.bits >= 8:
            return raw
        per_byte = 8 // self.bits
        packed = np.zeros(self.nbytes(raw.size), np.uint8)
        for place in range(per_byte):
            field = raw[place::per_byte] & np.uint8((1 << self.bits) - 1)
            packed[: field.size] |= field << np.uint8(place * self.bits)
        return packed

    def unpack(self, raw: Array, count: int) -> Array:
        if self.bits >= 8:
            return np.frombuffer(raw, self.numpy, count)
        raw = raw[: self.nbytes(count)]
        # Moving a field to the top and back down extends its sign.
        raised = raw[:, None] << np.arange(8 - self.bits, -1, -self.bits, dtype=np.uint8)
        return np.ravel(raised.view(self.numpy) >> 8 - self.bits)[:count]


_HELD_AS = {
    DType.INT4: "int8",
    DType.INT2: "int8",
    DType.UINT4: "uint8",
    DType.BFLOAT16: "uint16",
    DType.FLOAT8_E4M3FN: "uint8",
    DType.FLOAT8_E5M2: "uint8",
    DType.STRING: "object",
    DType.RESOURCE: "object",
    DType.VARIANT: "object",
}
_ODD_BITS = {
    DType.INT4: 4,
    DType.UINT4: 4,
    DType.INT2: 2,
    DType.STRING: 0,
    DType.RESOURCE: 0,
    DType.VARIANT: 0,
}
