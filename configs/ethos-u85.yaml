# Arm's Ethos-U85: what the Vela compiler places on the NPU, with nothing left for the CPU.
extends: litert
compiler: Vela
microcontroller: true
unread: [names, signatures, metadata, zero_points]
io: [int8, int16, uint8]
needs_int64_bias: []
slow: []
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, group_depthwise, gather_as_lookup,
  lower_windows, lower_transposed_convolutions, lower_resizes, lower_reductions, lower_moves,
  flatten_gather]
kernels:
  - {mode: static, ops: UNIDIRECTIONAL_SEQUENCE_LSTM, weights: int8, granularity: tensor}
  - {mode: static, weights: [int4, int2], runs: false, why: Vela reads no weights of fewer than 8 bits}
  - {activations: int16, ops: [GELU, PRELU], runs: false}
  - {mode: [float, weight_only, dynamic], runs: false, why: the NPU does not compute in float}
  - mode: static
    runs: false
    why: Vela leaves this operator to the CPU
    except_ops: [ABS, ADD, ARG_MAX, AVERAGE_POOL_2D, BATCH_MATMUL, CONCATENATION, CONV_2D,
      DEPTHWISE_CONV_2D, ELU, EQUAL, EXP, EXPAND_DIMS, FULLY_CONNECTED, GATHER, GELU, GREATER,
      GREATER_EQUAL, HARD_SWISH, LEAKY_RELU, LESS, LESS_EQUAL, LOG, LOGISTIC, MAXIMUM, MAX_POOL_2D,
      MEAN, MINIMUM, MIRROR_PAD, MUL, NEG, NOT_EQUAL, PACK, PAD, PADV2, PRELU, QUANTIZE, REDUCE_MAX,
      REDUCE_MIN, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, RESHAPE, RESIZE_BILINEAR,
      RESIZE_NEAREST_NEIGHBOR, REVERSE_V2, RSQRT, SELECT, SELECT_V2, SLICE, SOFTMAX, SPLIT, SPLIT_V,
      SQUARED_DIFFERENCE, SQUEEZE, STRIDED_SLICE, SUB, SUM, TANH, TILE, TRANSPOSE, TRANSPOSE_CONV,
      UNIDIRECTIONAL_SEQUENCE_LSTM, UNPACK]
  - mode: plain
    runs: false
    why: Vela leaves this operator to the CPU
    except_ops: [ADD, EQUAL, EXPAND_DIMS, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, LOGICAL_AND,
      LOGICAL_NOT, LOGICAL_OR, MIRROR_PAD, MUL, NOT_EQUAL, RESHAPE, SQUEEZE, SUB, SUM]
limits:
  - id: lstm_variants
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    when: {lstm_feature: [CIFG, peepholes, projection, layer_normalization]}
    why: "{target} has only the plain LSTM, and this one has {lstm_feature}"
  - id: lstm_variants
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    when: {activation: {not: TANH}}
    why: "{target} has only the plain LSTM, and this one has an activation other than TANH"

  # These skip float and custom operators, which a target that extends this one may run on the CPU.
  - mode: [static, plain]
    except_ops: CUSTOM
    when: {free_axis: {above: 0}}
    why: Vela needs fixed sizes on every axis but the first; give them with --shape
  - mode: [static, plain]
    except_ops: CUSTOM
    when: {rank: 0}
    why: Vela takes no computed tensor of rank 0; keep an axis of size 1
  - {mode: [static, plain], except_ops: CUSTOM, when: {size: 0}, why: Vela takes no empty tensor}
  - mode: plain
    except_ops: [CUSTOM, EXPAND_DIMS, RESHAPE, SQUEEZE]
    when: {dtype: int64}
    why: the NPU does not compute in int64
  - except_ops: [GATHER, RESHAPE, SELECT, SELECT_V2, UNIDIRECTIONAL_SEQUENCE_LSTM]
    mode: static
    when: {computed_parameters: true}
    why: Vela needs its axes, sizes and offsets as constants

  - ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV]
    when: {term_count: {above: 65536}}
  - ops: [AVERAGE_POOL_2D, CONV_2D, DEPTHWISE_CONV_2D, MAX_POOL_2D, MEAN, RESIZE_BILINEAR,
      RESIZE_NEAREST_NEIGHBOR]
    when: {channel_count: {above: 65536}}
  - {ops: [AVERAGE_POOL_2D, MAX_POOL_2D], when: {kernel_height: {above: 256}}}
  - {ops: [AVERAGE_POOL_2D, MAX_POOL_2D], when: {term_count: {above: 65536}}}
  - ops: AVERAGE_POOL_2D
    when: {padding: {above: 0}, kernel_size: {above: 8}}
    why: "its kernel size of {kernel_size} is above 8: Vela takes larger windows only without padding"
  - ops: TRANSPOSE_CONV
    when: {irregular_size: true}
    why: Vela needs a result of the input's size times the stride, plus the overlap if it is VALID

  - {ops: MEAN, when: {rank: {above: 4}}}
  - {ops: MEAN, when: {batch: {above: 1}}}
  - {ops: MEAN, when: {axis_length: {above: 4096}}}
  - {ops: MEAN, activations: int16, when: {term_count: {above: 65536}}}
  - ops: MEAN
    when: {reduces_channels: true}
    why: Vela averages over channels only if the height or the width is 1
  - {ops: [ARG_MAX, SOFTMAX], when: {axis_length: {above: 65536}}}
  - {ops: SOFTMAX, when: {row_count: {above: 65536}}}

  - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], when: {scale_factor: {above: 1024}}}
  - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], when: {axis_length: {above: 65536}}}
  - ops: RESIZE_BILINEAR
    when: {scale_factor: {not: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]}}
    why: Vela resizes only upwards by powers of two
  - ops: RESIZE_NEAREST_NEIGHBOR
    when: {option.align_corners: true, scale_factor: {not: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]}}
    why: Vela resizes only upwards by powers of two
  - ops: RESIZE_NEAREST_NEIGHBOR
    when: {option.align_corners: true, option.half_pixel_centers: true}
    why: Vela takes either align_corners or half_pixel_centers
  - {ops: STRIDED_SLICE, when: {slice_step: {below: 0}}, why: Vela takes no negative stride}
  - ops: STRIDED_SLICE
    when: {outer_slice_step: {not: 1}}
    why: Vela takes strides only over height and width
  - ops: GATHER
    when: {inner_axis: true}
    why: Vela gathers only along the first axis after batch_dims
