# TensorFlow Lite for Microcontrollers with Arm's CMSIS-NN kernels, as most Cortex-M firmware links it.
#
# No package has these kernels, so they are not under test. This follows their source, and recorded
# runs on an emulated Cortex-M4 and M55.
extends: tflite-micro
variants: []
kernel_library: cmsis-nn
needs_int64_bias: [DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV]
prepare: [lower_masks, lower_arithmetic, gather_as_lookup, rescale_normalizations, flatten_dense,
  ungroup_convolutions, unfuse_activations]
slow:
  - mode: static
    weights: int4
    why: CMSIS-NN unpacks int4 weights on each call, which takes up to twice the time of int8
kernels:
  - mode: static
    ops: FULLY_CONNECTED
    activations: int16
    granularity: channel
    runs: false
    why: CMSIS-NN's int16 kernel takes one scale for all weights, and does not start with more
limits:
  - ops: CONV_2D
    activations: int16
    when: {groups: {above: 1}}
    why: CMSIS-NN computes groups wrongly with int16 activations
  - ops: CONV_2D
    mode: static
    weights: int4
    when: {groups: {above: 1}}
    why: CMSIS-NN computes groups wrongly with int4 weights
  - ops: TRANSPOSE_CONV
    mode: static
    when: {option.fused_activation_function: [RELU, RELU6, RELU_N1_TO_1]}
    why: CMSIS-NN's integer kernels ignore a fused activation
  - ops: [PAD, PADV2]
    activations: int8
    when: {rank: {above: 4}}
    why: "its rank of {rank} is above 4: CMSIS-NN's int8 kernel pads only the last four axes"
  - ops: TRANSPOSE
    activations: int8
    when: {rank: {above: 4}}
    why: "its rank of {rank} is above 4: CMSIS-NN's int8 kernel then writes nothing"
  - ops: [BATCH_MATMUL, FULLY_CONNECTED, MAXIMUM, MINIMUM]
    mode: static
    when: {rank: {above: 4}}
    why: "its rank of {rank} is above 4: CMSIS-NN's kernel then fails"
  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    when: {time_steps: 1}
    why: CMSIS-NN's integer LSTM forgets its state between calls, and this one takes one step a call
caveats:
  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    why: CMSIS-NN's integer LSTM starts each call from a zero state, which is right only if each call is a
      whole sequence
