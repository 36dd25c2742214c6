# Integer layers, for microcontrollers, NPUs and the fastest CPU kernels. Needs data.
#
# Activations get the range that they had on the samples. On a CPU, a few cheap operators stay
# float, which is faster there. `io: int8` ends that, and makes the inputs and outputs integers
# too; add `strict: true` to be sure that no operator stays float.
prepare: [balance]
rules:
  - mode: static
    weights: {dtype: int8, granularity: channel}
    activations: {dtype: int8, range: minmax}
