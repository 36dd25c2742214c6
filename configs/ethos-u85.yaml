# Arm's Ethos-U85: what the Vela compiler places on the NPU, with nothing left for the CPU.
extends: litert
compiler: Vela
microcontroller: true
unread: [names, signatures, metadata, zero_points]
io: [int8, int16, uint8]
needs_int64_bias: []
slow: []
recurrent: {lstm_variants: false}
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, group_depthwise, gather_as_lookup]
kernels:
  - {mode: static, ops: UNIDIRECTIONAL_SEQUENCE_LSTM, weights: int8, granularity: tensor}
  - {mode: static, weights: [int4, int2], runs: false, why: Vela reads no weights of fewer than 8 bits}
  - {activations: int16, ops: [GELU, PRELU], runs: false}
  - runs: false
    why: Vela leaves this operator to the CPU
    except_ops: [ABS, ADD, ARG_MAX, AVERAGE_POOL_2D, BATCH_MATMUL, CONCATENATION, CONV_2D,
      DEPTHWISE_CONV_2D, ELU, EXP, EXPAND_DIMS, FULLY_CONNECTED, GELU, HARD_SWISH, LEAKY_RELU, LOG,
      LOGISTIC, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, NEG, PACK, PAD, PADV2, PRELU,
      QUANTIZE, REDUCE_MAX, REDUCE_MIN, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, RESHAPE,
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, REVERSE_V2, RSQRT, SELECT, SELECT_V2, SLICE,
      SOFTMAX, SPLIT, SPLIT_V, SQUARED_DIFFERENCE, SQUEEZE, STRIDED_SLICE, SUB, SUM, TANH, TILE,
      TRANSPOSE, TRANSPOSE_CONV, UNIDIRECTIONAL_SEQUENCE_LSTM, UNPACK]
  - {mode: [float, weight_only, dynamic], runs: false, why: the NPU does not compute in float}
  - mode: plain
    except_ops: [ADD, EXPAND_DIMS, MIRROR_PAD, MUL, RESHAPE, SQUEEZE, SUB, SUM]
    runs: false
    why: Vela leaves this operator to the CPU
