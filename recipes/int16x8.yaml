# int16 activations, for microcontrollers and NPUs: more exact than int8. Needs data.
#
# On a desktop CPU it takes 19 to 60 times as long as float; use int8-dynamic there.
prepare: [balance]
rules:
  - mode: static
    weights: {dtype: int8, granularity: channel}
    activations: {dtype: int16, range: minmax}
