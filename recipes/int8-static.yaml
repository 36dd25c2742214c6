# Integer layers, for microcontrollers, NPUs and the fastest CPU kernels. Needs data.
#
# Activations get the range that they had on the samples. On a CPU, a few cheap operators stay
# float, which is faster there. `io: int8` makes the inputs and outputs integers, and
# `strict: true` every operator.
prepare: [balance]
rules:
  - mode: static
    weights: {dtype: int8, granularity: channel}
    activations: {dtype: int8, range: minmax}
