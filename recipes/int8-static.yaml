# Integers throughout, for microcontrollers, NPUs and the fastest CPU kernels. Needs data.
#
# Activations get the range that they had on the samples. Add `io: int8` to leave no float at all.
prepare: [balance]
rules:
  - mode: static
    weights: {dtype: int8, granularity: channel}
    activations: {dtype: int8, range: minmax}
