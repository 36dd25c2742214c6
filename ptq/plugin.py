"""What an algorithm or a `prepare` step of your own is written against. See docs/plugins.md."""

from ptq.calibration import (
    Histogram,
    Measure,
    Measurements,
    Moments,
    Peaks,
    Products,
    Range,
    Request,
)
from ptq.graph import Array, Buffer, DType, Form, Model, Operator, Options, Subgraph, Tensor
from ptq.ops import Role, Weights
from ptq.planning.algorithm import (
    Algorithm,
    Config,
    Context,
    Layer,
    Operand,
    Preparation,
    Rewrite,
    TensorTransformationParams,
    Transformation,
)

__all__ = [
    "Algorithm",
    "Array",
    "Buffer",
    "Config",
    "Context",
    "DType",
    "Form",
    "Histogram",
    "Layer",
    "Measure",
    "Measurements",
    "Model",
    "Moments",
    "Operand",
    "Operator",
    "Options",
    "Peaks",
    "Preparation",
    "Products",
    "Range",
    "Request",
    "Rewrite",
    "Role",
    "Subgraph",
    "Tensor",
    "TensorTransformationParams",
    "Transformation",
    "Weights",
]
