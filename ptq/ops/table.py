"""One row for each operator that can be quantized. Any other stays float."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import cached_property
from math import inf
from typing import NamedTuple

from ptq.graph import DType, Form, Operator, Tensor

INT8, INT16 = DType.INT8, DType.INT16


class Role(StrEnum):
    """What an input is to its operator. The letters spell `OpSpec.operands`."""

    DATA = "d"
    WEIGHTS = "w"
    BIAS = "b"
    TABLE = "t"
    """Weights if it is constant, and data otherwise."""
    OPERAND = "c"
    """Data to the kernel. If it is a constant matrix, it can be stored like weights."""
    OTHER = "-"
    """Indices, sizes, conditions and state, which stay as they are."""


WEIGHT_ROLES = (Role.WEIGHTS, Role.TABLE, Role.OPERAND)


class Scale(Enum):
    """How an integer kernel relates the scales of its inputs and outputs."""

    FREE = auto()
    """Inputs and output each have their own scale and zero point."""
    SAME = auto()
    """The kernel works on stored values, so all data shares one scale and zero point."""
    FIXED = auto()
    """The kernel dictates the output's scale and zero point."""


class MultiplierLimit(NamedTuple):
    """Limits the factor by which a kernel rescales: `of` the input scales, over the output's."""

    of: Callable[[Sequence[float]], float]
    safe: float = 120
    """Planning stays below this, where every kernel is exact and XNNPACK takes it."""
    fatal: Callable[[DType], float] = lambda _: inf
    """The factor, by the type of the activations, at which a kernel aborts or a delegate fails."""


@dataclass(frozen=True)
class OpSpec:
    """A row of the operator table: one operator's inputs and integer kernels."""

    operands: str
    """A Role for each input. A final `*` repeats the one before it."""
    int8: int | None = None
    """The first version with a kernel for int8 activations, or None if there is no kernel."""
    int16: int | None = None
    scale: Scale = Scale.FREE
    hybrid: int | None = None
    """The first version with a kernel for float activations and integer weights."""
    channel_axis: int = 0
    """The axis of the weights that runs over output channels."""
    fixed: Mapping[DType, Form] = field(default_factory=dict)
    """With Scale.FIXED, the output's form for each type of activations."""
    multiplier: MultiplierLimit | None = None
    fatal_input_step: float = 0
    """At this input scale, times its `beta` if it has one, the kernel aborts."""
    symmetric: bool = False
    """The kernel ignores zero points, so they must be 0."""
    keeps: int = 0
    """-1 or 1 if it keeps only the least or the greatest of the values that it compares."""
    mixes: bool = False
    """It shares a scale, but mixes or adds values instead of only moving them."""
    domain: tuple[float, float] = (-inf, inf)
    """The range of inputs outside which the output is constant, so the input may saturate."""
    is_clamp: bool = False
    """The output is exactly constant outside `domain`, and not only after rounding."""
    always_int8: int | None = None
    """An input that the int16 kernel still reads as int8."""
    recurrent: tuple[int, ...] = ()
    """The inputs that an integer kernel with state needs. recurrent.py names the positions."""

    def role(self, position: int) -> Role:
        if position < len(self._roles):
            return self._roles[position]
        return self._roles[-1] if self.operands.endswith("*") else Role.OTHER

    def with_roles(self, op: Operator) -> list[tuple[int, Role, Tensor]]:
        """(position, role, tensor) for each input that is present."""
        roles = self._roles
        if len(op.inputs) > len(roles):
            roles = list(map(self.role, range(len(op.inputs))))
        return [(at, roles[at], tensor) for at, tensor in enumerate(op.inputs) if tensor]

    def position(self, role: Role) -> int | None:
        return self._positions.get(role)

    def domain_in(self, activations: DType | None) -> tuple[float, float]:
        """`domain` for a type of activations. A fixed int8 output saturates about twice as soon."""
        share = 0.55 if self.fixed and activations is INT8 else 1
        return share * self.domain[0], share * self.domain[1]

    def version(self, activations: DType | None) -> int | None:
        return self.int16 if activations is INT16 else self.int8

    @cached_property
    def is_static(self) -> bool:
        """Whether it has a kernel for some type of integer activations."""
        return bool(self.int8 or self.int16)

    @cached_property
    def bias(self) -> int | None:
        return self.position(Role.BIAS)

    @cached_property
    def linear_input(self) -> int | None:
        """The input that the weights multiply, if the operator is one linear map of it."""
        is_linear = self.int8 and self.scale is Scale.FREE and not self.recurrent
        return (self.position(Role.DATA) or 0) if is_linear else None

    @cached_property
    def takes_weights(self) -> bool:
        return any(role in WEIGHT_ROLES for role in self._roles)

    @cached_property
    def required(self) -> list[int]:
        """The positions of the inputs that the integer kernel needs."""
        reals = [i for i, role in enumerate(self._roles) if role not in (Role.BIAS, Role.OTHER)]
        return list(self.recurrent) or reals

    @cached_property
    def _positions(self) -> dict[Role, int]:
        return {role: self._roles.index(role) for role in self._roles}

    @cached_property
    def _roles(self) -> list[Role]:
        return [Role(letter) for letter in self.operands.rstrip("*")]


