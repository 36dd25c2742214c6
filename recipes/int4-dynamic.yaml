# About a seventh of the size, for language models. Needs no data, and is better with some.
rules:
  - mode: dynamic
    weights: {dtype: int4, granularity: 32, range: mse}
