"""All that the transformer needs to know."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ptq.graph import DType, Form, Operator, Tensor
from ptq.planning.algorithm import TensorTransformationParams


@dataclass
class Plan:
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
