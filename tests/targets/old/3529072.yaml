# The built-in targets of commit 3529072, each after a line with its name. Never edit them.
--- # cmsis-nn
# TensorFlow Lite for Microcontrollers with Arm's CMSIS-NN kernels, as most Cortex-M firmware links it.
#
# No package has these kernels. This follows a recorded check of their portable C paths, and is not
# under test.
extends: tflite-micro
variants: []
needs_int64_bias: [DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV]
prepare: [lower_masks, lower_arithmetic, gather_as_lookup, rescale_normalizations, flatten_dense,
  ungroup_convolutions, unfuse_activations]
kernels:
  - mode: static
    ops: FULLY_CONNECTED
    activations: int16
    granularity: channel
    runs: false
    why: CMSIS-NN's int16 kernel takes one scale for all weights, and does not start with more
limits:
  - ops: CONV_2D
    traits: grouped
    activations: int16
    why: CMSIS-NN computes groups wrongly with int16 activations
  - ops: CONV_2D
    traits: grouped
    mode: static
    weights: int4
    why: CMSIS-NN computes groups wrongly with int4 weights
  - ops: TRANSPOSE_CONV
    activations: int16
    options: {fused_activation_function: [RELU, RELU6, RELU_N1_TO_1]}
    why: CMSIS-NN gets a fused activation wrong in int16
  - {ops: TRANSPOSE, activations: int8, max_rank: 4, why: CMSIS-NN's int8 kernel then writes nothing}
  - {ops: [BATCH_MATMUL, FULLY_CONNECTED, MAXIMUM, MINIMUM], mode: static, max_rank: 4, why: CMSIS-NN's kernel then fails}
  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    traits: single_step
    why: CMSIS-NN's integer LSTM forgets its state between calls, and this one takes one step a call
caveats:
  - ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    mode: static
    why: the integer LSTM starts each call from a zero state. If your model streams, give that operator
      a rule with `mode` float, or link TFLite Micro's reference kernel for it
--- # ethos-u
# Another name for ethos-u55.
extends: ethos-u55
--- # ethos-u55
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
--- # ethos-u85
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
--- # gpu
# LiteRT's GPU accelerator. What it does not take runs on the CPU, and counts as slow.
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
  - {ops: EMBEDDING_LOOKUP, granularity: block, runs: false, why: the GPU crashes on a table in blocks}
  - ops: [BIDIRECTIONAL_SEQUENCE_LSTM, BIDIRECTIONAL_SEQUENCE_RNN, LSTM, RNN, SVDF,
      UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN]
    runs: false
    why: LiteRT's CompiledModel, which drives the GPU, loads no model with state tensors
  - {ops: EMBEDDING_LOOKUP_SPARSE, runs: false, why: it does not load on the GPU}
limits:
  - ops: CONV_2D
    mode: [dynamic, static]
    traits: pointwise
    max_stride: 1
    why: the GPU computes a strided 1x1 convolution with integer weights wrongly
  - ops: CONV_2D
    mode: weight_only
    weights: [int16, int8, uint8, int4, int2]
    traits: grouped
    why: the GPU computes groups wrongly with integer weights behind a DEQUANTIZE
  - ops: DEPTHWISE_CONV_2D
    mode: weight_only
    weights: [int16, int8, uint8, int4, int2]
    traits: changing_depth
    why: the GPU crashes on a depth multiplier with integer weights behind a DEQUANTIZE
  - {ops: FULLY_CONNECTED, traits: flattening, why: the GPU computes it wrongly if it has to flatten its input}
  - ops: FULLY_CONNECTED
    mode: [dynamic, static]
    traits: merging_rows
    why: with integer weights, the GPU computes it wrongly if it has to merge the rows of its input
  - ops: FULLY_CONNECTED
    traits: [computed_weights, biased]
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
      TRANSPOSE, TRANSPOSE_CONV, UNPACK]
    why: the GPU leaves this operator to the CPU
  - {max_rank: 4, why: the GPU leaves that to the CPU}
  - {ops: [SELECT, TOPK_V2], mode: static, why: "the GPU takes it only in float"}
  - ops: TRANSPOSE_CONV
    options: {fused_activation_function: [RELU, RELU6, RELU_N1_TO_1]}
    why: the GPU takes it only without a fused activation
  - {ops: GATHER, traits: nested_indices, why: the GPU takes it only with a vector of indices}
  - {ops: [EMBEDDING_LOOKUP, GATHER], weights: float16, why: the GPU leaves it to the CPU with a float16 table}
--- # litert-2.14
# tflite-runtime 2.14, the last release of that package, which is still common on Raspberry Pi.
extends: litert
runtime: "2.14"
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, fuse_activations, flatten_dense]
slow:
  - activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE]
    why: int16 is for microcontrollers and NPUs, and takes many times as long as float on a CPU
  - activations: int8
    ops: [HARD_SWISH, PRELU, RELU, RELU6, RELU_N1_TO_1]
    why: its int8 kernel is slower than the float one
  - mode: dynamic
    ops: [CONV_2D, DEPTHWISE_CONV_2D]
    why: this release's XNNPACK takes no dynamic convolution, and without it one takes 4 or more times as long
