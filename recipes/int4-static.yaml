# int4 weights and int8 activations, for the smallest integer models. Needs data.
#
# Four bits are too few for nearest rounding, so this uses the accurate methods.
extends: int8-static-accurate
prepare: [balance, pool_as_mean, smooth, equalize_activations: {weight_bits: 4}]
rules:
  - weights: {dtype: int4, sequential: true}
  # These have few weights, and each one counts.
  - select: {ops: [DEPTHWISE_CONV_2D]}
    weights: {dtype: int8}
  - select: {layer: 0, ops: [CONV_2D]}
    weights: {dtype: int8}
  # Nothing after the last layer averages its errors out.
  - select: {layer: -1}
    weights: {dtype: int8}
