# int8-dynamic, rotated: a quarter of the error in language models. Needs no data.
extends: int8-dynamic
prepare: [rotate, balance]
