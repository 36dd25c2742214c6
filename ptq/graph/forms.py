"""Element types, and how stored values stand for real ones."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_NO_OFFSET = np.broadcast_to(np.int64(0), 1)

_LONG_ROW = 256


class DType(StrEnum):
    """The type of a tensor's elements. The members stand in the order of their codes in a file."""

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


@dataclass(frozen=True, eq=False)
class Form:
    """A type and, if it is quantized, the parameters of `real = scale * (stored - zero_point)`.

    There is one scale for the tensor, one for each index along `axis`, or one for each run of
    `block_size` values along the last axis. Forms compare by value.
    """

    dtype: DType
    scale: Array = field(default_factory=lambda: np.empty(0, np.float32))
    """Float32, or float16 for blocks: exactly what the file holds."""
    zero_point: Array = field(default_factory=lambda: _NO_OFFSET)
    """One for each scale, or one for them all."""
    axis: int | None = None
    block_size: int | None = None
    narrow_range: bool = False
    """Encoding leaves out the least integer, as int8 kernels expect of weights."""

    @classmethod
    def per_tensor(cls, dtype: DType, scale: float, zero_point: int = 0) -> Form:
        return cls(dtype, np.array([scale], np.float32), np.array([zero_point], np.int64))

    @cached_property
    def is_quantized(self) -> bool:
        return self.scale.size > 0

    @property
    def step(self) -> float:
        """The scale of a per-tensor form."""
        return float(self.scale.item())

    @property
    def zero(self) -> int:
        """The zero point of a per-tensor form."""
        return int(self.zero_point.item())

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest stored value."""
        least, greatest = self.dtype.limits
        return least + self.narrow_range, greatest

    @property
    def span(self) -> tuple[float, float]:
        """The least and greatest real value of a per-tensor form."""
        least, greatest = self.limits
        return (least - self.zero) * self.step, (greatest - self.zero) * self.step

    def blocked(self, values: Array) -> Array:
        """`values` as [outer, scales, inner]: the middle axis runs over the scales."""
        return blocked(values, self.axis, self.block_size)

    def rows(self, rows: slice, shape: tuple[int, ...]) -> Form:
        """The form of some rows (indices along axis 0) of a tensor of this shape."""
        if rows == slice(None) or (self.axis != 0 and self.block_size is None):
            return self
        scale = self.scale.reshape(shape[0], -1)[rows].reshape(-1)
        zero_point = self.zero_point if self.zero_point.size == 1 else self.zero_point[rows]
        return replace(self, scale=scale, zero_point=zero_point)

    def encode(self, real: Array) -> Array:
        """The nearest stored values; those out of range saturate."""
        if self.dtype is DType.BFLOAT16:
            bits = real.astype(np.float32).view(np.uint32)
            return np.asarray(bits + 0x7FFF + (bits >> 16 & 1) >> 16, np.uint16)  # Ties to even.
        if not self.is_quantized:
            return real.astype(self.dtype.numpy, copy=False)
        exact = np.float64 if self.dtype.bits > 16 else np.float32
        blocks = self.blocked(real)
        with np.errstate(over="ignore"):
            if blocks.shape[2] >= _LONG_ROW:
                np.setbufsize(_LONG_ROW)  # Or numpy copies each scale out to the length of its row.
            steps = np.divide(blocks, self.scale[:, None], dtype=exact)
        np.rint(steps, out=steps)
        if np.count_nonzero(self.zero_point):
            steps += self.zero_point[:, None].astype(exact)
        least, greatest = self.limits
        # The greatest int64 is no float64, and would round up and wrap.
        steps.clip(float(least), float(min(greatest, 2**63 - 1024)), out=steps)
        return np.asarray(steps.astype(self.dtype.numpy).reshape(real.shape))

    def decode(self, stored: Array) -> Array:
        """The real values: float32, unless the type is a plain integer or boolean one."""
        if self.dtype is DType.BFLOAT16:
            return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
        if not self.is_quantized:
            return stored.astype(np.float32) if self.dtype is DType.FLOAT16 else stored
        steps = self.blocked(stored).astype(np.float32)
        steps -= self.zero_point[:, None].astype(np.float32)
        steps *= self.scale[:, None]
        return steps.reshape(stored.shape)

    def _key(self) -> tuple[object, ...]:
        zero_points = self.zero_point.tobytes() if np.count_nonzero(self.zero_point) else b""
        return self.dtype, self.scale.tobytes(), zero_points, self.axis, self.block_size

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Form) or self.dtype is not other.dtype:
            return False
        return self is other or self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.scale[:16].tobytes() if self.is_quantized else self.dtype)


def blocked(values: Array, axis: int | None, block_size: int | None = None) -> Array:
    """`values` as [outer, scales, inner], a shape that serves every granularity."""
    if block_size is not None:
        return values.reshape(1, -1, block_size)
    if axis is None:
        return values.reshape(1, 1, values.size)
    shape = values.shape
    return values.reshape(prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]))


PLAIN = {dtype: Form(dtype) for dtype in DType}
FLOAT = PLAIN[DType.FLOAT32]
HALVES = (DType.FLOAT16, DType.BFLOAT16)
