"""The oldest runtime that computes an operator correctly, in TensorFlow Lite's numbering.

From 2.7 to 2.22 the table below and `releases` in common.yaml hold what each release did with a
small model around each operator, with its default delegate and without. Earlier entries are the
ones that TensorFlow states.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import numpy as np

from ptq.graph import DType, Form, Model, Operator, Tensor
from ptq.ops.precision import Precision, precision_of
from ptq.ops.recurrent import is_beyond_litert
from ptq.ops.versions import needed_version
from ptq.targets.limits import Limit, common_limits

Runtime = tuple[int, ...]
OLDEST: Runtime = (1, 14)

_VERSIONS = {
    (1, 15): "DEQUANTIZE 3, GATHER 3, HARD_SWISH 1, IF 1, MUL 3, QUANTIZE 2, SPARSE_TO_DENSE 3, "
    "SUM 2, TRANSPOSE 3, WHILE 1",
    (2, 0): "FULLY_CONNECTED 5",
    (2, 1): "DEPTH_TO_SPACE 1, FULLY_CONNECTED 6, NON_MAX_SUPPRESSION_V4 1, "
    "NON_MAX_SUPPRESSION_V5 1, RELU 2, SCATTER_ND 1, STRIDED_SLICE 3",
    (2, 2): "DENSIFY 1, DEPTHWISE_CONV_2D 4, DEQUANTIZE 4, RESIZE_BILINEAR 3, REVERSE_V2 2, "
    "SEGMENT_SUM 1, SELECT_V2 1, STRIDED_SLICE 4, SVDF 3, TILE 2, TRANSPOSE_CONV 2, UNPACK 3",
    (2, 3): "AVERAGE_POOL_2D 3, BATCH_MATMUL 1, BATCH_TO_SPACE_ND 3, "
    "BIDIRECTIONAL_SEQUENCE_RNN 3, CONCATENATION 3, CONV_2D 4, DEPTHWISE_CONV_2D 5, DIV 2, "
    "EQUAL 3, FILL 2, FULLY_CONNECTED 7, GATHER_ND 2, LEAKY_RELU 2, LOGISTIC 3, LSTM 4, "
    "MAXIMUM 3, MAX_POOL_2D 3, MINIMUM 3, MIRROR_PAD 2, MUL 4, NOT_EQUAL 3, PACK 3, "
    "RESIZE_NEAREST_NEIGHBOR 3, RNN 3, SOFTMAX 3, SPACE_TO_BATCH_ND 3, SPLIT 4, SPLIT_V 2, SUB 3, "
    "SVDF 4, TANH 3, TRANSPOSE 4, TRANSPOSE_CONV 3, UNIDIRECTIONAL_SEQUENCE_LSTM 3, "
    "UNIDIRECTIONAL_SEQUENCE_RNN 3, UNPACK 4",
    (2, 4): "ABS 2, ADD 3, BATCH_MATMUL 3, CONV_2D 5, CUMSUM 1, GATHER 4, MEAN 3, PAD 3, PADV2 3, "
    "RESIZE_NEAREST_NEIGHBOR 4, SLICE 4, SUB 4, TRANSPOSE 5",
    (2, 5): "ABS 3, BATCH_MATMUL 4, BROADCAST_TO 1, CALL_ONCE 1, COMPLEX_ABS 1, CONV_3D 1, "
    "DEPTH_TO_SPACE 2, FILL 3, GATHER 5, GATHER_ND 3, HASHTABLE 1, HASHTABLE_FIND 1, "
    "HASHTABLE_IMPORT 1, HASHTABLE_SIZE 1, IMAG 1, REAL 1, REDUCE_MAX 3, REDUCE_MIN 3, RELU 3, "
    "RELU6 3, RESIZE_BILINEAR 4, REVERSE_V2 3, RFFT2D 1, RSQRT 2, SLICE 5, SQUARED_DIFFERENCE 2, "
    "SQUEEZE 2, STRIDED_SLICE 5",
    (2, 6): "ABS 4, ADD 4, ASSIGN_VARIABLE 1, BROADCAST_ARGS 1, CONV_3D_TRANSPOSE 1, MUL 5, PAD 4, "
    "PADV2 4, READ_VARIABLE 1, REDUCE_ALL 1, REDUCE_PROD 2, STRIDED_SLICE 6, VAR_HANDLE 1",
    (2, 7): "CAST 2, DEQUANTIZE 5, QUANTIZE 3",
    (2, 8): "BUCKETIZE 1, CAST 3, MULTINOMIAL 1, RANDOM_STANDARD_NORMAL 1, RANDOM_UNIFORM 1, "
    "TILE 3, WHERE 2",
    (2, 9): "ARG_MAX 3, ARG_MIN 3, CAST 4, CONV_2D 6, DYNAMIC_UPDATE_SLICE 1, GELU 1",
    (2, 10): "ATAN2 1, RELU_0_TO_1 1, UNSORTED_SEGMENT_MAX 1, UNSORTED_SEGMENT_PROD 1, "
    "UNSORTED_SEGMENT_SUM 1",
    (2, 11): "MUL 6, SIGN 1, UNSORTED_SEGMENT_MIN 1",
    (2, 12): "ABS 5, CONV_2D 7, FILL 4, SELECT 3, SIGN 2, TRANSPOSE 6, "
    "UNIDIRECTIONAL_SEQUENCE_LSTM 4",
    (2, 13): "ADD 5, BATCH_TO_SPACE_ND 4, BITCAST 1, BITWISE_XOR 1, CAST 5, DEPTHWISE_CONV_2D 7, "
    "EQUAL 4, EXP 2, FLOOR_DIV 3, FLOOR_MOD 2, FULLY_CONNECTED 10, GATHER 6, GATHER_ND 4, "
    "GREATER_EQUAL 3, LESS 3, MIRROR_PAD 3, MUL 7, RIGHT_SHIFT 1, SPACE_TO_BATCH_ND 4, TOPK_V2 3, "
    "TRANSPOSE_CONV 4",
    (2, 14): "CONCATENATION 4, PACK 4, RANGE 2, SELECT 4, SELECT_V2 2, SLICE 6, STRIDED_SLICE 7",
    (2, 15): "CAST 6, CONV_2D 8, DILATE 1, FULLY_CONNECTED 11, GATHER 7, LOG 2, REDUCE_WINDOW 1, "
    "RSQRT 3, STABLEHLO_RNG_BIT_GENERATOR 1, STABLEHLO_SCATTER 1, TRANSPOSE_CONV 5",
    (2, 16): "GATHER_ND 5, STABLEHLO_ADD 1, STABLEHLO_GATHER 1, STABLEHLO_MAXIMUM 1, "
    "STABLEHLO_MINIMUM 1, STABLEHLO_MULTIPLY 1, STABLEHLO_PAD 1, STABLEHLO_REDUCE_WINDOW 1",
    (2, 17): "FULLY_CONNECTED 12",
    (2, 18): "DEQUANTIZE 6, DYNAMIC_UPDATE_SLICE 2, EMBEDDING_LOOKUP 4, FULLY_CONNECTED 13, "
    "STABLEHLO_AND 1, STABLEHLO_COMPOSITE 1, STABLEHLO_SHIFT_LEFT 1",
    (2, 19): "CAST 7, DYNAMIC_UPDATE_SLICE 3, STABLEHLO_CASE 1",
    (2, 20): "DYNAMIC_UPDATE_SLICE 4, PAD 5, PADV2 5, TRANSPOSE 7",
    (2, 21): "CAST 8, CONCATENATION 5, DEQUANTIZE 7, DYNAMIC_UPDATE_SLICE 5, EMBEDDING_LOOKUP 5, "
    "EQUAL 5, FULLY_CONNECTED 14, NOT_EQUAL 4, QUANTIZE 4, SLICE 7, SQRT 2",
    (2, 22): "ADD 6, BROADCAST_TO 4, CAST 9, CONCATENATION 6, COS 2, DEQUANTIZE 8, "
    "DYNAMIC_UPDATE_SLICE 6, FILL 5, GATHER 8, GATHER_ND 6, GELU 3, MUL 8, PACK 5, PAD 6, PADV2 6, "
    "QUANTIZE 5, REVERSE_V2 4, SIN 2, SLICE 8, SOFTMAX 4, SPLIT 5, SPLIT_V 3, TRANSPOSE 8, "
    "UNPACK 5",
    (2, 23): "BATCH_MATMUL 5, BROADCAST_TO 5, CAST 10, DEQUANTIZE 10, EMBEDDING_LOOKUP 6, "
    "FULLY_CONNECTED 15, GREATER 3",
}
"""For each runtime, the first version of each operator that needs it."""


def parse_release(text: str) -> Runtime:
    """Turns "2.14" into (2, 14)."""
    return tuple(map(int, text.split(".")))


def needed_runtime(model: Model) -> str | None:
    """The oldest runtime for a model, such as "2.17.0". None if only TFLite Micro runs it."""
    if any(map(is_beyond_litert, model.operators)):
        return None
    return "{}.{}.0".format(*max(map(first_runtime, model.operators), default=OLDEST))


def first_runtime(
    op: Operator, precision: Precision | None = None, bias: DType | None = None
) -> Runtime:
    """The oldest runtime for an operator as it is, or in a precision and with a type of bias."""
    version = needed_version(op, precision, bias)
    found = [runtime for first, runtime in _by_kind()[op.kind] if first <= version]
    if precision and precision.mode == "weight_only":
        found.append(first_runtime(_widening(precision)))
    precision = precision or precision_of(op)
    for runtime, feature in _features_of(op.kind, precision):
        if feature.applies(op, precision):
            found.append(runtime)
    return max(found, default=OLDEST)


@cache
def _widening(precision: Precision) -> Operator:
    """The DEQUANTIZE that stands before a weight-only operator."""
    assert precision.weights is not None
    count = 1 if precision.granularity == "tensor" else 2 if precision.granularity else 0
    scale = np.ones(count, np.float32)
    weights = Tensor("", (2,), Form(precision.weights, scale, axis=0 if scale.size > 1 else None))
    return Operator("DEQUANTIZE", [weights], [Tensor("", (2,))])


@cache
def _features_of(kind: str, precision: Precision) -> list[tuple[Runtime, Limit]]:
    """The entries under `releases` in common.yaml that cover an operator, with their releases."""
    return [
        (parse_release(release), feature)
        for release, features in common_limits().releases.items()
        for feature in features
        if feature.covers(kind, precision)
    ]


@cache
def _by_kind() -> defaultdict[str, list[tuple[int, Runtime]]]:
    found: defaultdict[str, list[tuple[int, Runtime]]] = defaultdict(list)
    for runtime, entries in _VERSIONS.items():
        for kind, version in map(str.split, entries.split(", ")):
            found[kind].append((int(version), runtime))
    return found