--- # litert-lm
# LiteRT-LM on a CPU: the default for .litertlm bundles. It runs LiteRT's kernels, with XNNPACK.
extends: litert
slow:
  - mode: weight_only
    ops: [FULLY_CONNECTED, EMBEDDING_LOOKUP]
    why: weights behind a DEQUANTIZE save no time, and at 4 bits decoding is slower than in float; use the dynamic mode
  - mode: static
    activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE, DYNAMIC_UPDATE_SLICE]
    why: int16 activations run many times slower than float ones; use the dynamic mode
--- # litert
# LiteRT (TensorFlow Lite) on a CPU, with its default delegate or without.
#
# The last entry that covers an operator decides. An entry without `ops` covers every operator
# that has such a kernel at all: see docs/operators.md.
needs_int64_bias: DEPTHWISE_CONV_2D
int16_tables: [LOG, RSQRT]
prepare: [lower_masks, lower_arithmetic, group_depthwise, gather_as_lookup, rescale_normalizations,
  slow_pool_as_mean, split_depthwise, fuse_activations, fold_scalings, scaling_as_convolution,
  pointwise_as_matmul]
# These alone set off the last six passes, and float for speed. `slow: []` turns all that off.
slow:
  - activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE]
    why: int16 is for microcontrollers and NPUs; on a desktop CPU it takes 36 to 60 times as long as float
  - activations: int8
    ops: [ABS, HARD_SWISH, PRELU, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, RSQRT, SQRT, SQUARED_DIFFERENCE]
    why: XNNPACK does not take it in int8, and its own int8 kernel is 20 or more times slower than float
  - activations: int8
    ops: [AVERAGE_POOL_2D, L2_NORMALIZATION, SOFTMAX]
    traits: large
    why: XNNPACK does not take it in int8, and its own int8 kernel is 2 to 8 times slower than float
  - activations: int8
    ops: LEAKY_RELU
    traits: flat_slope
    why: XNNPACK takes no slope below 1/256 in int8, and its own int8 kernel is 40 times slower than float
  - activations: int8
    ops: DEPTHWISE_CONV_2D
    options: {depth_multiplier: 1}
    traits: large
    max_term_count: 25
    why: XNNPACK's int8 code for larger kernels is 6 times slower than float
  - activations: int8
    ops: DEPTHWISE_CONV_2D
    traits: [large, thin_scaling]
    why: on so few channels XNNPACK's depthwise code is slower than its CONV_2D, given a CPU with VNNI
  - activations: int8
    ops: BATCH_MATMUL
    traits: second_zero_point
    why: XNNPACK takes it only if its second input has a zero point of 0
  - mode: static
    ops: UNIDIRECTIONAL_SEQUENCE_LSTM
    why: the integer LSTM is for microcontrollers and NPUs; on a desktop CPU the dynamic mode is several times faster
  - {mode: dynamic, ops: DEPTHWISE_CONV_2D, why: "XNNPACK takes it only in float or static int8"}
  - {mode: [dynamic, static], ops: [CONV_2D, DEPTHWISE_CONV_2D], weights: int4, why: XNNPACK takes no int4 convolution}
  - mode: [dynamic, static]
    ops: FULLY_CONNECTED
    weights: int4
    traits: odd_depth
    why: XNNPACK takes int4 weights only for an even number of inputs
  - mode: dynamic
    ops: [CONV_2D, FULLY_CONNECTED]
    traits: [large, thin]
    why: with so few weights, rounding its input on each call takes longer than the float layer
  - {mode: weight_only, except_ops: DEQUANTIZE, weights: [int4, int2], why: XNNPACK cannot widen weights of fewer than 8 bits ahead of time}
