# int4-dynamic, rotated and rounded with GPTQ: a fifth of the error. Needs data, and takes minutes.
extends: int4-dynamic
prepare: [rotate, balance]
rules:
  - weights: {rounding: gptq, sequential: true}