def _same(operands: str, int8: int | None, int16: int | None, keeps: int = 0) -> OpSpec:
    return OpSpec(operands, int8, int16, Scale.SAME, keeps=keeps)


def _fixed(int8: int, int16: int | None, step: float, zero: int, reach: float = inf) -> OpSpec:
    forms = {INT8: Form.per_tensor(INT8, step, zero), INT16: Form.per_tensor(INT16, 2**-15)}
    return OpSpec(
        "d",
        int8,
        int16,
        Scale.FIXED,
        fixed=forms,
        domain=(-reach, reach),
        fatal_input_step=2.0**-26,
    )


def _product(steps: Sequence[float]) -> float:
    return steps[0] * steps[-1]


def _rescaling(
    operands: str, int8: int, int16: int | None, low: float = -inf, high: float = inf
) -> OpSpec:
    return OpSpec(
        operands, int8, int16, multiplier=MultiplierLimit(sum), domain=(low, high), is_clamp=True
    )


_LAYER = MultiplierLimit(_product, 64, lambda _: 256)
_SUM = MultiplierLimit(sum, fatal=lambda dtype: 2.0 ** (14 if dtype is INT16 else 19))
_LSTM = "d" + 11 * "w" + "----w"
_BOTH_WAYS_LSTM = "d" + 2 * (11 * "w" + "----w-") + "-----" + 8 * "w"