kernels:
  - {mode: [float, plain]}

  # A DEQUANTIZE in front of the float kernel. It reads no blocks.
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
--- # nnef
# Khronos' NNEF: what nnef-tools converts with its quantization parameters intact.
extends: litert
unread: []
bias_16x8: int32
slow: []
kernels:
  - {weights: [int4, int2], runs: false, why: nnef-tools reads no weights of fewer than 8 bits}
  - {mode: weight_only, runs: false, why: nnef-tools widens such weights and drops their scales}
  - {mode: weight_only, weights: float16}
  - {mode: static, ops: TRANSPOSE_CONV, runs: false, why: nnef-tools drops some of its scales}
  - {mode: static, ops: DEQUANTIZE, runs: false, why: nnef-tools cannot turn integer activations into float}
  - runs: false
    why: nnef-tools does not convert this operator
    except_ops: [ABS, ADD, ADD_N, ARG_MAX, ARG_MIN, AVERAGE_POOL_2D, BATCH_MATMUL, CAST, CEIL,
      CONCATENATION, CONV_2D, CONV_3D, COS, DEPTHWISE_CONV_2D, DEQUANTIZE, DIV, ELU, EQUAL, EXP,
      EXPAND_DIMS, FLOOR, FULLY_CONNECTED, GATHER, GREATER, GREATER_EQUAL, L2_NORMALIZATION,
      LEAKY_RELU, LESS, LESS_EQUAL, LOCAL_RESPONSE_NORMALIZATION, LOG, LOGICAL_AND, LOGICAL_NOT,
      LOGICAL_OR, LOGISTIC, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, NEG, NOT_EQUAL,
      PACK, PAD, POW, PRELU, QUANTIZE, REDUCE_ALL, REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, RELU, RELU6,
      RESHAPE, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, ROUND, RSQRT, SELECT, SIN, SLICE, SOFTMAX,
      SPLIT, SPLIT_V, SQRT, SQUARE, SQUEEZE, STRIDED_SLICE, SUB, SUM, TANH, TILE, TRANSPOSE,
      TRANSPOSE_CONV, UNPACK]
--- # qnn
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
caveats:
  - {ops: CUSTOM, why: "of custom operators, ptq exports only MediaPipe's Convolution2DTransposeBias"}
slow:
  - ops: [BATCH_TO_SPACE_ND, REDUCE_PROD, SPACE_TO_BATCH_ND]
    why: the NPU leaves this operator to the CPU
  - {max_rank: 5, why: the NPU leaves that to the CPU}
--- # tflite-micro
# TensorFlow Lite for Microcontrollers, with its reference kernels.
extends: litert
microcontroller: true
variants: cmsis-nn
unread: [names, signatures, metadata, zero_points]
same_scale: RELU6
needs_int64_bias: [DEPTHWISE_CONV_2D, TRANSPOSE_CONV]
int16_tables: []
recurrent:
  {lstm_variants: false, lstm_intermediates: false, svdf_needs_relu: false, svdf_needs_bias: true, svdf_int8_state: true}
