"""The numeric ranges that integer kernels can handle, and how well a kernel runs."""

from enum import IntEnum

from ptq.graph import DType

ACCUMULATOR_LIMITS = {DType.INT32: 0.9 * 2**31, DType.INT64: 0.9 * 2**39}
"""By the type of the bias. Some NPUs keep only 40 bits of an int64 one."""
LEAST_MULTIPLIER = 2.0**-30
"""Kernels turn much smaller ones into 0, which would lose the bias of a dead channel."""
MOST_QUANTIZED_STEPS = 2.0**30
"""QUANTIZE turns a float that is twice as many steps above 0 into the least integer."""
LEAST_STEP = 2.0**-50
"""Products of two such scales are still normal float32 numbers."""


class Status(IntEnum):
    """From best to worst."""

    FAST = 0
    SLOW = 1
    RISKY = 2
    """It runs, but is wrong or aborts for some values. Planning avoids it where it can."""
    REFUSED = 3
