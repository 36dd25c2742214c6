"""A tied group: tensors that share one form, and what that form has to hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from ptq.graph import DType, Form
from ptq.planning.ranges import Limits, form_for, union


@dataclass(frozen=True)
class Group:
    dtype: DType
    limits: Limits = (0, 0)
    """The real values that it must hold."""
    symmetric: bool = False
    least_step: float = 0
    pinned: Form | None = None
    """The form that a kernel or the recipe dictates."""
    coarsest_step: float = inf
    """Beyond this, sharing a form costs its readers more than a conversion would."""

    @cached_property
    def form(self) -> Form:
        return self.pinned or form_for(self.limits, self.dtype, self.least_step, self.symmetric)

    def united(self, other: Group) -> Group:
        return Group(
            self.dtype,
            union(self.limits, other.limits),
            self.symmetric or other.symmetric,
            max(self.least_step, other.least_step),
            self.pinned or other.pinned,
            min(self.coarsest_step, other.coarsest_step),
        )

    def is_served_by(self, form: Form) -> bool:
        (low, high), step = form.span, form.step
        return (
            self.pinned in (None, form)
            and (self.pinned is not None or low - step <= self.limits[0])
            and (self.pinned is not None or self.limits[1] <= high + step)
            and not (self.symmetric and form.zero)
            and self.least_step * 0.999 <= step <= self.coarsest_step
        )

    def tolerating(self, loss: float) -> Group:
        """The same, but never more than `loss` times as coarse as it is now."""
        return replace(self, coarsest_step=min(self.coarsest_step, loss * self.form.step))
