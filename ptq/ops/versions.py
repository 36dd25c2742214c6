"""The version and options that select an operator's kernel, and the runtime that first had it."""

from collections.abc import Callable
from functools import lru_cache

from ptq.graph import DType, Operator, Options
from ptq.ops.precision import Precision, precision_of
from ptq.ops.table import CONVERSIONS, OPERATORS, bias_of, spec_of

Condition = Callable[[Operator, Precision], object]


def _weights(dtype: DType, activations: DType | None = None) -> Condition:
    return lambda _, p: p.weights is dtype and activations in (None, p.activations)


def _input(dtype: DType) -> Condition:
    return lambda op, _: op.operands[0].dtype is dtype


def _option(name: str) -> Condition:
    return lambda op, _: op.option(name) not in (None, False, "FLOAT32")


def _hybrid_per_channel(op: Operator, precision: Precision) -> bool:
    return precision.mode == "dynamic" and precision.granularity != "tensor"


def _amplifies(op: Operator, _: Precision) -> bool:
    a, b = (tensor.form.step for tensor in op.operands)
    return a * b >= op.outputs[0].form.step


_ASYMMETRIC = _option("asymmetric_quantize_inputs")
_BIAS_TYPE = _option("quantized_bias_type")
_FEATURES: dict[str, dict[int, Condition]] = {
    "CONV_2D": {5: _hybrid_per_channel, 7: _weights(DType.INT4), 8: _BIAS_TYPE},
    "DEPTHWISE_CONV_2D": {7: _weights(DType.INT4)},
    "FULLY_CONNECTED": {
        9: _ASYMMETRIC,
        10: _weights(DType.INT4),
        11: _BIAS_TYPE,
        12: _hybrid_per_channel,
        13: _weights(DType.INT4, DType.INT16),
        14: _weights(DType.INT2),
    },
    "TRANSPOSE_CONV": {3: lambda op, _: op.input(3), 5: _BIAS_TYPE},
    "BATCH_MATMUL": {4: _ASYMMETRIC},
    "EMBEDDING_LOOKUP": {
        4: lambda op, p: _hybrid_per_channel(op, p) or p.weights is DType.INT4,
        5: _weights(DType.INT2),
    },
    "LSTM": {4: _ASYMMETRIC},
    "SVDF": {4: _ASYMMETRIC},
    **{kind: {3: _ASYMMETRIC} for kind in OPERATORS if kind.endswith(("_LSTM", "RNN"))},
    "DYNAMIC_UPDATE_SLICE": {3: _input(DType.FLOAT16)},
    "CAST": {5: lambda op, _: DType.FLOAT16 in (op.operands[0].dtype, op.outputs[0].dtype)},
    "MUL": {3: _amplifies},
    "QUANTIZE": {2: lambda op, p: DType.INT16 in (op.operands[0].dtype, op.outputs[0].dtype)},
    "DEQUANTIZE": {
        2: _input(DType.INT8),
        3: lambda op, _: op.operands[0].dtype in (DType.INT16, DType.FLOAT16),
        5: lambda op, _: op.operands[0].form.scale.size > 1,
        6: _input(DType.INT4),
        7: _input(DType.INT2),
    },
}
"""Beyond the version that the table gives: the version that each further feature needs."""

_ALSO_IN_FLOAT = (*CONVERSIONS, "CAST", "DYNAMIC_UPDATE_SLICE")

_OPTION_TABLES = {
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
}

