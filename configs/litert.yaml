# LiteRT (TensorFlow Lite) on a CPU, with its default delegate or without.
#
# Under `kernels`, the last entry that covers an operator decides.
# An entry without `ops` covers every operator that has such a kernel at all: see docs/operators.md.
needs_int64_bias: DEPTHWISE_CONV_2D
int16_tables: [LOG, RSQRT]
prepare: [lower_masks, lower_arithmetic, group_depthwise, gather_as_lookup, rescale_normalizations,
  slow_pool_as_mean, split_depthwise, fuse_activations, fold_scalings, scaling_as_convolution,
  pointwise_as_matmul, matmul_as_pointwise]
# The last seven passes, and falling back to float for speed, act only on what is listed here.
# `slow: []` turns both off. Where CPUs differ, Arm's decide, down to the Cortex-A53.
slow:
  - activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE]
    why: int16 is for microcontrollers and NPUs; on a desktop CPU it takes many times as long as float
  - activations: int8
    ops: [ABS, HARD_SWISH, PRELU, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, RSQRT, SQRT, SQUARED_DIFFERENCE]
    why: XNNPACK does not take it in int8, and its own int8 kernel is 20 or more times slower than float
  - activations: int8
    ops: [AVERAGE_POOL_2D, L2_NORMALIZATION, SOFTMAX]
    when: {io_size: {above: 1024}}
    why: XNNPACK does not take it in int8, and its own int8 kernel is 2 to 8 times slower than float
  - activations: int8
    ops: LEAKY_RELU
    when: {option.alpha: {above: -0.00390625, below: 0.00390625}}  # 1/256
    why: XNNPACK takes no slope below 1/256 in int8, and its own int8 kernel is 40 times slower than float
  - activations: int8
    ops: DEPTHWISE_CONV_2D
    when: {option.depth_multiplier: 1, io_size: {above: 1024}, term_count: {above: 25}}
    why: "its term count of {term_count} is above 25: XNNPACK's int8 code for larger kernels is 6
      times slower than float"
  - activations: int8
    ops: DEPTHWISE_CONV_2D
    when: {io_size: {above: 1024}, weights_window: 1, weights_size: {at_most: 8}}
    why: on so few channels XNNPACK's depthwise code is slower than its CONV_2D, given a CPU with VNNI
  - activations: int8
    ops: BATCH_MATMUL
    when: {second_zero_point: true}
    why: XNNPACK takes it only if its second input has a zero point of 0
  - mode: static
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    why: the integer LSTM is for microcontrollers and NPUs; on x86, and on Arm unless its units are a multiple
      of 32, the dynamic mode is up to several times faster
  - mode: dynamic
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    when: {weights_rows: {below: 32}, time_steps: {at_least: 16}}
    why: with so few units, rounding its input and state at each step takes longer than the float layer
  - mode: dynamic
    ops: CONV_2D
    when: {sparse_weights: true}
    why: XNNPACK skips the zeros of pruned weights only in float, and only if the layers around do too
  - {mode: dynamic, ops: DEPTHWISE_CONV_2D, why: "XNNPACK takes it only in float or static int8"}
  - {mode: dynamic, ops: CONV_2D, weights: int4, why: &no_int4 XNNPACK takes no int4 convolution}
  - {mode: static, ops: DEPTHWISE_CONV_2D, weights: int4, why: *no_int4}
  - mode: static
    ops: CONV_2D
    weights: int4
    when: {row_count: {below: 4}}
    why: on so few pixels, unpacking its int4 weights on each call takes longer than the float layer
  - mode: static
    ops: CONV_2D
    weights: int4
    when: {io_size: {above: 1024}, term_count: {below: 56}}
    why: XNNPACK takes no int4 convolution, and one with so few inputs is slower than float on a Cortex-A53
  - mode: static
    ops: FULLY_CONNECTED
    weights: int4
    when: {row_count: {at_least: 4}, flattening: false}
    why: without Arm's dot product, XNNPACK's static int4 kernel takes twice as long as float
  - mode: dynamic
    ops: FULLY_CONNECTED
    granularity: block
    when: {block_size: {not_multiple_of: 32}}
    why: XNNPACK takes only blocks of a multiple of 32, and those of {block_size} take 25 or more times as long as float
  - mode: [dynamic, static]
    ops: FULLY_CONNECTED
    weights: int4
    when: {weights_depth: {not_multiple_of: 2}}
    why: XNNPACK takes int4 weights only for an even number of inputs
  - mode: dynamic
    ops: [CONV_2D, FULLY_CONNECTED]
    when: {io_size: {above: 1024}, weights_window: 1, weights_size: {at_most: 4096}}
    why: with so few weights, rounding its input on each call takes longer than the float layer
  - mode: dynamic
    ops: [CONV_2D, FULLY_CONNECTED]
    when: {io_size: {above: 1024}, weights_window: {not: 1}, weights_depth: {below: 8}}
    why: with so few weights, rounding its input on each call takes longer than the float layer
  - {mode: weight_only, except_ops: DEQUANTIZE, weights: [int4, int2], why: XNNPACK cannot widen weights of fewer than 8 bits ahead of time}
kernels:
  - {mode: [float, plain]}

  # Weight-only is a DEQUANTIZE in front of the float kernel.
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
  - {mode: static, ops: REDUCE_PROD, activations: int8, runs: false, why: its int8 kernel loses most of the product}