OPERATORS: dict[str, OpSpec] = {
    # Weighted
    "CONV_2D": OpSpec("dwb", 3, 4, hybrid=2, multiplier=_LAYER),
    "DEPTHWISE_CONV_2D": OpSpec("dwb", 3, 5, hybrid=6, channel_axis=3, multiplier=_LAYER),
    "FULLY_CONNECTED": OpSpec("dwb", 4, 7, hybrid=3, multiplier=_LAYER),
    "TRANSPOSE_CONV": OpSpec("-wdb", 2, 2, hybrid=1, multiplier=_LAYER),
    "BATCH_MATMUL": OpSpec("ct", 2, 3, hybrid=1, channel_axis=-1, multiplier=_LAYER),
    "EMBEDDING_LOOKUP": OpSpec("-t", 1, 1, Scale.SAME, hybrid=3),
    "GATHER": _same("t-", 2, 4),
    "GATHER_ND": _same("t-", 1, 3),
    # Weighted, with float kernels only
    "CONV_3D": OpSpec("dw", channel_axis=4),
    "CONV_3D_TRANSPOSE": OpSpec("-wd", channel_axis=3),
    "EMBEDDING_LOOKUP_SPARSE": OpSpec("----t"),
    "HASHTABLE_LOOKUP": OpSpec("--t"),
    "STABLEHLO_GATHER": OpSpec("t-"),
    # Recurrent
    "LSTM": OpSpec(_LSTM, hybrid=3),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": OpSpec(
        _LSTM, 1, 5, hybrid=2, recurrent=(0, 2, 3, 4, 6, 7, 8, 13, 14, 15, 18, 19)
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": OpSpec(_BOTH_WAYS_LSTM, hybrid=2),
    "RNN": OpSpec("dww", hybrid=2),
    "UNIDIRECTIONAL_SEQUENCE_RNN": OpSpec("dww", hybrid=2),
    "BIDIRECTIONAL_SEQUENCE_RNN": OpSpec("dww--ww---ww", hybrid=2),
    "SVDF": OpSpec("dww", 3, hybrid=2, recurrent=(0, 1, 2, 4)),
    # Calls of subgraphs
    "IF": OpSpec("-c*"),
    "WHILE": OpSpec("c*"),
    "STABLEHLO_COMPOSITE": OpSpec("c*"),
    # Arithmetic
    "ADD": OpSpec("dd", 2, 3, multiplier=_SUM),
    "SUB": OpSpec("dd", 2, 5, multiplier=_SUM),
    "MUL": OpSpec("dd", 2, 4, multiplier=MultiplierLimit(_product)),
    "DIV": OpSpec("dd", 1, 1),
    "SQUARED_DIFFERENCE": OpSpec(
        "dd", 2, multiplier=MultiplierLimit(lambda steps: max(steps) ** 2)
    ),
    "MAXIMUM": _same("dd", 2, 4, keeps=1),
    "MINIMUM": _same("dd", 2, 4, keeps=-1),
    # Comparisons
    "EQUAL": _same("dd", 2, 5),
    "NOT_EQUAL": _same("dd", 2, 4),
    "GREATER": _same("dd", 2, 2),
    "GREATER_EQUAL": _same("dd", 2, 3),
    "LESS": _same("dd", 2, 3),
    "LESS_EQUAL": _same("dd", 2, 2),
    "ARG_MAX": _same("d-", 2, None),
    "ARG_MIN": _same("d-", 2, None),
    "TOPK_V2": _same("d-", 2, 3),
    # Reductions and pooling
    "MEAN": _rescaling("d-", 2, 3),
    "SUM": _rescaling("d-", 2, 2),
    "REDUCE_PROD": OpSpec("d-", 2, 2),
    "REDUCE_MAX": _same("d-", 2, 3, keeps=1),
    "REDUCE_MIN": _same("d-", 2, 3, keeps=-1),
    "AVERAGE_POOL_2D": OpSpec("d", 2, 3, Scale.SAME, mixes=True),
    "MAX_POOL_2D": _same("d", 2, 3, keeps=1),
    # Activations and other functions of one value
    "SOFTMAX": _fixed(2, 3, 1 / 256, -128),
    "LOG_SOFTMAX": _fixed(2, None, 1 / 16, 127),
    "LOGISTIC": _fixed(2, 3, 1 / 256, -128, reach=12),
    "TANH": _fixed(2, 3, 1 / 128, 0, reach=6),
    "L2_NORMALIZATION": _fixed(2, None, 1 / 128, 0),
    "RELU": _rescaling("d", 2, 3, low=0),
    "RELU6": _rescaling("d", 2, 3, low=0, high=6),
    "RELU_N1_TO_1": _rescaling("d", 1, None, low=-1, high=1),
    "RELU_0_TO_1": _rescaling("d", 1, None, low=0, high=1),
    "LEAKY_RELU": _rescaling("d", 1, 2),
    "PRELU": OpSpec("dd", 1, 1, multiplier=MultiplierLimit(lambda steps: steps[0]), always_int8=1),
    "HARD_SWISH": _rescaling("d", 1, None, low=-3),
    "ELU": OpSpec("d", 1),
    "GELU": OpSpec("d", 2, 2, domain=(-5, inf)),
    "ABS": OpSpec("d", 2, 3),
    "EXP": OpSpec("d", 2, 2),
    "LOG": OpSpec("d", 2, 2),
    "SQRT": OpSpec("d", 2, 2),
    "RSQRT": OpSpec("d", 2, 3),
    # Moving values
    "CONCATENATION": _same("d*", 2, 3),
    "PACK": _same("d*", 2, 3),
    "UNPACK": _same("d", 2, 4),
    "SPLIT": _same("-d", 2, 4),
    "SPLIT_V": _same("d--", 2, 2),
    "RESHAPE": _same("d-", 1, 1),
    "SQUEEZE": _same("d", 1, 1),
    "EXPAND_DIMS": _same("d-", 1, 1),
    "TRANSPOSE": _same("d-", 2, 5),
    "PAD": _same("d-", 2, 3),
    "PADV2": _same("d-d", 2, 3),
    "MIRROR_PAD": _same("d-", 2, 3),
    "SLICE": _same("d--", 2, 4),
    "STRIDED_SLICE": _same("d---", 2, 2),
    "SCATTER_ND": OpSpec("-d-", 1, None, Scale.SAME, symmetric=True, mixes=True),
    "TILE": _same("d-", 3, 3),
    "BROADCAST_TO": _same("d-", 3, 3),
    "REVERSE_V2": _same("d-", 3, 3),
    "REVERSE_SEQUENCE": _same("d-", None, 1),
    "FILL": _same("-d", 3, 3),
    "SELECT": _same("-dd", 2, 2),
    "SELECT_V2": _same("-dd", 1, 1),
    "DYNAMIC_UPDATE_SLICE": _same("dd-", 1, 4),
    "SPACE_TO_DEPTH": _same("d", 2, None),
    "DEPTH_TO_SPACE": _same("d", 2, None),
    "SPACE_TO_BATCH_ND": _same("d--", 2, 4),
    "BATCH_TO_SPACE_ND": _same("d--", 2, 4),
    "RESIZE_BILINEAR": OpSpec("d-", 2, 4, Scale.SAME, mixes=True),
    "RESIZE_NEAREST_NEIGHBOR": _same("d-", 2, 4),
    "SHAPE": _same("d", 1, 1),
    # Resource variables
    "ASSIGN_VARIABLE": _same("-d", 1, 1),
    "READ_VARIABLE": _same("-", 1, 1),
}
CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "DENSIFY")
_UNKNOWN = OpSpec("")
_DATA_ROLES = (Role.DATA, Role.OPERAND)
_COMPUTED_DATA_ROLES = (*_DATA_ROLES, Role.TABLE)


def spec_of(op: Operator) -> OpSpec:
    return OPERATORS.get(op.kind, _UNKNOWN)


def data_inputs(op: Operator) -> dict[int, Tensor]:
    """By position, the inputs that take the activations' type in static mode."""
    return {
        position: tensor
        for position, role, tensor in spec_of(op).with_roles(op)
        if role in (_DATA_ROLES if tensor.buffer else _COMPUTED_DATA_ROLES) and holds_reals(tensor)
    }


def bias_of(op: Operator) -> Tensor | None:
    return op.input(spec_of(op).bias)


def data_outputs(op: Operator) -> list[Tensor]:
    return [tensor for tensor in op.outputs if holds_reals(tensor)]


def data_tensors(op: Operator) -> list[Tensor]:
    return [*data_inputs(op).values(), *data_outputs(op)]


def is_random(op: Operator) -> bool:
    """Whether it draws new values on each call."""
    return op.kind in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def holds_reals(tensor: Tensor) -> bool:
    """Whether a tensor is float or quantized, rather than indices, sizes or booleans."""
    return tensor.form.is_quantized or tensor.is_float
