# An eighth of the size; computes in float. Needs no data, and is better with some.
#
# DEQUANTIZE cannot read blocks, so each channel has one scale. Check the error: for CNNs,
# int4-static is far more accurate.
prepare: [balance]
rules:
  - mode: weight_only
    weights: {dtype: int4, granularity: channel, range: mse}
