"""The nodes and initializers of an ONNX graph under construction."""

from collections import Counter
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, TensorProto, helper

from ptq.graph import Array, DType

BASE_OPSET = 13
"""The first with per-axis DequantizeLinear."""
WIDE_OPSET = 21
"""The first with int16, int4 and blocks."""

_TYPES = {dtype: dtype.name for dtype in DType if dtype.is_integer or dtype is DType.BOOL}
_TYPES |= {DType.FLOAT16: "FLOAT16", DType.FLOAT32: "FLOAT", DType.FLOAT64: "DOUBLE"}


class Inexpressible(Exception):
    """Why a part of the model has no faithful form in ONNX."""


def element_type(dtype: DType) -> int:
    if dtype not in _TYPES:
        raise Inexpressible(f"{dtype} tensors are not supported")
    return int(getattr(TensorProto, _TYPES[dtype]))


class Nodes:
    """Values are known by their names."""

    def __init__(self, proto: GraphProto, opset: int, reserved: Iterable[str]) -> None:
        self.proto, self.opset = proto, opset
        self.scope = ""
        """What the names of new values start with."""
        self._taken = set(reserved)
        self._repeats: Counter[str] = Counter()
        self._initializers: dict[tuple[object, ...], str] = {}

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.node_n(kind, 1, *inputs, **attributes)[0]

    def node_n(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self._fresh(f"{self.scope}/{kind}") for _ in range(count)]
        self.proto.node.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs

    def cast(self, value: str, dtype: DType) -> str:
        return self.node("Cast", value, to=element_type(dtype))

    def initializer(self, values: Array, dtype: DType, label: str = "") -> str:
        """Equal constants are stored once."""
        raw = dtype.pack(values).tobytes()
        key = dtype, values.shape, sha256(raw).digest()
        if key not in self._initializers:
            name = self._initializers[key] = self._fresh(label or f"{self.scope}/constant")
            self.proto.initializer.add(
                name=name, data_type=element_type(dtype), dims=values.shape, raw_data=raw
            )
        return self._initializers[key]

    def ints(self, values: ArrayLike) -> str:
        return self.initializer(np.asarray(values), DType.INT64)

    def number(self, value: float, dtype: DType = DType.FLOAT32) -> str:
        return self.initializer(np.asarray(value), dtype)

    def _fresh(self, label: str) -> str:
        name = label
        while name in self._taken:
            self._repeats[label] += 1
            name = f"{label}_{self._repeats[label]}"
        self._taken.add(name)
        return name
