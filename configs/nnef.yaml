# Khronos' NNEF: what nnef-tools converts with its quantization parameters intact.
extends: litert
unread: []
bias_16x8: int32
slow: []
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
