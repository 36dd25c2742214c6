"""What is known of the values of each float tensor, constant or computed."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ptq.analysis.bounds import EVERYTHING, clamp_of, cut
from ptq.analysis.gates import gate_of
from ptq.calibration import Measurements, Range, Request
from ptq.errors import ModelError
from ptq.graph import Array, Buffer, DType, Form, Model, Operator, Tensor
from ptq.graph.buffers import results
from ptq.graph.calls import CALLS, Slot
from ptq.graph.forms import blocked
from ptq.ops import Scale, bias_of, data_inputs, data_outputs, spec_of, weights_of
from ptq.ops.precision import LEAST_STEP

Limits = tuple[float, float]

EMPTY_STEP = 2.0**-20
"""The scale of a tensor that was always 0: fine enough not to disturb its neighbours."""

_Key = tuple[Buffer | None, tuple[int, ...], int]
"""Values, their shape, and the axis of their channels."""


@dataclass
class Ranges:
    """The range of each tensor: stated, or else read from a constant or measured."""

    stated: dict[Tensor, Limits]
    """The ranges that the recipe or the model's own rounding gives."""
    measurements: Measurements
    constants: Constants
    covered: Mapping[Tensor, Limits] = field(default_factory=dict)
    """What a calibrated range holds at least, since the metadata says that it can occur."""
    _prequantized: dict[Tensor, Form] = field(default_factory=dict)

    def take_over(self, forms: dict[Tensor, Form]) -> None:
        """Treats the model's own forms as stated ranges, where the recipe states none."""
        self._prequantized = {t: form for t, form in forms.items() if t not in self.stated}
        self.stated |= {tensor: form.span for tensor, form in self._prequantized.items()}

    def stated_for(self, tensors: Collection[Tensor]) -> list[Limits]:
        """The stated ranges of tensors with one form: the recipe's, or the model's for all."""
        found = [tensor for tensor in tensors if tensor in self.stated]
        own = [tensor for tensor in found if tensor not in self._prequantized]
        return [self.stated[t] for t in own or found if own or len(found) == len(tensors)]

    def prequantized(self, tensors: Collection[Tensor], dtype: DType) -> Form | None:
        """The form that the model gives them all, if it has that type."""
        form, *others = {self._prequantized.get(tensor) for tensor in tensors}
        return form if form and not others and form.dtype is dtype else None

    def widened(self, tensor: Tensor, calibrated: Limits) -> Limits:
        return union(calibrated, self.covered.get(tensor, calibrated))

    def of(self, tensor: Tensor) -> Range | None:
        """The tensor's range; None for an activation that has not been measured."""
        if tensor in self.stated:
            return Range(*self.stated[tensor])
        if tensor.is_constant:
            return self.constants.range(tensor)
        seen = self.measurements.get(Request(Range, tensor))
        if seen and tensor in self.covered:
            return Range(*self.widened(tensor, seen.limits), seen.octaves)
        return seen

    def span(self, tensor: Tensor) -> float:
        """The width of the tensor's range, with 0 included."""
        low, high = seen.limits if (seen := self.of(tensor)) else (0, 0)
        return max(high, 0) - min(low, 0)

    def levels(self, span: float, tensor: Tensor, dtype: DType) -> float:
        """How many steps of the tensor's own form a span covers."""
        seen = self.of(tensor)
        if seen is None or not math.isfinite(seen.peak):
            return math.inf
        return span / form_for(seen.limits, dtype).step


def all_ranges(model: Model, needed: Collection[Tensor] = ()) -> Iterator[Request[Range]]:
    """A request for each float activation. Only the `needed` ones are required."""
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

    def neighbours(tensor: Tensor) -> list[Operator]:
        return [tensor.producer, *tensor.readers] if tensor.producer else tensor.readers

    def of_tensor(tensor: Tensor) -> Limits:
        if tensor in outputs:
            return EVERYTHING
        is_coarse = all(static.get(op) is not DType.INT16 for op in neighbours(tensor))
        if is_coarse and (gate := gate_of(tensor, outputs)):
            return float(gate.shut_below.min()), math.inf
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


class _Extremes(NamedTuple):
    low: Array
    high: Array
    peak: float


class Constants:
    """The extremes of constants. Each is read once."""

    def __init__(self) -> None:
        self._extremes: dict[_Key, _Extremes] = {}
        self._ranges: dict[Hashable, Range] = {}

    def extremes(self, tensor: Tensor, axis: int) -> tuple[Array, Array]:
        """The least and the greatest value for each index along `axis`."""
        return self._of(tensor, axis)[:2]

    def peak(self, tensor: Tensor, axis: int) -> float:
        """The greatest magnitude; NaN if any value is."""
        return self._of(tensor, axis).peak

    def refuse_broken(self, ops: list[Operator]) -> None:
        """Raises if weights or biases are not numbers. Tables may hold masks."""
        found = [each for op in ops for each in weights_of(op) if each.tensor.is_float]
        self._scan((weights.tensor, weights.axis) for weights in found)
        for weights in found:
            peak = self.peak(weights.tensor, weights.axis)
            if math.isnan(peak) or (math.isinf(peak) and weights.input):
                raise _broken(weights.tensor, weights.op)
        for op in ops:
            bias = bias_of(op)
            if bias and bias.is_constant and bias.is_float and np.isnan(bias.stored()).any():
                raise _broken(bias, op)

    def range(self, tensor: Tensor) -> Range:
        key = tensor.buffer, tensor.shape
        if key not in self._ranges:
            self._ranges[key] = found = Range()
            for piece in tensor.pieces(lambda values, _: found.add(values)):
                piece.work()
        return self._ranges[key]

    def _of(self, tensor: Tensor, axis: int) -> _Extremes:
        if (key := (tensor.buffer, tensor.shape, axis)) not in self._extremes:
            self._scan([(tensor, axis)])
        return self._extremes[key]

    def _scan(self, wanted: Iterable[tuple[Tensor, int]]) -> None:
        """Reads all tensors as one stream of pieces, so that no core waits between them."""
        tensors = {(tensor.buffer, tensor.shape, axis): tensor for tensor, axis in wanted}
        pieces = (
            piece
            for key, tensor in tensors.items()
            if key not in self._extremes
            for piece in tensor.pieces(partial(_of_rows, key))
        )
        for key, parts in groupby(results(pieces), itemgetter(0)):
            _, lows, highs = zip(*parts, strict=True)
            if len(lows) == 1:
                low, high = lows[0], highs[0]
            elif key[-1] == 0:
                low, high = np.concatenate(lows), np.concatenate(highs)
            else:
                low, high = np.min(lows, 0), np.max(highs, 0)
            peak = max(-low.item(low.argmin()), high.item(high.argmax()))
            self._extremes[key] = _Extremes(low, high, peak)


def _of_rows(key: _Key, values: Array, rows: slice) -> tuple[_Key, Array, Array]:
    channels = blocked(values, key[-1])
    return key, channels.min((0, 2)), channels.max((0, 2))


def _broken(tensor: Tensor, op: Operator) -> ModelError:
    return ModelError(
        f"the weights {tensor} of {op} hold NaN or infinity; "
        "the float model is broken, so train or export it again"
    )
