# Half the size, with almost no error. Needs no data.
#
# Weights are stored as float16 and widened when the model loads; it computes in float32.
rules:
  - mode: weight_only
    weights: {dtype: float16}
