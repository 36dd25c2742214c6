"""The values to which a FAKE_QUANT or a Q/DQ pair rounds."""

from __future__ import annotations

from math import floor, inf
from typing import NamedTuple

import numpy as np

from ptq.graph import Array, DType, Form, Operator


class Levels(NamedTuple):
    """The multiples of a step to which an operator rounds."""

    step: float
    least: int
    greatest: int

    @classmethod
    def of_form(cls, form: Form) -> Levels:
        return cls(form.step, *(limit - form.zero for limit in form.dtype.limits))

    @classmethod
    def of_fake_quant(cls, op: Operator) -> Levels | None:
        """The levels of a valid FAKE_QUANT, whose range the runtime shifts until 0 is a level."""
        if op.kind != "FAKE_QUANT" or [t.is_float for t in op.operands + op.outputs] != [True] * 2:
            return None
        bits, first = op.option("num_bits", 0), int(op.option("narrow_range", False))
        if len(op.outputs) != 1 or not 2 <= bits <= 16:
            return None
        low, high, last = np.float32(op.option("min")), np.float32(op.option("max")), 2**bits - 1
        with np.errstate(all="ignore"):
            if not 0 < (step := (high - low) / (last - first)) < inf:
                return None
            zero = floor(float(np.clip(first - low / step, first, last)) + 0.5)
        return cls(float(step), first - zero, last - zero)

    def multiples(self, real: Array) -> Array:
        return np.asarray(np.floor(real / self.step + 0.5).clip(self.least, self.greatest))

    def form(self) -> Form:
        """An int8 form that starts at the least level, or else the finest int16 form for them."""
        if self.greatest - self.least < 256:
            is_centred = (self.least, self.greatest) == (-127, 127)
            return Form.per_tensor(DType.INT8, self.step, 0 if is_centred else -128 - self.least)
        reach = max(-self.least / 32768, self.greatest / 32767)
        return Form.per_tensor(DType.INT16, self.step * reach)
