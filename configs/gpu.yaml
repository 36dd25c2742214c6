# LiteRT's GPU accelerator. An operator that it does not support runs on the CPU, and counts as slow.
extends: litert
io: [float32, int8, uint8]
dynamic_is_weight_only: true
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, unstride_pointwise, flatten_dense,
  flatten_gather, squeeze_as_reshape, unfuse_bias, unfuse_activations]
kernels:
  - activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE]
    runs: false
    why: the GPU leaves int16 to the CPU, and computes wrongly what little of it it takes
  - mode: [dynamic, static]
    ops: [CONV_2D, DEPTHWISE_CONV_2D]
    weights: int4
    runs: false
    why: the GPU leaves int4 convolutions to the CPU
  - mode: weight_only
    weights: [int16, int8, uint8, int4, int2]
    except_ops: [CONV_2D, DEPTHWISE_CONV_2D, DEQUANTIZE, TRANSPOSE_CONV]
    runs: false
    why: only convolutions load on the GPU with integer weights behind a DEQUANTIZE
  - {ops: EMBEDDING_LOOKUP, mode: static, runs: false, why: the GPU computes it wrongly with an integer result}
  - ops: [BIDIRECTIONAL_SEQUENCE_LSTM, BIDIRECTIONAL_SEQUENCE_RNN, LSTM, RNN, SVDF,
      UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN]
    runs: false
    why: LiteRT's CompiledModel, which drives the GPU, loads no model with state tensors
  - {ops: EMBEDDING_LOOKUP_SPARSE, runs: false, why: it does not load on the GPU}
limits:
  - {id: table_in_blocks, ops: EMBEDDING_LOOKUP, granularity: block, why: the GPU crashes on a table in blocks}
  - ops: CONV_2D
    mode: [dynamic, static]
    when: {kernel_size: 1, stride: {above: 1}}
    why: "its stride of {stride} is above 1: the GPU computes a strided 1x1 convolution with integer
      weights wrongly"
  - ops: CONV_2D
    mode: weight_only
    weights: [int16, int8, uint8, int4, int2]
    when: {groups: {above: 1}}
    why: the GPU computes groups wrongly with integer weights behind a DEQUANTIZE
  - ops: DEPTHWISE_CONV_2D
    mode: weight_only
    weights: [int16, int8, uint8, int4, int2]
    when: {changing_depth: true}
    why: the GPU crashes on a depth multiplier with integer weights behind a DEQUANTIZE
  - ops: FULLY_CONNECTED
    when: {flattening: true}
    why: the GPU computes it wrongly if it has to flatten its input
  - ops: FULLY_CONNECTED
    mode: [dynamic, static]
    when: {option.keep_num_dims: {not: true}, middle_length: {above: 1}}
    why: with integer weights, the GPU computes it wrongly if it has to merge the rows of its input
  - ops: FULLY_CONNECTED
    when: {computed_weights: true, biased: true}
    why: the GPU leaves out its bias if its weights are computed at run time
slow:
  - except_ops: [ABS, ADD, ADD_N, ARG_MAX, ATAN2, AVERAGE_POOL_2D, BATCH_MATMUL, CAST, CEIL,
      CONCATENATION, CONV_2D, COS, CUMSUM, DENSIFY, DEPTHWISE_CONV_2D, DEPTH_TO_SPACE, DEQUANTIZE, DIV,
      ELU, EMBEDDING_LOOKUP, EQUAL, EXP, FLOOR, FLOOR_DIV, FLOOR_MOD,
      FULLY_CONNECTED, GATHER, GELU, GREATER, GREATER_EQUAL, HARD_SWISH, LEAKY_RELU, LESS, LESS_EQUAL,
      LOG, LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR, LOGISTIC, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM,
      MIRROR_PAD, MUL, NEG, NOT_EQUAL, PACK, PAD, PADV2, POW, PRELU, QUANTIZE, REDUCE_MAX, REDUCE_MIN,
      REDUCE_PROD, RELU, RELU6, RELU_N1_TO_1, RESHAPE, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR,
      REVERSE_V2, ROUND, RSQRT, SELECT, SELECT_V2, SIGN, SIN, SLICE, SOFTMAX, SPACE_TO_DEPTH, SPLIT,
      SPLIT_V, SQRT, SQUARE, SQUARED_DIFFERENCE, STRIDED_SLICE, SUB, SUM, TANH, TILE, TOPK_V2,
      TRANSPOSE, TRANSPOSE_CONV, UNPACK,
      DYNAMIC_UPDATE_SLICE, ONE_HOT, REDUCE_ALL, REDUCE_ANY, RELU_0_TO_1, STABLEHLO_COMPOSITE]
    why: the GPU leaves this operator to the CPU
  - id: language_operators
    ops: [DYNAMIC_UPDATE_SLICE, ONE_HOT, REDUCE_ALL, REDUCE_ANY, RELU_0_TO_1, STABLEHLO_COMPOSITE]
    why: the GPU leaves this operator to the CPU
  - {when: {rank: {above: 4}}, why: "its rank of {rank} is above 4: the GPU leaves that to the CPU"}
  - {ops: [SELECT, TOPK_V2], mode: static, why: "the GPU takes it only in float"}
  - ops: TRANSPOSE_CONV
    when: {option.fused_activation_function: [RELU, RELU6, RELU_N1_TO_1]}
    why: the GPU takes it only without a fused activation
  - ops: GATHER
    when: {weights_rank: {not: 1}}  # Its second input holds the indices.
    why: the GPU takes it only with a vector of indices
  - {ops: [EMBEDDING_LOOKUP, GATHER], weights: float16, why: the GPU leaves it to the CPU with a float16 table}
