"""What the framework and its algorithms say to each other, and the plan that comes of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ptq import registry
from ptq.calibration import Measure, Measurements, Range, Request
from ptq.calibration.drift import Drift
from ptq.graph import FLOAT, Buffer, DType, Form, Operator, Tensor
from ptq.ops import Mode, Precision, Role, Weights
from ptq.planning.ranges import Constants
from ptq.recipe.matching import Settings
from ptq.recipe.schema import ActivationSettings, WeightSettings


class Transformation(Enum):
    """What one operator wants of one operand."""

    NO_QUANTIZE = auto()
    """As it is."""
    QUANTIZE = auto()
    """As integers of the given form."""
    ADD_DEQUANTIZE = auto()
    """Stored in the given form, and read as float."""


class Operand(NamedTuple):
    """An input or output of an operator."""

    position: int
    tensor: Tensor | None
    """None for a bias that the operator lacks."""
    role: Role
    form: Form = FLOAT
    """For the data of a static operator, the form that was settled with its neighbours."""
    weights: Weights | None = None
    is_output: bool = False


class TensorTransformationParams(NamedTuple):
    """What an algorithm makes of one operand."""

    operand: Operand
    """To replace a constant, such as a corrected bias, give the operand another tensor."""
    transformation: Transformation
    form: Form = FLOAT
    stored: Buffer | None = None
    """A constant's bytes in that form. By default, its values are rounded to the nearest."""


class Config(NamedTuple):
    """What a rule asks of an algorithm."""

    mode: Mode
    weights: WeightSettings
    activations: ActivationSettings | None
    weightless: str | None = None
    """An operator type without weights, for which the rule sets weights all the same."""


@dataclass(eq=False, slots=True)
class Layer:
    """An operator that is to be quantized."""

    op: Operator
    settings: Settings
    precision: Precision
    """What it gets. This is what the target runs, and may differ from the settings."""
    weights: list[Weights]
    bias_type: DType = DType.FLOAT32
    operands: list[Operand] = field(default_factory=list)
    """Filled in after `calibrate`, and before `materialize`."""
    is_sequential: bool = False
    """Its `Context` will have a `drift`."""

    def operand(self, role: Role, *, is_output: bool = False) -> Operand | None:
        return next((o for o in self.operands if (o.role, o.is_output) == (role, is_output)), None)


@dataclass
class Context:
    """What is known of the whole model."""

    measurements: Measurements
    constants: Constants
    memo: dict[Any, Any]
    """For costly results. It lasts as long as the graph and its measurements, over many plans."""
    outputs: Collection[Tensor] = ()
    """The outputs of all subgraphs, which have readers outside them."""
    sharers: dict[Weights, list[tuple[Layer, Weights]]] = field(default_factory=dict)
    """All layers that want the same weights in the same way. One stored copy should serve them."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the report."""
    drift: Callable[[], Drift] | None = None
    """For a layer that is rounded in sequence: measures what the quantized model gives it."""


class Algorithm(ABC):
    """A plug-in of the entry point group `ptq.algorithms`."""

    @abstractmethod
    def refusal(self, config: Config) -> str | None:
        """Why the algorithm cannot do this, or None if it can."""

    def calibrate(self, layer: Layer) -> Iterable[Request[Measure]]:
        """The statistics that it needs, beside the Range of activations, which are always taken."""
        return ()

    def activation_range(
        self, tensor: Tensor, layer: Layer, context: Context
    ) -> tuple[float, float]:
        """The real values that an activation of a static layer must be able to hold."""
        return context.measurements[Request(Range, tensor)].limits

    @abstractmethod
    def materialize(self, layer: Layer, context: Context) -> Iterable[TensorTransformationParams]:
        """What becomes of each operand. One that is left out stays as it is.

        In static mode, the data and the bias are quantized all the same.
        """


def algorithm_name(settings: Settings) -> str:
    default = "float_casting" if settings.weights.dtype == "float16" else "uniform"
    return settings.algorithm or default


def algorithm_of(settings: Settings) -> Algorithm:
    algorithm: Algorithm = registry.load(registry.ALGORITHMS, algorithm_name(settings))
    return algorithm


@dataclass
class Plan:
    """What the transformer is to do with the model."""

    operators: dict[Operator, list[TensorTransformationParams]] = field(default_factory=dict)
    """An operator or an operand that is missing here stays as it is."""
    inputs: dict[Tensor, Form] = field(default_factory=dict)
    """The forms of the model's inputs and outputs, where they are not float."""
    outputs: dict[Tensor, Form] = field(default_factory=dict)
    sparse: Collection[Tensor] = ()
    """Weights that keep the sparse layout which they came in."""
    intermediates: dict[Operator, list[Tensor]] = field(default_factory=dict)
    """In place of the operator's own. Integer kernels read scales from them."""
    through_float: Collection[tuple[DType, DType]] = ()
    """Conversions between integer types, source first, that take a DEQUANTIZE and a QUANTIZE."""

    @property
    def narrows_anything(self) -> bool:
        steps = {each.transformation for params in self.operators.values() for each in params}
        ports = (self.inputs | self.outputs).items()
        is_retyped = any(form.dtype is not (t.given_dtype or t.dtype) for t, form in ports)
        return is_retyped or bool(steps - {Transformation.NO_QUANTIZE})
