# int8-static, with every method that lowers the error. Needs data, and takes longer.
extends: int8-static
prepare: [balance, pool_as_mean, smooth, equalize_activations]
rules:
  - weights: {range: mse, rounding: gptq, bias_correction: true}
    activations: {range: tails}
