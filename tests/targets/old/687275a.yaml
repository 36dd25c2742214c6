# The built-in targets of commit 687275a, each after a line with its name. Never edit them.
--- # ethos-u
# Arm's Ethos-U NPUs: what the Vela compiler places on an Ethos-U55, with nothing left for the CPU.
extends: litert
io: [int8, int16, uint8]
needs_int64_bias: []
kernels:
  - {mode: static, weights: [int4, int2], runs: false, why: Vela reads no weights of fewer than 8 bits}
  - {activations: int16, ops: [BATCH_MATMUL, GELU, PRELU], runs: false}
  - runs: false
    why: Vela leaves this operator to the CPU
    except_ops: [ABS, ADD, ARG_MAX, AVERAGE_POOL_2D, BATCH_MATMUL, CONCATENATION, CONV_2D,
      DEPTHWISE_CONV_2D, ELU, EXP, EXPAND_DIMS, FULLY_CONNECTED, GELU, HARD_SWISH, LEAKY_RELU, LOG,
      LOGISTIC, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, PACK, PAD, PADV2, PRELU,
      QUANTIZE, REDUCE_MAX, REDUCE_MIN, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, RESHAPE,
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, RSQRT, SLICE, SOFTMAX, SPLIT, SPLIT_V,
      SQUARED_DIFFERENCE, SQUEEZE, STRIDED_SLICE, SUB, SUM, TANH, TILE, TRANSPOSE, TRANSPOSE_CONV,
      UNPACK]
  - {mode: [float, weight_only, dynamic], runs: false, why: the NPU does not compute in float}
  - mode: plain
    except_ops: [ADD, EXPAND_DIMS, MIRROR_PAD, MUL, RESHAPE, SQUEEZE, SUB, SUM]
    runs: false
    why: Vela leaves this operator to the CPU
--- # litert
# LiteRT (TensorFlow Lite) on a CPU, with its default delegate or without.
#
# The last entry that covers an operator decides. An entry without `ops` covers every operator
# that has such a kernel at all: see docs/operators.md.
needs_int64_bias: DEPTHWISE_CONV_2D
kernels:
  - {mode: [float, plain]}

  # A DEQUANTIZE in front of the float kernel. It reads no blocks.
  - {mode: weight_only}
  - {mode: weight_only, granularity: block, runs: false, why: DEQUANTIZE cannot read blocks}

  - {mode: dynamic, weights: [int8, uint8], granularity: tensor}
  - mode: dynamic
    ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV, BATCH_MATMUL, EMBEDDING_LOOKUP]
    weights: int8
    granularity: channel
  - mode: dynamic
    ops: [CONV_2D, FULLY_CONNECTED, EMBEDDING_LOOKUP]
    weights: int4
    granularity: [tensor, channel]
  - {mode: dynamic, ops: [FULLY_CONNECTED, EMBEDDING_LOOKUP], weights: int4, granularity: block}
  - {mode: dynamic, ops: [FULLY_CONNECTED, EMBEDDING_LOOKUP], weights: int2, granularity: [tensor, channel]}
  - mode: dynamic
    ops: DEPTHWISE_CONV_2D
    granularity: tensor
    runs: false
    why: its dynamic kernel needs a scale for each channel

  - {mode: static, weights: none}
  - {mode: static, weights: int8, granularity: tensor}
  - {mode: static, weights: uint8, granularity: tensor, activations: uint8}
  - {mode: static, ops: [LSTM, UNIDIRECTIONAL_SEQUENCE_LSTM, SVDF], activations: int16, runs: false}
  - mode: static
    ops: [RNN, UNIDIRECTIONAL_SEQUENCE_RNN, BIDIRECTIONAL_SEQUENCE_RNN, BIDIRECTIONAL_SEQUENCE_LSTM]
    runs: false
  - mode: static
    ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV]
    weights: int8
    granularity: channel
  - mode: static
    ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED]
    weights: int4
    granularity: [tensor, channel]
  - {mode: static, ops: FULLY_CONNECTED, weights: int2, granularity: [tensor, channel], activations: int8}
  - {ops: DEPTHWISE_CONV_2D, weights: int4, activations: int16, runs: false, why: its 16-bit kernel misreads int4 weights}
  - mode: static
    ops: DIV
    runs: false
    why: its integer kernels are wrong for some values, and fail on a divisor that rounds to 0
  - mode: static
    ops: [GREATER, GREATER_EQUAL, LESS, LESS_EQUAL]
    activations: int8
    runs: false
    why: its int8 kernel cannot tell close values apart
  - {mode: static, ops: [EQUAL, NOT_EQUAL], runs: false, why: its integer kernels take close values for equal}
