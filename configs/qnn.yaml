# Qualcomm's Hexagon NPU, through `ptq export --target qnn` and onnxruntime's QNN provider.
#
# The NPU computes float operators in float16. What it leaves to the CPU counts as slow.
extends: litert
onnx: {fixed_shapes: true, unsigned_int16: true, node_units: true}
prepare: [lower_masks, lower_arithmetic, rescale_normalizations]
kernels:
  - mode: [dynamic, weight_only]
    granularity: [channel, block]
    runs: false
    why: beside float activations, the NPU leaves weights with several scales to the CPU
  - mode: static
    ops: [CONV_2D, DEPTHWISE_CONV_2D]
    weights: int4
    granularity: tensor
    runs: false
    why: QNN loads an int4 convolution only with a scale for each channel
  - runs: false
    why: ptq does not export this operator to ONNX
    except_ops: [ABS, ADD, ARG_MAX, ARG_MIN, AVERAGE_POOL_2D, BATCH_MATMUL, BATCH_TO_SPACE_ND,
      BROADCAST_TO, CAST, CONCATENATION, CONV_2D, COS, CUMSUM, CUSTOM, DENSIFY, DEPTHWISE_CONV_2D,
      DEPTH_TO_SPACE, DEQUANTIZE, DIV, ELU, EMBEDDING_LOOKUP, EQUAL, EXP, EXPAND_DIMS, FILL, FLOOR,
      FLOOR_MOD, FULLY_CONNECTED, GATHER, GATHER_ND, GELU, GREATER, GREATER_EQUAL, HARD_SWISH,
      L2_NORMALIZATION, LEAKY_RELU, LESS, LESS_EQUAL, LOG, LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR,
      LOGISTIC, LOG_SOFTMAX, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, NEG, NOT_EQUAL,
      PACK, PAD, PADV2, POW, PRELU, QUANTIZE, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, RELU, RELU6,
      RELU_0_TO_1, RELU_N1_TO_1, RESHAPE, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, REVERSE_V2,
      RSQRT, SELECT, SELECT_V2, SHAPE, SIN, SLICE, SOFTMAX, SPACE_TO_BATCH_ND, SPACE_TO_DEPTH,
      SPLIT, SPLIT_V, SQRT, SQUARE, SQUARED_DIFFERENCE, SQUEEZE, STRIDED_SLICE, SUB, SUM, TANH,
      TILE, TOPK_V2, TRANSPOSE, TRANSPOSE_CONV, UNPACK]
limits:
  - ops: CUSTOM
    when: {custom_code: {not: Convolution2DTransposeBias}}
    why: ptq does not export this custom operator to ONNX
slow:
  - ops: [BATCH_TO_SPACE_ND, REDUCE_PROD, SPACE_TO_BATCH_ND]
    why: the NPU leaves this operator to the CPU
  - {when: {rank: {above: 5}}, why: "its rank of {rank} is above 5: the NPU leaves that to the CPU"}
