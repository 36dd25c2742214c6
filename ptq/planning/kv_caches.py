"""Keeps KV caches in a narrow type: new keys and values are rounded, and readers widen them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ptq.calibration import Measure, Range, Request
from ptq.errors import RecipeError
from ptq.graph import DType, Form, Operator, Tensor
from ptq.graph.forms import PLAIN
from ptq.ops import Role
from ptq.planning.algorithm import Operand, TensorTransformationParams, Transformation
from ptq.planning.plan import Plan
from ptq.planning.ranges import Ranges, form_for, union
from ptq.planning.ties import Ties
from ptq.text import byte_size, counted

_HEADROOM = {DType.INT8: 1, DType.INT16: 4}
"""For values beyond those of the samples, where there are bits to spare."""


class KVCaches:
    """State that leaves each signature through a DYNAMIC_UPDATE_SLICE of itself."""

    def __init__(self, dtype: DType, ties: Ties, stated: Collection[Tensor]) -> None:
        self._dtype, self._stated = dtype, stated
        states = [] if dtype is DType.FLOAT32 else ties.states
        self._caches = [group for group in states if _is_cache(group)]
        self._others = len(states) - len(self._caches)
        if dtype is not DType.FLOAT32 and not self._caches:
            raise RecipeError(
                "kv_cache: the model has no float input that DYNAMIC_UPDATE_SLICE turns into an "
                "output; remove the key"
            )

    def requests(self) -> Iterator[Request[Measure]]:
        for group in self._caches if self._dtype.is_integer else ():
            yield from (Request(Range, t) for t in self._seen(group) if t not in self._stated)

    def add_to(self, plan: Plan, ranges: Ranges) -> None:
        for group in self._caches:
            form = self._form(group, ranges)
            plan.inputs |= {tensor: form for tensor in group if tensor.producer is None}
            for op in _updates(group):
                plan.outputs[op.outputs[0]] = form
                operands = [Operand(at, op.inputs[at], Role.DATA) for at in (0, 1)]
                operands.append(Operand(0, op.outputs[0], Role.DATA, is_output=True))
                plan.operators[op] = [
                    TensorTransformationParams(operand, Transformation.QUANTIZE, form)
                    for operand in operands
                ]

    def notes(self) -> list[str]:
        if not self._caches:
            return []
        size = sum(group[0].size for group in self._caches)
        sizes = " -> ".join(byte_size(dtype.nbytes(size)) for dtype in (DType.FLOAT32, self._dtype))
        rest = f"; {counted(self._others, 'other state')} left alone" * bool(self._others)
        return [f"kv_cache: {counted(len(self._caches), 'cache')} in {self._dtype}, {sizes}{rest}."]

    def _seen(self, group: list[Tensor]) -> list[Tensor]:
        """The tensors whose ranges decide the scale."""
        stated = [tensor for tensor in group if tensor in self._stated]
        return stated or [op.operands[1] for op in _updates(group)]

    def _form(self, group: list[Tensor], ranges: Ranges) -> Form:
        """Symmetric, since the caller starts with a cache of zero bytes."""
        if not self._dtype.is_integer:
            return PLAIN[self._dtype]
        seen = self._seen(group)
        low, high = union(*(each.limits for each in map(ranges.of, seen) if each))
        room = 1 if seen[0] in self._stated else _HEADROOM[self._dtype]
        return form_for((room * low, room * high), self._dtype, symmetric=True)


def _updates(group: list[Tensor]) -> list[Operator]:
    return [tensor.producer for tensor in group if tensor.producer]


def _is_cache(group: list[Tensor]) -> bool:
    updates = _updates(group)
    return bool(updates) and all(
        op.kind == "DYNAMIC_UPDATE_SLICE" and op.inputs[0] in group for op in updates
    )