--- # nnef
# Khronos' NNEF: what nnef-tools converts with its quantization parameters intact.
extends: litert
bias_16x8: int32
needs_int64_bias: []
kernels:
  - {weights: [int4, int2], runs: false, why: nnef-tools reads no weights of fewer than 8 bits}
  - {mode: weight_only, runs: false, why: nnef-tools widens such weights and drops their scales}
  - {mode: weight_only, weights: float16}
  - {mode: static, ops: TRANSPOSE_CONV, runs: false, why: nnef-tools drops some of its scales}
  - {mode: static, ops: DEQUANTIZE, runs: false, why: nnef-tools cannot turn integer activations into float}
  - runs: false
    why: nnef-tools does not convert this operator
    except_ops: [ABS, ADD, ADD_N, ARG_MAX, ARG_MIN, AVERAGE_POOL_2D, BATCH_MATMUL, CAST, CEIL,
      CONCATENATION, CONV_2D, CONV_3D, COS, DEPTHWISE_CONV_2D, DEQUANTIZE, DIV, ELU, EQUAL, EXP,
      EXPAND_DIMS, FLOOR, FULLY_CONNECTED, GATHER, GREATER, GREATER_EQUAL, L2_NORMALIZATION,
      LEAKY_RELU, LESS, LESS_EQUAL, LOCAL_RESPONSE_NORMALIZATION, LOG, LOGICAL_AND, LOGICAL_NOT,
      LOGICAL_OR, LOGISTIC, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, NEG, NOT_EQUAL,
      PACK, PAD, POW, PRELU, QUANTIZE, REDUCE_ALL, REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, RELU, RELU6,
      RESHAPE, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, ROUND, RSQRT, SELECT, SIN, SLICE, SOFTMAX,
      SPLIT, SPLIT_V, SQRT, SQUARE, SQUEEZE, STRIDED_SLICE, SUB, SUM, TANH, TILE, TRANSPOSE,
      TRANSPOSE_CONV, UNPACK]
