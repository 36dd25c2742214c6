# int4-dynamic, rounded with GPTQ: about a third of the error. Needs data, and takes minutes.
extends: int4-dynamic
rules:
  - weights: {rounding: gptq}
