# int4-dynamic, rounded with GPTQ: about a third of the error. Needs data, and takes minutes.
extends: int4-dynamic
min_snr: 10
rules:
  - weights: {rounding: gptq}
