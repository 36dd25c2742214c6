# TensorFlow Lite for Microcontrollers, with its reference kernels.
extends: litert
microcontroller: true
variants: cmsis-nn
unread: [names, signatures, metadata, zero_points]
same_scale: RELU6
needs_int64_bias: [DEPTHWISE_CONV_2D, TRANSPOSE_CONV]
int16_tables: []
lstm_intermediates: false
svdf_int8_state: true
waive: svdf_needs_relu
slow: []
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
limits:
  - id: lstm_variants
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    when: {lstm_feature: [CIFG, peepholes, projection, layer_normalization]}
    why: "{target} has only the plain LSTM, and this one has {lstm_feature}"
  - id: lstm_variants
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    when: {activation: {not: TANH}}
    why: "{target} has only the plain LSTM, and this one has an activation other than TANH"
  - &no_bias
    id: svdf_needs_bias
    ops: SVDF
    mode: [float, weight_only, dynamic]
    when: {lacks_input: 3}
    why: "{target} crashes on an SVDF without a bias"
  # A float SVDF gets a bias when it becomes static.
  - {<<: *no_bias, mode: static, when: {lacks_input: 3, output_dtype: {not: float32}}}
