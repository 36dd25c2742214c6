"""An ONNX graph under construction, and where each tensor of the model lives in it.

A tensor stays in the order in which its producer left it. A reader names the order that it needs,
or takes the one that is there, so a Transpose appears only where two operators really disagree.
Constants are reordered as they are stored.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from ptq.graph import Array, DType, Form, Operator, Subgraph, Tensor
from ptq.targets.keys import OnnxKeys

BASE_OPSET = 13
"""The first with per-axis DequantizeLinear."""
WIDE_OPSET = 21
"""The first with int16, int4 and blocks."""

_TYPES = {dtype: dtype.name for dtype in DType if dtype.is_integer or dtype is DType.BOOL}
_TYPES |= {DType.FLOAT16: "FLOAT16", DType.FLOAT32: "FLOAT", DType.FLOAT64: "DOUBLE"}

Order = tuple[int, ...]
"""For each axis of an ONNX value, the tensor's axis that it holds."""
NCHW: Order = (0, 3, 1, 2)
BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}

_CLAMPS = BOUNDS | {"RELU": (0, np.inf)}
_BYTES = (DType.INT8, DType.UINT8)
_ACTIVATION_TYPES = (*_BYTES, DType.INT16, DType.UINT16)


class Inexpressible(Exception):
    """Why a part of the model has no faithful form in ONNX."""


def element_type(dtype: DType) -> int:
    if dtype not in _TYPES:
        raise Inexpressible(f"{dtype} tensors are not supported")
    return int(getattr(TensorProto, _TYPES[dtype]))


class Nodes:
    """The nodes and initializers of a graph. ONNX values are known by their names."""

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


class Held(NamedTuple):
    """An ONNX value that holds a tensor's stored values."""

    value: str
    order: Order
    form: Form