slow: []
kernels:
  - {mode: dynamic, runs: false, why: TFLite Micro has no kernels for integer weights with float activations}
  - {mode: dynamic, ops: EMBEDDING_LOOKUP, weights: int8, granularity: tensor}

  - {mode: weight_only, runs: false, why: TFLite Micro's DEQUANTIZE reads only 8 or 16 bits with one scale}
  - {mode: weight_only, weights: [int8, uint8, int16], granularity: tensor}

  - {activations: uint8, except_ops: [QUANTIZE, DEQUANTIZE], runs: false, why: TFLite Micro has no uint8 kernels}
  - {mode: static, weights: int2, runs: false}
  - {mode: static, weights: int4, activations: int16, runs: false}
  - {mode: static, ops: FULLY_CONNECTED, weights: int4, granularity: channel, runs: false}
  - {mode: static, ops: BATCH_MATMUL, weights: int8, activations: int16, runs: false}
  - {mode: static, ops: UNIDIRECTIONAL_SEQUENCE_LSTM, weights: int8, granularity: tensor, activations: int16}
  - {mode: static, ops: [EXP, LOG, SQRT], runs: false}
  - {mode: static, ops: SPACE_TO_BATCH_ND, runs: false, why: TFLite Micro's integer kernel pads with the wrong value}
  - activations: int16
    ops: [BATCH_TO_SPACE_ND, FILL, GATHER, GATHER_ND, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL,
      MIRROR_PAD, REDUCE_MAX, REDUCE_MIN, RESIZE_BILINEAR]
    runs: false

  - mode: plain
    ops: [ABS, ARG_MAX, ARG_MIN, BATCH_TO_SPACE_ND, DEPTH_TO_SPACE, EXPAND_DIMS, GATHER, GATHER_ND,
      MEAN, MIRROR_PAD, REDUCE_MAX, REDUCE_MIN, RESIZE_NEAREST_NEIGHBOR, SELECT_V2,
      SPACE_TO_BATCH_ND, SPACE_TO_DEPTH, SUM, TRANSPOSE]
    runs: false

  - runs: false
    why: TFLite Micro does not have this operator
    except_ops: [ABS, ADD, ADD_N, ARG_MAX, ARG_MIN, ASSIGN_VARIABLE, AVERAGE_POOL_2D, BATCH_MATMUL,
      BATCH_TO_SPACE_ND, BROADCAST_ARGS, BROADCAST_TO, CALL_ONCE, CAST, CEIL, CONCATENATION,
      CONV_2D, COS, CUMSUM, DEPTHWISE_CONV_2D, DEPTH_TO_SPACE, DEQUANTIZE, DIV,
      DYNAMIC_UPDATE_SLICE, ELU, EMBEDDING_LOOKUP, EQUAL, EXP, EXPAND_DIMS, FILL, FLOOR, FLOOR_DIV,
      FLOOR_MOD, FULLY_CONNECTED, GATHER, GATHER_ND, GREATER, GREATER_EQUAL, HARD_SWISH, IF,
      L2_NORMALIZATION, L2_POOL_2D, LEAKY_RELU, LESS, LESS_EQUAL, LOG, LOGICAL_AND, LOGICAL_NOT,
      LOGICAL_OR, LOGISTIC, LOG_SOFTMAX, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MIRROR_PAD, MUL, NEG,
      NOT_EQUAL, PACK, PAD, PADV2, PRELU, QUANTIZE, READ_VARIABLE, REDUCE_ALL, REDUCE_MAX,
      REDUCE_MIN, RELU, RELU6, RESHAPE, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, REVERSE_V2, ROUND,
      RSQRT, SELECT_V2, SHAPE, SIN, SLICE, SOFTMAX, SPACE_TO_BATCH_ND, SPACE_TO_DEPTH, SPLIT,
      SPLIT_V, SQRT, SQUARE, SQUARED_DIFFERENCE, SQUEEZE, STRIDED_SLICE, SUB, SUM, SVDF, TANH,
      TRANSPOSE, TRANSPOSE_CONV, UNIDIRECTIONAL_SEQUENCE_LSTM, UNPACK, VAR_HANDLE, WHILE, ZEROS_LIKE]
  - ops: CUSTOM
    runs: false
    why: "it is a custom operator; if your firmware registers it, extend the target with `kernels: [{ops: CUSTOM}]`"
--- # tvm
# Apache TVM, through the TFLite importer of Relax.
extends: litert
unread: []
bias_16x8: int32
int16_tables: []
slow: []
kernels:
  - {mode: dynamic, runs: false, why: TVM imports no integer weights with float activations}
  - {mode: weight_only, runs: false, why: TVM imports no DEQUANTIZE of integer constants}
  - {mode: weight_only, weights: float16}
  - {mode: static, weights: [int4, int2], runs: false, why: TVM reads no weights of fewer than 8 bits}
  - mode: static
    runs: false
    why: TVM imports this operator only in float
    except_ops: [ABS, ADD, AVERAGE_POOL_2D, CONCATENATION, CONV_2D, DEPTHWISE_CONV_2D, DEQUANTIZE,
      EXP, FULLY_CONNECTED, GREATER, GREATER_EQUAL, HARD_SWISH, LEAKY_RELU, LESS, LESS_EQUAL, LOG,
      LOGISTIC, LOG_SOFTMAX, MAXIMUM, MAX_POOL_2D, MEAN, MINIMUM, MUL, QUANTIZE, REDUCE_MAX,
      REDUCE_MIN, REDUCE_PROD, RELU, RELU6, RELU_N1_TO_1, RESHAPE, RESIZE_BILINEAR, RSQRT, SOFTMAX,
      SQRT, SQUARED_DIFFERENCE, SUB, SUM, TANH]
  - ops: BATCH_MATMUL
    weights: [float16, int8, int4, int2]
    runs: false
    why: TVM imports it only with two computed operands
  - runs: false
    why: TVM does not import this operator, or computes it wrongly
    ops: [ASSIGN_VARIABLE, BATCH_TO_SPACE_ND, BIDIRECTIONAL_SEQUENCE_LSTM,
      BIDIRECTIONAL_SEQUENCE_RNN, CONV_3D_TRANSPOSE, CUSTOM, DYNAMIC_UPDATE_SLICE, EMBEDDING_LOOKUP, EXPAND_DIMS,
      GATHER_ND, IF, LSTM, READ_VARIABLE, RNN, SCATTER_ND, SPACE_TO_BATCH_ND, STABLEHLO_COMPOSITE,
      SVDF, TRANSPOSE_CONV, UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN, WHILE]