OLDEST_RUNTIME = (1, 14)
_RUNTIMES = {
    (1, 15): "DEQUANTIZE 3, GATHER 3, HARD_SWISH 1, IF 1, MUL 3, QUANTIZE 2, SUM 2, TRANSPOSE 3, "
    "WHILE 1",
    (2, 0): "FULLY_CONNECTED 5",
    (2, 1): "DEPTH_TO_SPACE 1, FULLY_CONNECTED 6, RELU 2, SCATTER_ND 1, STRIDED_SLICE 3",
    (2, 2): "DENSIFY 1, DEPTHWISE_CONV_2D 4, DEQUANTIZE 4, RESIZE_BILINEAR 3, REVERSE_V2 2, "
    "SELECT_V2 1, STRIDED_SLICE 4, SVDF 3, TILE 2, TRANSPOSE_CONV 2, UNPACK 3",
    (2, 3): "AVERAGE_POOL_2D 3, BATCH_MATMUL 1, BATCH_TO_SPACE_ND 3, "
    "BIDIRECTIONAL_SEQUENCE_RNN 3, CONCATENATION 3, CONV_2D 4, DEPTHWISE_CONV_2D 5, DIV 2, "
    "EQUAL 3, FILL 2, FULLY_CONNECTED 7, GATHER_ND 2, LEAKY_RELU 2, LOGISTIC 3, LSTM 4, "
    "MAXIMUM 3, MAX_POOL_2D 3, MINIMUM 3, MIRROR_PAD 2, MUL 4, NOT_EQUAL 3, PACK 3, "
    "RESIZE_NEAREST_NEIGHBOR 3, RNN 3, SOFTMAX 3, SPACE_TO_BATCH_ND 3, SPLIT 4, SPLIT_V 2, SUB 3, "
    "SVDF 4, TANH 3, TRANSPOSE 4, TRANSPOSE_CONV 3, UNIDIRECTIONAL_SEQUENCE_LSTM 3, "
    "UNIDIRECTIONAL_SEQUENCE_RNN 3, UNPACK 4",
    (2, 4): "ABS 2, ADD 3, BATCH_MATMUL 3, CONV_2D 5, GATHER 4, MEAN 3, PAD 3, PADV2 3, "
    "RESIZE_NEAREST_NEIGHBOR 4, SLICE 4, SUB 4, TRANSPOSE 5",
    (2, 5): "ABS 3, BATCH_MATMUL 4, BROADCAST_TO 1, DEPTH_TO_SPACE 2, FILL 3, GATHER 5, "
    "GATHER_ND 3, REDUCE_MAX 3, REDUCE_MIN 3, RELU 3, RELU6 3, RESIZE_BILINEAR 4, REVERSE_V2 3, "
    "RSQRT 2, SLICE 5, SQUARED_DIFFERENCE 2, SQUEEZE 2, STRIDED_SLICE 5",
    (2, 6): "ABS 4, ADD 4, ASSIGN_VARIABLE 1, MUL 5, PAD 4, PADV2 4, READ_VARIABLE 1, "
    "REDUCE_PROD 2, STRIDED_SLICE 6",
    (2, 7): "DEQUANTIZE 5, QUANTIZE 3",
    (2, 8): "TILE 3",
    (2, 9): "ARG_MAX 3, ARG_MIN 3, CONV_2D 6, DYNAMIC_UPDATE_SLICE 1, GELU 1",
    (2, 10): "RELU_0_TO_1 1",
    (2, 11): "CONV_2D 7, DEPTHWISE_CONV_2D 7, FULLY_CONNECTED 10, MUL 6",
    (2, 12): "ABS 5, BATCH_TO_SPACE_ND 4, EXP 2, FILL 4, MIRROR_PAD 3, SELECT 3, SELECT_V2 2, "
    "SPACE_TO_BATCH_ND 4, TRANSPOSE 6, UNIDIRECTIONAL_SEQUENCE_LSTM 4",
    (2, 13): "ADD 5, EQUAL 4, GATHER 6, GATHER_ND 4, GREATER_EQUAL 3, LESS 3, MUL 7, PACK 4, "
    "TOPK_V2 3, TRANSPOSE_CONV 4",
    (2, 14): "CONCATENATION 4, SLICE 6, STRIDED_SLICE 7",
    (2, 15): "CONV_2D 8, FULLY_CONNECTED 11, GATHER 7, LOG 2, RSQRT 3, TRANSPOSE 7, "
    "TRANSPOSE_CONV 5",
    (2, 16): "GATHER_ND 5",
    (2, 17): "DYNAMIC_UPDATE_SLICE 2, FULLY_CONNECTED 12, STABLEHLO_COMPOSITE 1",
    (2, 18): "DEQUANTIZE 6, EMBEDDING_LOOKUP 4, FULLY_CONNECTED 13",
    (2, 19): "DYNAMIC_UPDATE_SLICE 3",
    (2, 20): "DYNAMIC_UPDATE_SLICE 4, PAD 5, PADV2 5",
    (2, 21): "CONCATENATION 5, DEQUANTIZE 7, DYNAMIC_UPDATE_SLICE 5, EMBEDDING_LOOKUP 5, EQUAL 5, "
    "FULLY_CONNECTED 14, NOT_EQUAL 4, QUANTIZE 4, SLICE 7, SQRT 2",
    (2, 22): "DEQUANTIZE 8, DYNAMIC_UPDATE_SLICE 6, TRANSPOSE 8, UNPACK 5",
    (2, 23): "ADD 6, MUL 8",
}
"""For each runtime, the first version of each operator that needs it."""


def select_kernel(op: Operator) -> None:
    """Gives an operator the options and the version that the types of its tensors need."""
    precision, spec = precision_of(op), spec_of(op)
    if precision.mode in ("float", "weight_only") and op.kind not in _ALSO_IN_FLOAT:
        return
    bias = bias_of(op)
    has_narrow_bias = bias is not None and bias.dtype is DType.INT32
    op.options = _options(op.kind, op.options, precision, has_narrow_bias)
    base = spec.hybrid if precision.mode == "dynamic" else spec.version(precision.activations)
    needed = [version for version, has in _FEATURES.get(op.kind, {}).items() if has(op, precision)]
    op.version = max(op.version, base or 1, *needed)


@lru_cache(256)  # Many operators share few options.
def _options(
    kind: str, given: Options | None, precision: Precision, has_narrow_bias: bool
) -> Options | None:
    wanted: dict[str, object] = {}
    if precision.mode == "dynamic":
        # XNNPACK's kernels are asymmetric whatever this says; now the others agree.
        wanted = {"asymmetric_quantize_inputs": True}
    elif precision.activations is DType.INT16:
        bias_type = "INT32" if has_narrow_bias else "FLOAT32"
        wanted = {"pot_scale_int16": False, "quantized_bias_type": bias_type}
    options = Options(_OPTION_TABLES[kind]) if given is None and kind in _OPTION_TABLES else given
    known = {key: value for key, value in wanted.items() if key in (options or ())}
    return options.replace(**known) if options is not None and known else given


def first_runtime(kind: str, version: int) -> tuple[int, int] | None:
    """The oldest runtime that has this version of an operator; None if the table lacks it."""
    if kind not in OPERATORS and kind not in CONVERSIONS:
        return None
    names = {f"{kind} {older}" for older in range(1, min(version, 100) + 1)}
    found = (runtime for runtime, ops in _RUNTIMES.items() if names.intersection(ops.split(", ")))
    return max(found, default=OLDEST_RUNTIME)
