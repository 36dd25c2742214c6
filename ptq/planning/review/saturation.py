"""Keeps attention masks in integers by letting them saturate.

SOFTMAX cannot tell -1e9 from a value a little below the least real score. So each tensor on a
mask's way gets a stated range, just deep enough for that.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import NamedTuple

from ptq.analysis.masks import DEEP, find_masks, is_switch
from ptq.analysis.probing import scalar
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, data_inputs, spec_of
from ptq.planning.choose import Choice
from ptq.planning.ranges import Limits, Ranges, union

_MARGINS = {DType.INT8: 8, DType.INT16: 12}
"""How far a masked score lies below all others. More would only cost resolution."""


class _Term(NamedTuple):
    """A tensor times a gain, which makes its masks negative."""

    tensor: Tensor
    gain: float


def saturate_masks(
    choices: dict[Operator, Choice], ranges: Ranges, outputs: Collection[Tensor]
) -> list[str]:
    """States a range for each tensor that takes a mask to a SOFTMAX. Returns a note, if any."""
    masks = find_masks(list(choices), ranges)
    paths: dict[Operator, _MaskPath] = {}
    for op, choice in choices.items():
        if op.kind == "SOFTMAX" and choice.got.activations and op.option("beta", 0) > 0:
            scores, headroom = _Term(op.operands[0], 1), choice.settings.activations.headroom
            path = _MaskPath(choices, ranges, max(DEEP, masks.get(scores.tensor, 0) / 2), headroom)
            if path.threshold < 0 and path.is_masked(scores) and isfinite(low := path.low(scores)):
                path.cut(scores, low - _MARGINS[choice.got.activations] / op.option("beta"))
                paths[op] = path
    while leaks := _leaking(paths, outputs):
        paths = {op: path for op, path in paths.items() if op not in leaks}
    for path in paths.values():
        for tensor, limits in (path.switches | path.limits).items():
            ranges.stated[tensor] = union(limits, ranges.stated.get(tensor, limits))
    numbers = ", ".join(f"#{op.number}" for op in paths)
    return [f"Masks saturate just below the least score, before {numbers}."] if paths else []


def _leaking(paths: dict[Operator, _MaskPath], outputs: Collection[Tensor]) -> set[Operator]:
    """The SOFTMAX operators whose masks also go where their size may matter."""
    known = {*paths, *(tensor.producer for path in paths.values() for tensor in path.limits)}
    return {
        op
        for op, path in paths.items()
        for tensor in path.limits
        if tensor in outputs or any(r not in known and r.kind != "SHAPE" for r in tensor.readers)
    }


@dataclass
class _MaskPath:
    """The tensors that take masks to one SOFTMAX, and the ranges that they need."""

    choices: dict[Operator, Choice]
    ranges: Ranges
    threshold: float
    """What lies below this is a mask."""
    headroom: float
    limits: dict[Tensor, Limits] = field(default_factory=dict)
    switches: dict[Tensor, Limits] = field(default_factory=dict)
    """The zeros and ones by which a mask is multiplied. The samples may have had no ones."""
    _masked: dict[_Term, bool] = field(default_factory=dict)

    def is_masked(self, term: _Term) -> bool:
        if term not in self._masked:
            tensor, op = term.tensor, term.tensor.producer
            if tensor in self.ranges.stated:
                found = False
            elif terms := self._terms(term):
                found = any(map(self.is_masked, terms))
            else:
                # QUANTIZE turns huge floats into the least integer, whatever their sign.
                is_converted = not (op in self.choices and self.choices[op].is_static)
                may_be = tensor.is_constant or (is_converted and term.gain > 0)
                found = may_be and self._bounds(term)[0] < self.threshold
            self._masked[term] = found
        return self._masked[term]

    def low(self, term: _Term) -> float:
        """The term's least value, masks aside."""
        tensor = term.tensor
        if not self.is_masked(term):
            return self._bounds(term)[0] * self._room(tensor)
        if self._switch(term):
            return 0
        if terms := self._terms(term):
            return sum(map(self.low, terms)) if _is_sum(tensor) else min(map(self.low, terms))
        if tensor.is_constant:
            values = term.gain * tensor.stored().astype(float)
            return float(values.min(where=values >= self.threshold, initial=inf))
        seen = self.ranges.of(tensor)
        assert seen is not None
        # The octaves set only a deep mask apart from the values beside it.
        reach = 2 ** (seen.octaves % 2**seen.LARGE).bit_length() if seen.has_outliers else 0
        return term.gain * min(seen.high, -reach)

    def cut(self, term: _Term, floor: float) -> None:
        """Sets the limits with which the masks of a term saturate at `floor`."""
        tensor, high, terms = term.tensor, self._high(term), self._terms(term)
        # What QUANTIZE makes of a huge float would wrap around with a negative zero point.
        low = min(floor, 0 if terms else -high)
        limits = _ordered(low / term.gain, high / term.gain)
        self.limits[tensor] = union(limits, self.limits.get(tensor, limits))
        if switch := self._switch(term):
            self._state(switch)
        for at, each in enumerate(terms):
            others = [*terms[:at], *terms[at + 1 :]] if _is_sum(tensor) else []
            if self.is_masked(each):
                self.cut(each, floor - sum(map(self._high, others)))

    def _terms(self, term: _Term) -> list[_Term]:
        """The terms that the term's producer adds up or selects from; none unless it is static."""
        op, gain = term.tensor.producer, term.gain
        if not (op and op in self.choices and self.choices[op].is_static) or op.fused != "NONE":
            return []
        inputs, spec = list(data_inputs(op).values()), spec_of(op)
        if op.kind == "SUB":
            return [_Term(inputs[0], gain), _Term(inputs[1], -gain)]
        if op.kind == "ADD" or (spec.scale is Scale.SAME and not spec.mixes):
            return [_Term(tensor, gain) for tensor in inputs]
        if not (scaled := _scaled(op)):
            return []
        tensor, constant, factor = scaled
        if switch := self._switch(term):
            return [_Term(constant, gain * switch.gain)]
        return [_Term(tensor, gain * factor)]

    def _switch(self, term: _Term) -> _Term | None:
        """If the term is a mask times 0 or 1: that factor."""
        if not (term.tensor.producer and (scaled := _scaled(term.tensor.producer))):
            return None
        tensor, _, factor = scaled
        switch = _Term(tensor, 1 if term.gain * factor < 0 else -1)
        low, high = self._bounds(switch)
        is_deep = -abs(term.gain * factor) < self.threshold
        return switch if is_deep and low >= 0 and high in (0, 1) and is_switch(tensor) else None

    def _state(self, switch: _Term) -> None:
        self.switches[switch.tensor] = _ordered(0, switch.gain)
        if (op := switch.tensor.producer) and spec_of(op).scale is Scale.SAME:
            for tensor in data_inputs(op).values():
                if self._bounds(source := _Term(tensor, switch.gain)) == (0, 0):
                    self._state(source)

    def _bounds(self, term: _Term) -> Limits:
        """The term's extremes. Before calibration they are 0, and no scale is made of them."""
        low, high = seen.limits if (seen := self.ranges.of(term.tensor)) else (0, 0)
        return _ordered(low * term.gain, high * term.gain)

    def _high(self, term: _Term) -> float:
        return max(self._bounds(term)[1], 0) * self._room(term.tensor)

    def _room(self, tensor: Tensor) -> float:
        return 1 if tensor.is_constant else self.headroom


def _ordered(one: float, other: float) -> Limits:
    return min(one, other), max(one, other)


def _is_sum(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.kind in ("ADD", "SUB")


def _scaled(op: Operator) -> tuple[Tensor, Tensor, float] | None:
    """For a product with one number: the other factor, the constant, and its value."""
    for tensor, constant in (op.operands, op.operands[::-1]) if op.kind == "MUL" else ():
        if factor := scalar(constant):
            return tensor, constant, factor
    return None
