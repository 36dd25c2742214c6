# Arm's Ethos-U85: what the Vela compiler places on the NPU, with nothing left for the CPU.
extends: litert
compiler: Vela
microcontroller: true
unread: [names, signatures, metadata, zero_points]
io: [int8, int16, uint8]
needs_int64_bias: []
slow: []
recurrent: {lstm_variants: false}
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, group_depthwise, gather_as_lookup,
  lower_windows, lower_transposed_convolutions, lower_resizes, lower_reductions, lower_moves]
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
  # These spare float and custom operators, which a target that extends this one may give to the CPU.
  - traits: free_size
    mode: [static, plain]
    except_ops: CUSTOM
    why: Vela needs fixed sizes on every axis but the first; export the model with them
  - traits: scalar
    mode: [static, plain]
    except_ops: CUSTOM
    why: Vela takes no computed tensor of rank 0; keep an axis of size 1
  - {traits: empty, mode: [static, plain], except_ops: CUSTOM, why: Vela takes no empty tensor}
  - traits: int64
    mode: plain
    except_ops: [CUSTOM, EXPAND_DIMS, RESHAPE, SQUEEZE]
    why: the NPU does not compute in int64
  - traits: computed_parameters
    except_ops: [GATHER, RESHAPE, SELECT, SELECT_V2, UNIDIRECTIONAL_SEQUENCE_LSTM]
    mode: static
    why: Vela needs its axes, sizes and offsets as constants

  - {ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV], max_term_count: 65536}
  - ops: [AVERAGE_POOL_2D, CONV_2D, DEPTHWISE_CONV_2D, MAX_POOL_2D, MEAN, RESIZE_BILINEAR,
      RESIZE_NEAREST_NEIGHBOR]
    max_channel_count: 65536
  - {ops: [AVERAGE_POOL_2D, MAX_POOL_2D], max_kernel_height: 256, max_term_count: 65536}
  - ops: AVERAGE_POOL_2D
    traits: padded
    max_kernel_size: 8
    why: Vela takes larger windows only without padding
  - ops: TRANSPOSE_CONV
    traits: irregular_size
    why: Vela needs a result of the input's size times the stride, plus the overlap if it is VALID

  - {ops: MEAN, max_rank: 4, max_batch: 1, max_axis_length: 4096}
  - {ops: MEAN, activations: int16, max_term_count: 65536}
  - ops: MEAN
    traits: reduces_channels
    why: Vela averages over channels only if the height or the width is 1
  - {ops: [ARG_MAX, SOFTMAX], max_axis_length: 65536}
  - {ops: SOFTMAX, max_row_count: 65536}

  - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], max_scale_factor: 1024, max_axis_length: 65536}
  - {ops: RESIZE_BILINEAR, traits: irregular_scale, why: Vela resizes only upwards by powers of two}
  - ops: RESIZE_NEAREST_NEIGHBOR
    options: {align_corners: true}
    traits: irregular_scale
    why: Vela resizes only upwards by powers of two
  - ops: RESIZE_NEAREST_NEIGHBOR
    options: {align_corners: true, half_pixel_centers: true}
    why: Vela takes either align_corners or half_pixel_centers
  - {ops: STRIDED_SLICE, traits: backwards, why: Vela takes no negative stride}
  - {ops: STRIDED_SLICE, traits: strided_outside_image, why: Vela takes strides only over height and width}
  - {ops: GATHER, traits: inner_axis, why: Vela gathers only along the first axis after batch_dims}
