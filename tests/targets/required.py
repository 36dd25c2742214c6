"""What each target must accept. Without this, a target that refused everything would pass."""

from pathlib import Path

from ptq import Quantizer
from ptq.errors import RecipeError
from ptq.formats import model_bytes, read_model
from ptq.ops import weights_of
from tests.builder import Net, small_cnn
from tests.ops.cases import CASES
from tests.shortcuts import extended
from tests.targets.layers import LAYERS

STATIC = ["int8-static", "int16x8"]
INT4_STATIC = extended("int8-static", {"weights": {"dtype": "int4"}})
_INT2_DYNAMIC = extended("int8-dynamic", {"weights": {"dtype": "int2"}})
_FLOAT_ACTIVATIONS = ["int8-dynamic", "int4-dynamic", "int8-weight-only", "fp16"]
RECIPES = {
    "ethos-u55": STATIC,
    "ethos-u85": STATIC,
    "gpu": ["int8-static", *_FLOAT_ACTIVATIONS],
    "litert-2.14": [*STATIC, INT4_STATIC, *_FLOAT_ACTIVATIONS, "int4-weight-only"],
    "litert-js": [*STATIC, INT4_STATIC, *_FLOAT_ACTIVATIONS, "int4-weight-only", _INT2_DYNAMIC],
    "mediapipe": [*STATIC, INT4_STATIC, *_FLOAT_ACTIVATIONS, _INT2_DYNAMIC],
    "qnn": [*STATIC, INT4_STATIC],
    "tflite-micro": [*STATIC, "int8-dynamic"],
    "tvm": STATIC,
}
"""The recipes with which each target is tested."""