class Graph(Nodes):
    def __init__(
        self, proto: GraphProto, source: Subgraph, reserved: Iterable[str], style: OnnxKeys
    ) -> None:
        self.style = style
        used = [t for op in source.operators for t in (*op.operands, *op.outputs)]
        quantized = [t for t in (*used, *source.inputs) if t.form.is_quantized]
        is_wide = any(t.form.block_size or t.dtype.bits in (2, 4, 16) for t in quantized)
        super().__init__(proto, WIDE_OPSET if is_wide else BASE_OPSET, reserved)
        self._is_unsigned = any(t.dtype in _BYTES and not t.is_constant for t in quantized)
        self._held: dict[Tensor, list[Held]] = {}
        self._aliases: dict[Tensor, Tensor] = {}
        self._stored_orders: dict[tuple[object, ...], Order] = {}

    def constant(self, tensor: Tensor) -> Tensor | None:
        """The constant that has this tensor's real values, if there is one."""
        tensor = self._aliases.get(tensor, tensor)
        return tensor if tensor.is_constant else None

    def known(self, tensor: Tensor) -> Array:
        """The values of an operand that ONNX takes as an attribute."""
        if (constant := self.constant(tensor)) is None:
            raise Inexpressible("its axes, sizes or bounds must be constants")
        return constant.real()

    def order(self, *tensors: Tensor) -> Order:
        """The order in which these tensors broadcast together with the fewest transposes."""
        rank = max(len(tensor.shape) for tensor in tensors)
        orders = [self._held[tensor][0].order for tensor in tensors if tensor in self._held]
        if any(0 < len(order) < rank for order in orders):
            return plain(rank)
        return next((order for order in orders if order and order != plain(rank)), plain(rank))

    def real(self, tensor: Tensor, order: Order | None = None) -> str:
        """The real values, by default in the tensor's own order. Constants grow to its rank."""
        if order is None or order == plain(len(order)) or not tensor.shape:
            order = plain(len(tensor.shape))
        tensor = self._aliases.get(tensor, tensor)
        # Each reader gets a DequantizeLinear of its own: OpenCV fails on a shared one.
        if tensor.is_constant:
            return self._real_constant(tensor, order)
        return self._decode(self._fetch(tensor, order), tensor)

    def indices(self, tensor: Tensor) -> str:
        """Integers as int64, in which ONNX takes sizes."""
        if self.constant(tensor):
            return self.ints(self.known(tensor))
        return self.cast(self.real(tensor), DType.INT64)

    def stored(self, tensor: Tensor) -> str:
        """The tensor as the model's caller sees it."""
        if constant := self.constant(tensor):
            return self.initializer(tensor.form.encode(constant.real()), tensor.dtype)
        return self._fetch(tensor, plain(len(tensor.shape)), tensor.form).value

    def alias(self, tensor: Tensor, constant: Tensor) -> None:
        self._aliases[tensor] = constant
        del self._held[tensor]

    def hold(self, tensor: Tensor, value: str) -> None:
        """Records that the ONNX `value` holds a tensor's stored values, from the caller."""
        self._held[tensor] = [Held(value, plain(len(tensor.shape)), tensor.form)]

    def finish(self, op: Operator, *values: str, order: Order | None = None) -> None:
        """Applies an operator's fused activation to its real results, and records its outputs."""
        for tensor, value in zip(op.outputs, values, strict=True):
            value = self.activate(op.option("fused_activation_function", "NONE"), value, tensor)
            axes = plain(len(tensor.shape)) if order is None else order
            held = self._encode(value, axes, self._inner(tensor.form), tensor)
            self._held[tensor] = [held]
            self.proto.value_info.append(described(held.value, tensor, axes, held.form.dtype))

    def activate(self, function: str, value: str, result: Tensor) -> str:
        if function in _CLAMPS and self.needs_units(result):
            return self._clamped(value, result, *_CLAMPS[function])
        if function in BOUNDS:
            dtype = real_type(result)
            return self.node("Clip", value, *(self.number(b, dtype) for b in BOUNDS[function]))
        if function not in ("NONE", "RELU"):
            raise Inexpressible(f"the fused activation {function} is not supported")
        return self.node("Relu", value) if function == "RELU" else value

    def needs_units(self, tensor: Tensor) -> bool:
        """Whether each node on the way to this tensor must have a QuantizeLinear of its own."""
        return self.style.node_units and tensor.form.is_quantized

    def rounded(self, value: str, like: Tensor) -> str:
        """Ends a node unit, where one is needed, with values that `like` can hold."""
        if not self.needs_units(like):
            return value
        order = plain(len(like.shape))
        return self._decode(self._encode(value, order, self._inner(like.form), like), like)

    def quantized(self, values: ArrayLike, form: Form) -> str:
        """A constant operand for a node unit."""
        return self.real(Tensor.constant("", form.encode(np.asarray(values)), form))

    def _clamped(self, value: str, result: Tensor, least: float, greatest: float) -> str:
        """Only at bounds where QuantizeLinear does not saturate. QNN loses a Clip in 16 bits."""
        form = result.form
        if form.span[0] < least - form.step / 2:
            bound = [self.quantized(least, form)] if least else []
            value = self.node("Max" if least else "Relu", self.rounded(value, result), *bound)
        if form.span[1] > greatest + form.step / 2:
            value = self.node("Min", self.rounded(value, result), self.quantized(greatest, form))
        return value

    def _inner(self, form: Form) -> Form:
        """The same real values, in the type that the graph uses for them."""
        if form.dtype is DType.INT2:
            return replace(form, dtype=DType.INT4)
        # On x86 without VNNI, onnxruntime's products of uint8 and int8 saturate.
        if form.dtype is DType.INT8 and form.is_quantized and self._is_unsigned:
            return replace(form, dtype=DType.UINT8, zero_point=form.zero_point + 128)
        if form.dtype is DType.INT16 and form.is_quantized and self.style.unsigned_int16:
            return replace(form, dtype=DType.UINT16, zero_point=form.zero_point + 32768)
        return form

    def _fetch(self, tensor: Tensor, order: Order, form: Form | None = None) -> Held:
        if tensor not in self._held:
            raise Inexpressible(f"{tensor} holds state, or is never written")
        form, copies = form or self._inner(tensor.form), self._held[tensor]
        for held in copies:
            if (held.order, held.form) == (order, form):
                return held
        value = self._transposed(self._decode(copies[0], tensor), copies[0].order, order)
        copies.append(self._encode(value, order, form, tensor))
        return copies[-1]

    def _transposed(self, value: str, have: Order, want: Order) -> str:
        if have == want:
            return value
        return self.node("Transpose", value, perm=[have.index(axis) for axis in want])

    def _encode(self, value: str, order: Order, form: Form, tensor: Tensor) -> Held:
        if form.is_quantized:
            if form.dtype not in _ACTIVATION_TYPES or form.scale.size > 1:
                raise Inexpressible("activations must be int8, uint8 or int16, with one scale")
            value = self.node("QuantizeLinear", value, *self._parameters(form, tensor.shape, order))
        elif form.dtype is DType.FLOAT16:
            value = self.cast(value, form.dtype)
        return Held(value, order, form)

    def _decode(self, held: Held, tensor: Tensor) -> str:
        value, order, form = held
        if not form.is_quantized:
            return self.cast(value, DType.FLOAT32) if form.dtype is DType.FLOAT16 else value
        attributes: dict[str, Any] = {}
        if form.block_size:
            attributes = {"axis": order.index(len(order) - 1), "block_size": form.block_size}
        elif form.axis is not None:
            attributes = {"axis": order.index(form.axis + len(order) - len(tensor.shape))}
        parameters = self._parameters(form, tensor.shape, order)
        return self.node("DequantizeLinear", value, *parameters, **attributes)

    def _parameters(self, form: Form, shape: tuple[int, ...], order: Order) -> list[str]:
        if form.block_size:
            scale = _arranged(form.scale.reshape(*shape[:-1], -1), order)
            return [self.initializer(scale, DType.FLOAT32, f"{self.scope}/scale")]
        scale = form.scale.reshape(() if form.axis is None else -1)
        zero_point = np.broadcast_to(form.zero_point, scale.size).reshape(scale.shape)
        return [
            self.initializer(scale, DType.FLOAT32, f"{self.scope}/scale"),
            self.initializer(zero_point, form.dtype, f"{self.scope}/zero_point"),
        ]

    def _real_constant(self, tensor: Tensor, order: Order) -> str:
        if tensor.sparsity:
            raise Inexpressible("sparse weights without a DENSIFY are not supported")
        if tensor.form.is_quantized and tensor.dtype is DType.INT64:
            # DequantizeLinear stops at int32.
            return self.initializer(_arranged(tensor.real(), order), DType.FLOAT32, tensor.name)
        # A constant that is read in two orders is stored in the first.
        first = self._stored_orders.setdefault((tensor.buffer, tensor.shape, len(order)), order)
        if self.style.node_units:
            first = order  # No node may stand between a layer and its weights.
        form, values = self._inner(tensor.form), tensor.stored()
        if form.dtype in (DType.UINT8, DType.UINT16) and form.dtype is not tensor.dtype:
            values = values.view(form.dtype.value) ^ (1 << form.dtype.bits - 1)
        value = self.initializer(_arranged(values, first), form.dtype, tensor.name)
        return self._transposed(self._decode(Held(value, first, form), tensor), first, order)


Converter = Callable[[Graph, Operator], None]


def plain(rank: int) -> Order:
    return tuple(range(rank))


def real_type(tensor: Tensor) -> DType:
    is_real = tensor.form.is_quantized or tensor.dtype is DType.FLOAT16
    return DType.FLOAT32 if is_real else tensor.dtype


def described(name: str, tensor: Tensor, order: Order, dtype: DType) -> ValueInfoProto:
    shape = [size if (size := tensor.open_shape[axis]) >= 0 else f"{name}_{axis}" for axis in order]
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def _arranged(values: Array, order: Order) -> Array:
    return values.reshape((1,) * (len(order) - values.ndim) + values.shape).transpose(order)
