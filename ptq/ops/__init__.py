"""What ptq knows about each operator."""

from ptq.ops.precision import FLOAT_PRECISION, Granularity, Mode, Precision, precision_of
from ptq.ops.table import (
    CONVERSIONS,
    OPERATORS,
    OpSpec,
    Role,
    Scale,
    bias_of,
    data_inputs,
    data_outputs,
    data_tensors,
    spec_of,
)
from ptq.ops.weights import Weights, weights_of

__all__ = [
    "CONVERSIONS",
    "FLOAT_PRECISION",
    "OPERATORS",
    "Granularity",
    "Mode",
    "OpSpec",
    "Precision",
    "Role",
    "Scale",
    "Weights",
    "bias_of",
    "data_inputs",
    "data_outputs",
    "data_tensors",
    "precision_of",
    "spec_of",
    "weights_of",
]
