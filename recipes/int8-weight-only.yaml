# A quarter of the size; computes in float. Needs no data.
#
# Weights are widened when the model loads, so it saves storage, but no time or memory.
prepare: [balance]
rules:
  - mode: weight_only
    weights: {dtype: int8, granularity: channel}
