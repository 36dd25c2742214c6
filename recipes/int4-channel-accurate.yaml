# int4-dynamic-accurate with one scale per channel: smaller and faster, with more error. Needs data.
extends: int4-dynamic-accurate
rules:
  - weights: {granularity: channel}
