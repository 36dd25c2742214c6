"""The interface for plug-ins. The built-in ones import nothing else. See docs/plugins.md."""

from ptq.analysis.gates import GatedActivation, gate_of, is_only_scaled
from ptq.analysis.masks import before_softmax, is_mask_cast, is_mask_fill
from ptq.analysis.normalizations import (
    Variance,
    follows_mean,
    is_centred_square,
    is_row_statistic,
    normalized_stream,
    variance_of,
)
from ptq.analysis.probing import probed, scalar
from ptq.analysis.roles import find_roles, may_hold_tokens
from ptq.calibration import (
    Histogram,
    Measure,
    Measurements,
    Moments,
    Peaks,
    Products,
    Range,
    Reaches,
    Request,
)
from ptq.calibration.drift import Drift
from ptq.calibration.variation import Variation
from ptq.graph import Array, Buffer, DType, Editor, Form, Model, Operator, Options, Subgraph, Tensor
from ptq.graph.editing import ModelEditor, OpBuilder
from ptq.ops import Precision, Role, Scale, Weights, bias_of, spec_of, weights_of
from ptq.ops.geometry import Side, reduced_axes, sides_of, sliced_ranges
from ptq.ops.weights import Patches
from ptq.passes import Pass, PassContext, Rewrite
from ptq.planning.algorithm import (
    Algorithm,
    Config,
    Context,
    Layer,
    Operand,
    TensorTransformationParams,
    Transformation,
)
from ptq.planning.layers import with_room
from ptq.planning.methods import ActivationRange, Methods, Rounding, SharedWeights, WeightRange
from ptq.targets import Status

__all__ = [
    "ActivationRange",
    "Algorithm",
    "Array",
    "Buffer",
    "Config",
    "Context",
    "DType",
    "Drift",
    "Editor",
    "Form",
    "GatedActivation",
    "Histogram",
    "Layer",
    "Measure",
    "Measurements",
    "Methods",
    "Model",
    "ModelEditor",
    "Moments",
    "OpBuilder",
    "Operand",
    "Operator",
    "Options",
    "Pass",
    "PassContext",
    "Patches",
    "Peaks",
    "Precision",
    "Products",
    "Range",
    "Reaches",
    "Request",
    "Rewrite",
    "Role",
    "Rounding",
    "Scale",
    "SharedWeights",
    "Side",
    "Status",
    "Subgraph",
    "Tensor",
    "TensorTransformationParams",
    "Transformation",
    "Variance",
    "Variation",
    "WeightRange",
    "Weights",
    "before_softmax",
    "bias_of",
    "find_roles",
    "follows_mean",
    "gate_of",
    "is_centred_square",
    "is_mask_cast",
    "is_mask_fill",
    "is_only_scaled",
    "is_row_statistic",
    "may_hold_tokens",
    "normalized_stream",
    "probed",
    "reduced_axes",
    "scalar",
    "sides_of",
    "sliced_ranges",
    "spec_of",
    "variance_of",
    "weights_of",
    "with_room",
]
