"""What is known of the values of each float tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ptq.calibration import Measurements, Range, Request
from ptq.graph import DType, Form, Tensor
from ptq.ops.limits import LEAST_STEP
from ptq.planning.constants import Constants

Limits = tuple[float, float]

EMPTY_STEP = 2.0**-20
"""The scale of a tensor that was always 0: fine enough not to disturb its neighbours."""


@dataclass
class Ranges:
    stated: dict[Tensor, Limits]
    """By the recipe."""
    measurements: Measurements
    constants: Constants

    def of(self, tensor: Tensor) -> Range | None:
        """None for an activation before calibration."""
        if tensor in self.stated:
            return Range(*self.stated[tensor])
        if tensor.is_constant:
            return self.constants.range(tensor)
        return self.measurements.get(Request(Range, tensor))


def form_for(limits: Limits, dtype: DType, least_step: float = 0, symmetric: bool = False) -> Form:
    """The finest form that holds `limits` and 0 exactly. int16 kernels need it symmetric."""
    low, high = min(limits[0], 0), max(limits[1], 0)
    least, greatest = dtype.limits
    symmetric = symmetric or dtype is DType.INT16
    step = max(-low, high) / greatest if symmetric else (high - low) / (greatest - least)
    step = max(step or EMPTY_STEP, least_step, LEAST_STEP)
    assert math.isfinite(step)
    return Form.per_tensor(dtype, step, 0 if symmetric else least + round(-low / step))


def union(*limits: Limits) -> Limits:
    return min((low for low, _ in limits), default=0), max((high for _, high in limits), default=0)
