# int16x8, with every method that lowers the error. Needs data, and takes longer.
extends: int16x8
prepare: [balance, smooth]
rules:
  - weights: {range: mse, rounding: gptq, bias_correction: true}
    # 16 bits can spare one, so that values beyond those of the samples are not clipped.
    activations: {headroom: 2}
