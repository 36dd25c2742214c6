rules:
  - mode: static
    weights: {dtype: int8, granularity: channel, range: mse, rounding: gptq, bias_correction: true}
    activations: {dtype: int8, range: mse}
