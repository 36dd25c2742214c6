# About a seventh of the size, for language models. Needs no data, and is better with some.
prepare: [balance]
rules:
  - mode: dynamic
    weights: {dtype: int4, granularity: 32, range: mse}
