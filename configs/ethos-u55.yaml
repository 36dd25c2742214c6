# Arm's Ethos-U55, which has fewer operators and tighter limits than the Ethos-U85.
extends: ethos-u85
kernels:
  - {activations: int16, ops: BATCH_MATMUL, runs: false}
  - mode: [static, plain]
    ops: [EQUAL, GATHER, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, LOGICAL_AND, LOGICAL_NOT,
      LOGICAL_OR, NOT_EQUAL, REVERSE_V2, SELECT, SELECT_V2]
    runs: false
    why: Vela leaves this operator to the CPU
limits:
  - mode: plain
    ops: [EXPAND_DIMS, RESHAPE, SQUEEZE]
    when: {dtype: int64}
    why: the NPU does not compute in int64
  - mode: plain
    ops: [EXPAND_DIMS, MIRROR_PAD, RESHAPE, SQUEEZE]
    when: {dtype: bool}
    why: the NPU has no booleans

  - ops: [AVERAGE_POOL_2D, CONV_2D, MAX_POOL_2D]
    when: {padding: {above: 0}, stride: {above: 3}}
    why: "its stride of {stride} is above 3: Vela takes larger strides only without padding"
  - ops: CONV_2D
    when: {dilation: {above: 1}, stride: {above: 3}}
    why: "its stride of {stride} is above 3: Vela takes larger strides only without dilation"
  - ops: CONV_2D
    when: {groups: {above: 1}, stride: {above: 3}}
    why: "its stride of {stride} is above 3: Vela takes larger strides only without groups"
  - ops: [AVERAGE_POOL_2D, CONV_2D]
    when: {producer: [PAD, PADV2], stride: {above: 3}}
    why: "its stride of {stride} is above 3: Vela merges the PAD before it into it, and then fails"
  - {ops: DEPTHWISE_CONV_2D, when: {stride: {above: 3}}}
  - {ops: TRANSPOSE_CONV, when: {stride: {above: 2}}}
  - ops: TRANSPOSE_CONV
    when: {uneven_stride: true}
    why: Vela needs the same stride down and across

  - {ops: ARG_MAX, when: {rank: {above: 4}}}
  - {ops: ARG_MAX, when: {batch: {above: 1}}}
  - ops: ARG_MAX
    when: {axis_length: {above: 127}}
    why: "its axis length of {axis_length} is above 127: Vela takes no more, and ptq can divide it
      only if its result is int32"
  - {ops: ARG_MAX, when: {inner_axis: true}, why: Vela takes it only along the last axis}
  - {ops: [BATCH_MATMUL, SUM, TRANSPOSE], when: {axis_length: {above: 65536}}}
  - {ops: SUM, when: {inner_axis: true, row_count: {above: 65536}}}
  - {ops: SUM, when: {inner_axis: true, channel_count: {above: 65536}}}
  - {ops: TRANSPOSE, when: {plane_count: {above: 65536}}}

  - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], when: {batch: {above: 1}}}
  - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], when: {scale_factor: {above: 8}}}
  - ops: RESIZE_NEAREST_NEIGHBOR
    when: {scale_factor: {not: [1, 2, 4, 8]}}
    why: Vela resizes only upwards by powers of two
  - ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR]
    when: {uneven_scale: true}
    why: Vela needs the same factor down and across
  - ops: RESIZE_NEAREST_NEIGHBOR
    when: {option.align_corners: true, scale_factor: 1}
    why: with align_corners, Vela fails unless both axes grow
  - {ops: RESIZE_BILINEAR, when: {option.half_pixel_centers: true, scale_factor: {above: 2}}}
  - ops: RESIZE_BILINEAR
    when: {option.half_pixel_centers: true, scale_factor: 1}
    why: with half_pixel_centers, Vela needs a factor of 2 down and across