_EVERYWHERE = """
    ABS ADD ADD:constant AVERAGE_POOL_2D CONCATENATION CONV_2D CONV_2D:grouped DEPTHWISE_CONV_2D
    FULLY_CONNECTED FULLY_CONNECTED:no_bias HARD_SWISH LEAKY_RELU LOGISTIC MAXIMUM MAX_POOL_2D MEAN
    MINIMUM MUL MUL:constant REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RSQRT SOFTMAX
    SQUARED_DIFFERENCE STABLEHLO_COMPOSITE SUB SUM TANH
"""
_BUT_TVM = """
    ARG_MAX BATCH_MATMUL BATCH_MATMUL:adjoint BATCH_MATMUL:weights ELU EXPAND_DIMS GATHER GELU
    MIRROR_PAD PACK PAD PADV2 PRELU RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPLIT SPLIT_V SQUEEZE
    STRIDED_SLICE TRANSPOSE TRANSPOSE_CONV UNPACK
"""
_LAYERS = """
    cnn dead_channel dense_flattening dense_merging_rows dense_rank_3 dense_rank_5 free_batch
    groups_of_one pointwise_stride_2 relu6 transposed_with_relu6 twelve_groups
"""
_REQUIRED = {
    "ethos-u55": _EVERYWHERE + _BUT_TVM + """
        EXP LOG RELU_0_TO_1 RELU_N1_TO_1 TILE UNIDIRECTIONAL_SEQUENCE_LSTM
    """,
    "ethos-u85": _EVERYWHERE + _BUT_TVM + """
        EXP GATHER:table GREATER GREATER_EQUAL LESS LESS_EQUAL LOG RELU_0_TO_1 RELU_N1_TO_1 SELECT
        SELECT_V2 TILE UNIDIRECTIONAL_SEQUENCE_LSTM
    """,
    "gpu": _EVERYWHERE + _BUT_TVM + _LAYERS + """
        ARG_MIN ASSIGN_VARIABLE BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE
        EMBEDDING_LOOKUP EXP FILL GATHER:table GATHER_ND GATHER_ND:table IF L2_NORMALIZATION LOG
        LOG_SOFTMAX READ_VARIABLE RELU_0_TO_1 RELU_N1_TO_1 SCATTER_ND SELECT SELECT_V2 SHAPE
        SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQRT TILE TOPK_V2 WHILE dense_computed_weights
    """,
    "litert-2.14": _EVERYWHERE + _BUT_TVM + _LAYERS + """
        ARG_MIN ASSIGN_VARIABLE BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE
        EMBEDDING_LOOKUP EXP FILL GATHER:table GATHER_ND GATHER_ND:table GREATER_EQUAL IF
        L2_NORMALIZATION LESS LOG_SOFTMAX READ_VARIABLE REDUCE_PROD RELU_0_TO_1 RELU_N1_TO_1
        REVERSE_SEQUENCE SCATTER_ND SELECT SELECT_V2 SHAPE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SVDF
        TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_LSTM WHILE
    """,
    "litert-js": """
        ADD BATCH_MATMUL:weights CONV_2D EMBEDDING_LOOKUP FULLY_CONNECTED STABLEHLO_COMPOSITE WHILE
    """,
    "mediapipe": """
        ADD BATCH_MATMUL:weights CONV_2D EMBEDDING_LOOKUP FULLY_CONNECTED STABLEHLO_COMPOSITE
    """,
    "qnn": _EVERYWHERE + _BUT_TVM + _LAYERS + """
        ARG_MIN BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EMBEDDING_LOOKUP EXP FILL GATHER:table
        GATHER_ND GATHER_ND:table GREATER GREATER_EQUAL L2_NORMALIZATION LESS LESS_EQUAL LOG
        LOG_SOFTMAX REDUCE_PROD RELU_0_TO_1 RELU_N1_TO_1 SELECT SELECT_V2 SHAPE SPACE_TO_BATCH_ND
        SPACE_TO_DEPTH SQRT TILE TOPK_V2
    """,
    "tflite-micro": _EVERYWHERE + _BUT_TVM + """
        ARG_MIN ASSIGN_VARIABLE BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE
        EMBEDDING_LOOKUP FILL GATHER:table GATHER_ND GATHER_ND:table IF L2_NORMALIZATION LOG_SOFTMAX
        READ_VARIABLE SELECT SELECT_V2 SHAPE SPACE_TO_DEPTH SVDF UNIDIRECTIONAL_SEQUENCE_LSTM WHILE
    """,
    "tvm": _EVERYWHERE + """
        EXP GREATER GREATER_EQUAL LESS LESS_EQUAL LOG LOG_SOFTMAX REDUCE_PROD RELU_N1_TO_1 SQRT
    """,
}  # fmt: skip
REQUIRED = {target: keys.split() for target, keys in _REQUIRED.items()}
"""The MODELS that a target must accept with each recipe, and make static with int8-static."""


_FILES = {"mediapipe": Path(__file__).with_name("mediapipe.yaml")}


def _cnn(net):
    model, net.data = small_cnn(count=4)
    return read_model(model)


MODELS = {"cnn": _cnn, **LAYERS, **CASES}


def accepted(key, target, recipes=None):
    """A float model, its samples, and each distinct result for the target, with its report.

    Fails if the target refuses, or leaves in float, what it is required to accept.
    """
    net = Net(count=4)
    model = MODELS[key](net)
    content, results = model_bytes(model), {}
    # Without weights, only static recipes change a model. TFLite Micro also runs it in float.
    tries_all = any(map(weights_of, model.operators)) or target == "tflite-micro"
    is_required = target == "litert" or key in REQUIRED[target]
    quantizer, source = Quantizer(content), _FILES.get(target, target)
    for recipe in recipes or RECIPES[target]:
        if not tries_all and recipe not in STATIC:
            continue
        try:
            result = quantizer.quantize(recipe, net.data, target=source, check=False)
        except RecipeError as error:
            assert f"cannot run on {target}" in str(error) and not is_required, error
            continue
        if recipe == "int8-static" and key in REQUIRED.get(target, ()):
            assert any(op.got.startswith("static") for op in result.report.operators), key
        results[result.to_bytes()] = result.report
    return content, net.data, results