--- # tflite-micro
# TensorFlow Lite for Microcontrollers, with its reference kernels.
extends: litert
same_scale: RELU6
needs_int64_bias: [DEPTHWISE_CONV_2D, TRANSPOSE_CONV]
kernels:
  - {mode: dynamic, runs: false, why: TFLite Micro has no kernels for integer weights with float activations}
  - {mode: dynamic, ops: EMBEDDING_LOOKUP, weights: int8, granularity: tensor}

  - {mode: weight_only, runs: false, why: TFLite Micro's DEQUANTIZE reads only 8 or 16 bits with one scale}
  - {mode: weight_only, weights: [int8, uint8, int16], granularity: tensor}

  - {activations: uint8, except_ops: [QUANTIZE, DEQUANTIZE], runs: false, why: TFLite Micro has no uint8 kernels}
  - {mode: static, weights: int2, runs: false}
  - {mode: static, weights: int4, activations: int16, runs: false}
  - {mode: static, ops: FULLY_CONNECTED, weights: int4, granularity: channel, runs: false}
  - {mode: static, ops: BATCH_MATMUL, weights: int8, activations: int16, runs: false}
  - {mode: static, ops: UNIDIRECTIONAL_SEQUENCE_LSTM, weights: int8, granularity: tensor, activations: int16}
  - {mode: static, ops: [EXP, LOG, SQRT], runs: false}
  - {mode: static, ops: SPACE_TO_BATCH_ND, runs: false, why: TFLite Micro's integer kernel pads with the wrong value}
  - activations: int16
    ops: [BATCH_TO_SPACE_ND, FILL, GATHER, GATHER_ND, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL,
      MIRROR_PAD, REDUCE_MAX, REDUCE_MIN, RESIZE_BILINEAR]
    runs: false

  - mode: plain
    ops: [ABS, ARG_MAX, ARG_MIN, BATCH_TO_SPACE_ND, DEPTH_TO_SPACE, EXPAND_DIMS, GATHER, GATHER_ND,
      MEAN, MIRROR_PAD, REDUCE_MAX, REDUCE_MIN, RESIZE_NEAREST_NEIGHBOR, SELECT_V2,
      SPACE_TO_BATCH_ND, SPACE_TO_DEPTH, SUM, TRANSPOSE]
    runs: false

  - runs: false
    why: TFLite Micro does not have this operator
    except_ops: [ABS, ADD, ADD_N, ARG_MAX, ARG_MIN, ASSIGN_VARIABLE, AVERAGE_POOL_2D, BATCH_MATMUL,
      BATCH_TO_SPACE_ND, BROADCAST_ARGS, BROADCAST_TO, CALL_ONCE, CAST, CEIL, CONCATENATION,
      CONV_2D, COS, CUMSUM, DEPTHWISE_CONV_2D, DEPTH_TO_SPACE, DEQUANTIZE, DIV,
      DYNAMIC_UPDATE_SLICE, ELU, EMBEDDING_LOOKUP, EQUAL, EXP, EXPAND_DIMS, FILL, FLOOR, FLOOR_DIV,
      FLOOR_MOD, FULLY_CONNECTED, GATHER, GATHER_ND, GREATER, GREATER_EQUAL, HARD_SWISH, IF,
      L2_NORMALIZATION, L2_POOL_2D, LEAKY_RELU, LESS, LESS_EQUAL, LOG, LOGICAL_AND, LOGICAL_NOT,
      LOGICAL_OR, LOGISTIC, LOG_SOFTMAX, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, NEG,
      NOT_EQUAL, PACK, PAD, PADV2, PRELU, QUANTIZE, READ_VARIABLE, REDUCE_ALL, REDUCE_MAX,
      REDUCE_MIN, RELU, RELU6, RESHAPE, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, REVERSE_V2, ROUND,
      RSQRT, SELECT_V2, SHAPE, SIN, SLICE, SOFTMAX, SPACE_TO_BATCH_ND, SPACE_TO_DEPTH, SPLIT,
      SPLIT_V, SQRT, SQUARE, SQUARED_DIFFERENCE, SQUEEZE, STRIDED_SLICE, SUB, SUM, SVDF, TANH,
      TRANSPOSE, TRANSPOSE_CONV, UNIDIRECTIONAL_SEQUENCE_LSTM, UNPACK, VAR_HANDLE, WHILE, ZEROS_LIKE]
  - ops: CUSTOM
    runs: false
    why: "it is a custom operator; if your firmware registers it, extend the target with `kernels: [{ops: CUSTOM}]`"
--- # tvm
# Apache TVM, through the TFLite importer of Relax.
extends: litert
bias_16x8: int32
needs_int64_bias: []
kernels:
  - {mode: dynamic, runs: false, why: TVM imports no integer weights with float activations}
  - {mode: weight_only, runs: false, why: TVM imports no DEQUANTIZE of integer constants}
  - {mode: weight_only, weights: float16}
  - {mode: static, weights: [int4, int2], runs: false, why: TVM reads no weights of fewer than 8 bits}
  - mode: static
    runs: false
    why: TVM imports this operator only in float
    except_ops: [ABS, ADD, AVERAGE_POOL_2D, CONCATENATION, CONV_2D, DEPTHWISE_CONV_2D, DEQUANTIZE,
      EXP, FULLY_CONNECTED, GREATER, GREATER_EQUAL, HARD_SWISH, LEAKY_RELU, LESS, LESS_EQUAL, LOG,
      LOGISTIC, LOG_SOFTMAX, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MUL, QUANTIZE, REDUCE_MAX,
      REDUCE_MIN, REDUCE_PROD, RELU, RELU6, RELU_N1_TO_1, RESHAPE, RESIZE_BILINEAR, RSQRT, SOFTMAX,
      SQRT, SQUARED_DIFFERENCE, SUB, SUM, TANH]
  - ops: BATCH_MATMUL
    weights: [float16, int8, int4, int2]
    runs: false
    why: TVM imports it only with two computed operands
  - runs: false
    why: TVM does not import this operator, or computes it wrongly
    ops: [ASSIGN_VARIABLE, BATCH_TO_SPACE_ND, BIDIRECTIONAL_SEQUENCE_LSTM,
      BIDIRECTIONAL_SEQUENCE_RNN, CUSTOM, DYNAMIC_UPDATE_SLICE, EMBEDDING_LOOKUP, EXPAND_DIMS,
      GATHER_ND, IF, LSTM, READ_VARIABLE, RNN, SCATTER_ND, SPACE_TO_BATCH_ND, STABLEHLO_COMPOSITE,
      SVDF, TRANSPOSE_CONV, UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN, WHILE]
