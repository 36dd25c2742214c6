# Apache TVM, through the TFLite importer of Relax.
extends: litert
unread: []
bias_16x8: int32
int16_tables: []
slow: []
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
  - runs: false
    why: TVM does not import this operator, or computes it wrongly
    ops: [ASSIGN_VARIABLE, BATCH_TO_SPACE_ND, BIDIRECTIONAL_SEQUENCE_LSTM,
      BIDIRECTIONAL_SEQUENCE_RNN, CONV_3D_TRANSPOSE, CUSTOM, DYNAMIC_UPDATE_SLICE, EMBEDDING_LOOKUP, EXPAND_DIMS,
      GATHER_ND, IF, LSTM, READ_VARIABLE, RNN, SCATTER_ND, SPACE_TO_BATCH_ND, STABLEHLO_COMPOSITE,
      SVDF, TRANSPOSE_CONV, UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN, WHILE]
limits:
  - ops: BATCH_MATMUL
    when: {constant_count: {above: 0}}
    why: TVM imports it only with two computed operands
