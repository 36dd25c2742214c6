"""The few choices in which the integer kernels of the runtimes differ."""

from typing import Any, NamedTuple

import numpy as np

FloatType = type[np.floating[Any]]


class Rounding(NamedTuple):
    dense_in_float: bool
    """FULLY_CONNECTED rescales its sums in float64 instead of fixed point."""
    softmax_table_type: FloatType
    """In which the tables of the int16 SOFTMAX are built."""
    prefers_tables: bool
    """int8 LOGISTIC and TANH and int16 RSQRT look up what they would otherwise compute."""
    lstm_from_operators: bool
    """The integer LSTM rounds and saturates as FULLY_CONNECTED, LOGISTIC, TANH and MUL would."""
    recurrent_ratio_type: FloatType
    """In which LSTM and SVDF work out their ratios of scales."""


LITERT = Rounding(
    dense_in_float=True,
    softmax_table_type=np.float64,
    prefers_tables=True,
    lstm_from_operators=False,
    recurrent_ratio_type=np.float32,
)
MICRO = Rounding(
    dense_in_float=False,
    softmax_table_type=np.float32,
    prefers_tables=False,
    lstm_from_operators=True,
    recurrent_ratio_type=np.float64,
)
