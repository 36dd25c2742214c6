# int8-dynamic, rotated: a quarter of the error in transformers. Needs no data.
extends: int8-dynamic
prepare: [rotate, balance]
