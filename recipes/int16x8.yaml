# Integers throughout, with int16 activations: more exact than int8, and slower. Needs data.
min_snr: 15
prepare: [balance]
rules:
  - mode: static
    weights: {dtype: int8, granularity: channel}
    activations: {dtype: int16, range: minmax}
