# Arm's Ethos-U55, which takes less than the Ethos-U85.
extends: ethos-u85
kernels:
  - {activations: int16, ops: BATCH_MATMUL, runs: false}
  - mode: [static, plain]
    ops: [EQUAL, GATHER, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, LOGICAL_AND, LOGICAL_NOT,
      LOGICAL_OR, NOT_EQUAL, REVERSE_V2, SELECT, SELECT_V2]
    runs: false
    why: Vela leaves this operator to the CPU
limits:
  - {traits: int64, mode: plain, ops: [EXPAND_DIMS, RESHAPE, SQUEEZE], why: the NPU does not compute in int64}
  - {traits: boolean, mode: plain, ops: [EXPAND_DIMS, MIRROR_PAD, RESHAPE, SQUEEZE], why: the NPU has no booleans}

  - ops: [AVERAGE_POOL_2D, CONV_2D, MAX_POOL_2D]
    traits: padded
    max_stride: 3
    why: Vela takes larger strides only without padding
  - {ops: CONV_2D, traits: dilated, max_stride: 3, why: Vela takes larger strides only without dilation}
  - {ops: CONV_2D, traits: grouped, max_stride: 3, why: Vela takes larger strides only without groups}
  - ops: [AVERAGE_POOL_2D, CONV_2D]
    traits: follows_pad
    max_stride: 3
    why: Vela merges the PAD before it into it, and then fails
  - {ops: DEPTHWISE_CONV_2D, max_stride: 3}
  - {ops: TRANSPOSE_CONV, max_stride: 2}
  - {ops: TRANSPOSE_CONV, traits: uneven_stride, why: Vela needs the same stride down and across}

  - {ops: ARG_MAX, max_rank: 4, max_batch: 1}
  - {ops: ARG_MAX, max_axis_length: 127, why: "Vela takes no more, and ptq can divide it only if its result is int32"}
  - {ops: ARG_MAX, traits: inner_axis, why: Vela takes it only along the last axis}
  - {ops: [BATCH_MATMUL, SUM, TRANSPOSE], max_axis_length: 65536}
  - {ops: SUM, traits: inner_axis, max_row_count: 65536, max_channel_count: 65536}
  - {ops: TRANSPOSE, max_plane_count: 65536}

  - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], max_batch: 1, max_scale_factor: 8}
  - {ops: RESIZE_NEAREST_NEIGHBOR, traits: irregular_scale, why: Vela resizes only upwards by powers of two}
  - ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR]
    traits: uneven_scale
    why: Vela needs the same factor down and across
  - ops: RESIZE_NEAREST_NEIGHBOR
    options: {align_corners: true}
    traits: unscaled_axis
    why: with align_corners, Vela fails unless both axes grow
  - {ops: RESIZE_BILINEAR, options: {half_pixel_centers: true}, max_scale_factor: 2}
  - ops: RESIZE_BILINEAR
    options: {half_pixel_centers: true}
    traits: unscaled_axis
    why: with half_pixel_centers, Vela needs a factor of 2 down and across
