"""What a kernel sees, how the runtimes round, and the table in which kernels register.

A kernel is a function of a Node and the operator's inputs. It returns an array, or a list of them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ptq.graph import Array, Form, Operator
from ptq.reference.fixed_point import round_away

FloatType = type[np.floating[Any]]

Kernel = Callable[..., Any]
AnyKernel = TypeVar("AnyKernel", bound=Kernel)

KERNELS: dict[tuple[str, bool], Kernel] = {}
"""By the operator's kind, and by whether any of its tensors is quantized."""
BOUNDS = {
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


class RuntimeRounding(NamedTuple):
    dense_in_float: bool
    """Whether FULLY_CONNECTED rescales its sums in float64 instead of fixed point."""
    softmax_table_type: FloatType
    """The float type in which the tables of the int16 SOFTMAX are built."""
    prefers_tables: bool
    """Whether int8 LOGISTIC and TANH and int16 RSQRT use a table instead of computing."""
    lstm_from_operators: bool
    """The integer LSTM rounds and saturates as FULLY_CONNECTED, LOGISTIC, TANH and MUL would."""
    recurrent_ratio_type: FloatType
    """The float type in which LSTM and SVDF work out their ratios of scales."""


LITERT = RuntimeRounding(
    dense_in_float=True,
    softmax_table_type=np.float64,
    prefers_tables=True,
    lstm_from_operators=False,
    recurrent_ratio_type=np.float32,
)
MICRO = RuntimeRounding(
    dense_in_float=False,
    softmax_table_type=np.float32,
    prefers_tables=False,
    lstm_from_operators=True,
    recurrent_ratio_type=np.float64,
)


class Machine(Protocol):
    rounding: RuntimeRounding
    memory: dict[Hashable, Array]
    """What lasts between calls: state tensors and resource variables."""

    def call(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]: ...


class Value(NamedTuple):
    """An operand with its form."""

    stored: Array
    form: Form

    @property
    def real(self) -> Array:
        return self.form.decode(self.stored)

    @property
    def steps(self) -> Array:
        """How many steps each value lies from the real 0."""
        centred = self.form.blocked(self.stored) - self.form.zero_point[:, None]
        return np.asarray(centred.reshape(self.stored.shape))

    @property
    def step(self) -> float:
        return self.form.step


@dataclass(frozen=True, slots=True)
class Node:
    """An operator that is being run."""

    op: Operator
    machine: Machine

    @property
    def out(self) -> Form:
        return self.op.outputs[0].form

    @property
    def rounding(self) -> RuntimeRounding:
        return self.machine.rounding

    @property
    def activation(self) -> str:
        return str(self.option("fused_activation_function", self.op.kind))

    def option(self, name: str, default: Any = None) -> Any:
        return self.op.option(name, default)

    def activate(self, y: Array) -> Array:
        """Applies the fused activation to plain values."""
        return np.clip(y, *BOUNDS[self.activation]) if self.activation in BOUNDS else y

    def store(self, steps: Array) -> Array:
        """Steps of the output as stored values, within the fused activation and the type."""
        if self.activation in BOUNDS:
            bounds = np.array(BOUNDS[self.activation], np.float32) / self.out.scale
            steps = np.clip(steps, *round_away(bounds))
        return np.asarray(np.clip(steps + self.out.zero, *self.out.dtype.limits))


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _register(
    when_quantized: Sequence[bool], with_forms: bool, *kinds: str
) -> Callable[[AnyKernel], AnyKernel]:
    def register(kernel: AnyKernel) -> AnyKernel:
        entry: Kernel = partial(_call_with_forms, kernel) if with_forms else kernel
        KERNELS.update({(kind, when): entry for kind in kinds for when in when_quantized})
        return kernel

    return register


def _call_with_forms(kernel: Kernel, node: Node, *inputs: Array) -> Any:
    pairs = zip(inputs, node.op.inputs, strict=True)
    return kernel(node, *[tensor and Value(stored, tensor.form) for stored, tensor in pairs])


def plain(*kinds: str) -> Callable[[AnyKernel], AnyKernel]:
    """Registers a kernel on arrays of floats, integers or booleans."""
    return _register([False], False, *kinds)


def quantized(*kinds: str) -> Callable[[AnyKernel], AnyKernel]:
    """Registers a kernel on quantized Values."""
    return _register([True], True, *kinds)


def stored(*kinds: str) -> Callable[[AnyKernel], AnyKernel]:
    """Registers a kernel that only moves stored values, whatever their scale is."""
    return _register([False, True], False, *kinds)


def mixed(*kinds: str) -> Callable[[AnyKernel], AnyKernel]:
    """Registers a kernel on Values, any of which may be quantized."""
    return _register([False, True], True, *kinds)
