"""What is known of the values of each float tensor."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from ptq.calibration import Measurements, Range, Request
from ptq.graph import DType, Form, Model, Operator, Tensor
from ptq.graph.calls import CALLS, Slot
from ptq.ops import Scale, data_inputs, data_outputs, spec_of
from ptq.ops.domains import EVERYTHING, clamp_of, cut
from ptq.ops.limits import LEAST_STEP
from ptq.planning.constants import Constants

Limits = tuple[float, float]

EMPTY_STEP = 2.0**-20
"""The scale of a tensor that was always 0: fine enough not to disturb its neighbours."""


@dataclass
class Ranges:
    stated: dict[Tensor, Limits]
    """By the recipe, or by the model's own rounding."""
    measurements: Measurements
    constants: Constants
    covered: Mapping[Tensor, Limits] = field(default_factory=dict)
    """What a calibrated range holds at least, since the metadata says that it can occur."""
    _trained: dict[Tensor, Form] = field(default_factory=dict)

    def take_over(self, forms: dict[Tensor, Form]) -> None:
        """The forms that a model gives its tensors itself. A stated range goes before them."""
        self._trained = {t: form for t, form in forms.items() if t not in self.stated}
        self.stated |= {tensor: form.span for tensor, form in self._trained.items()}

    def stated_for(self, tensors: Collection[Tensor]) -> list[Limits]:
        """Of tensors that share a form. The recipe speaks for all of them, the model for each."""
        found = [tensor for tensor in tensors if tensor in self.stated]
        own = [tensor for tensor in found if tensor not in self._trained]
        return [self.stated[t] for t in own or found if own or len(found) == len(tensors)]

    def trained(self, tensors: Collection[Tensor], dtype: DType) -> Form | None:
        """The form that the model gives them all, if it has that type."""
        form, *others = {self._trained.get(tensor) for tensor in tensors}
        return form if form and not others and form.dtype is dtype else None

    def widened(self, tensor: Tensor, calibrated: Limits) -> Limits:
        return union(calibrated, self.covered.get(tensor, calibrated))

    def of(self, tensor: Tensor) -> Range | None:
        """None for an activation before calibration."""
        if tensor in self.stated:
            return Range(*self.stated[tensor])
        if tensor.is_constant:
            return self.constants.range(tensor)
        seen = self.measurements.get(Request(Range, tensor))
        if seen and tensor in self.covered:
            return Range(*self.widened(tensor, seen.limits), seen.octaves)
        return seen

    def span(self, tensor: Tensor) -> float:
        low, high = seen.limits if (seen := self.of(tensor)) else (0, 0)
        return max(high, 0) - min(low, 0)

    def levels(self, span: float, tensor: Tensor, dtype: DType) -> float:
        """How many steps of the tensor's own form a span covers."""
        seen = self.of(tensor)
        if seen is None or not math.isfinite(seen.peak):
            return math.inf
        return span / form_for(seen.limits, dtype).step


def all_ranges(model: Model, needed: Collection[Tensor] = ()) -> Iterator[Request[Range]]:
    for graph in model.subgraphs:
        for tensor in [*graph.inputs, *(t for op in graph.operators for t in op.outputs)]:
            if tensor.is_float and not tensor.is_constant:
                yield Request(Range, tensor, is_optional=tensor not in needed)


def read_domains(
    static: Mapping[Operator, DType], outputs: Collection[Tensor], slots: Iterable[Slot]
) -> dict[Tensor, Limits]:
    """For the tensors of static operators, the bounds beyond which no reader sees a change."""
    found: dict[Tensor, Limits] = {}
    handed: dict[Tensor | None, list[Tensor]] = {}
    for slot in slots:
        used = (tensor for tensor in slot.copies if tensor.readers or tensor in outputs)
        handed.setdefault(slot.op.input(slot.position), []).extend(used)

    def of_reader(op: Operator) -> Limits:
        spec, results = spec_of(op), data_outputs(op)
        if op not in static:
            return clamp_of(op)
        if spec.scale is not Scale.SAME:
            return spec.domain_in(static[op])
        if spec.mixes or not results or len(results) < len(op.outputs):
            return EVERYTHING
        return cut(union(*(found.get(tensor, EVERYTHING) for tensor in results)), clamp_of(op))

    def of_tensor(tensor: Tensor) -> Limits:
        if tensor in outputs:
            return EVERYTHING
        readers = (op for op in tensor.readers if op.kind not in CALLS)
        domains = [*map(of_reader, readers), *map(of_tensor, handed.get(tensor, ()))]
        return union(*domains) if domains else EVERYTHING

    for op in reversed(list(static)):
        found |= {tensor: of_tensor(tensor) for tensor in data_outputs(op)}
    read: Iterable[Tensor] = (
        t for op in static for t in data_inputs(op).values() if not t.is_constant
    )
    read = chain(read, *handed.values())
    return found | {tensor: of_tensor(tensor) for tensor in read if tensor not in found}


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
