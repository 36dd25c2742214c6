# A quarter of the size, and faster on CPUs. Needs no data.
#
# Layers round their inputs to int8 on each call; everything between them stays float. Depthwise and
# very small layers are weight-only on a CPU, which is faster there.
prepare: [balance]
rules:
  - mode: dynamic
    weights: {dtype: int8, granularity: channel}
