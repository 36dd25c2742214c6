# The limits that hold on every target, in the notation of docs/target-files.md.
# Those of one runtime or chip are in its file in configs/.
limits:
  - ops: BATCH_MATMUL
    mode: dynamic
    when: {batch_axes: {above: 1}}
    why: its dynamic kernel fails with more than one batch axis
  - ops: BIDIRECTIONAL_SEQUENCE_RNN
    mode: dynamic
    when: {option.time_major: true}
    why: its dynamic kernel fails in time-major order
  - ops: CONV_2D
    mode: dynamic
    granularity: tensor
    when: {groups: {above: 1}}
    why: its dynamic kernel fails with groups and a single scale
  - ops: [CONV_2D, DEPTHWISE_CONV_2D]
    mode: static
    when: {biased: false, output_dtype: [int8, uint8, int16]}  # Planning gives a float one a bias.
    why: it needs a bias

  - &blockwise
    ops: [BATCH_MATMUL, BIDIRECTIONAL_SEQUENCE_LSTM, BIDIRECTIONAL_SEQUENCE_RNN, CONV_2D,
      DEPTHWISE_CONV_2D, EMBEDDING_LOOKUP, FULLY_CONNECTED, LSTM, RNN, SVDF, TRANSPOSE_CONV,
      UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN]
    mode: dynamic
    granularity: block
    when: {weights_rank: {not: 2}}
    why: only matrices can be cut into blocks
  - <<: *blockwise
    when: {block_remainder: {above: 0}}
    why: &uneven its rows of {weights_depth} weights cannot be cut into even blocks of {block_size}
  - {<<: *blockwise, when: {block_size: {not_multiple_of: 2}}, why: *uneven}
  - <<: *blockwise
    when: {weights_rows: {below: 4}}
    why: &small blockwise kernels need at least 4 rows of 32 weights
  - {<<: *blockwise, when: {weights_depth: {below: 32}}, why: *small}

  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    when: {activation: {not: TANH}}
    why: its integer kernels have no activation but TANH
  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    when: {lstm_feature: diagonal_weights}
    why: its integer kernels read no diagonal recurrent weights
  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    when: [{lstm_feature: peepholes}, {lstm_feature: non_square_projection}]
    why: its integer kernel misreads peepholes beside a projection that changes the width
  - ops: SVDF
    mode: static
    when: {activation: [TANH, SIGN_BIT]}
    why: its integer kernels have no activation but a clamp
  - id: svdf_needs_relu
    ops: SVDF
    mode: static
    when: {activation: {not: RELU}}
    why: "{target}'s integer SVDF runs only with the activation RELU"

risks:
  # int8 kernels can abort from this length on, and int16 ones overstate the tail by 2% or more.
  - ops: SOFTMAX
    mode: static
    when: {axis_length: {at_least: 512}}
    why: "{activations} kernels are inexact, or abort, on rows of 512 values or more"
  - &sums
    ops: [AVERAGE_POOL_2D, MEAN, SUM]
    activations: int16
    when: {term_count: {at_least: 65536}}
    why: it adds up so many {activations} values that a 32-bit sum can overflow
  - {<<: *sums, activations: [int8, uint8], when: {term_count: {at_least: 8388608}}}

# What each release of TensorFlow Lite was the first to compute correctly. Most of these came
# without a new version of the operator, so an earlier runtime may load them and compute garbage.
releases:
  "2.0":
    - {ops: FULLY_CONNECTED, when: {option.keep_num_dims: true}}
  "2.3":
    - {ops: TRANSPOSE, when: {input_rank: {above: 4}}}
  "2.5":
    - {ops: [SLICE, STRIDED_SLICE], when: {input_rank: {above: 4}}}
  "2.8":
    - {ops: SUB, when: {broadcast_rank: {above: 4}}}
    - {ops: FULLY_CONNECTED, activations: int16, when: {input_rank: {above: 2}}}
  "2.9":
    - {ops: CONV_2D, when: {groups: {above: 1}}}
    - {ops: BIDIRECTIONAL_SEQUENCE_LSTM, mode: dynamic}
    - {ops: CONV_3D_TRANSPOSE, when: {has_input: 3}}
  "2.10":
    - {ops: FULLY_CONNECTED, mode: static, granularity: channel}
  "2.12":
    - {ops: TRANSPOSE, when: {input_rank: {above: 5}}}
    - {ops: UNIDIRECTIONAL_SEQUENCE_LSTM, mode: static}
  "2.13":
    - {ops: ADD, when: {broadcast_rank: {above: 4}}}
    - {ops: TRANSPOSE_CONV, when: {activation: {not: NONE}}}
  "2.15":
    - {ops: MUL, when: {broadcast_rank: {above: 4}}}
  "2.17":
    - {ops: TRANSPOSE_CONV, mode: dynamic}
  "2.19":
    - {ops: TRANSPOSE_CONV, mode: dynamic, granularity: tensor}
    - {ops: BATCH_MATMUL, mode: dynamic, granularity: channel}
    - {ops: CONV_2D, mode: dynamic, weights: int4}
    - {ops: CONV_2D, weights: int4, activations: int16}
    - {ops: FULLY_CONNECTED, mode: static, weights: int4, granularity: channel}
    - {ops: FULLY_CONNECTED, granularity: channel, activations: int16, when: {input_rank: {above: 2}}}
  "2.20":
    - {ops: [EMBEDDING_LOOKUP, FULLY_CONNECTED], granularity: block}
    - {ops: [GELU, SUM], activations: int16}
  "2.21":
    - {ops: [GREATER, LESS_EQUAL, PRELU], activations: int16}
  "2.22":
    - {ops: FULLY_CONNECTED, mode: dynamic, weights: int4, granularity: [tensor, channel]}
    - {ops: BATCH_MATMUL, weights: int8, activations: int16}
    - {ops: CONV_3D, when: {dilation: {above: 1}}}
    - {ops: CONV_3D, when: {option.dilation_d_factor: {above: 1}}}
    - {ops: TILE, activations: int16}
    - {ops: QUANTIZE, when: {input_dtype: [int8, uint8], output_dtype: int16}}
