"""The numeric ranges that integer kernels can handle, and how well a kernel runs."""

from enum import IntEnum

from ptq.graph import DType

ACCUMULATOR_LIMITS = {DType.INT32: 0.9 * 2**31, DType.INT64: 0.9 * 2**39}
"""The largest safe sum, by the type of the bias. Some NPUs keep only 40 bits of an int64."""
LEAST_MULTIPLIER = 2.0**-30
"""Kernels round much smaller multipliers to 0, which loses the bias of a dead channel."""
MOST_QUANTIZED_STEPS = 2.0**30
"""At twice this many steps above 0, QUANTIZE overflows and gives the least integer."""
LEAST_STEP = 2.0**-50
"""The smallest scale. The product of two is still a normal float32 number."""


class Status(IntEnum):
    """How well a target runs an operator, from best to worst."""

    FAST = 0
    SLOW = 1
    RISKY = 2
    """It runs, but is wrong or aborts for some values. Planning avoids it where it can."""
    REFUSED = 3
