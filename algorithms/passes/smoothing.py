"""The pass `smooth`, which evens out the channels that layers read and write.

Factors that fit each channel's peak would clip on other samples, where a channel that was quiet
may be loud. So channels below a floor keep their size, and the floor and the strength are chosen
by cross-validation: a channel's factor is judged on the sample with its peak, as if that sample
had been left out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ptq.plugin import (
    Array,
    DType,
    Measure,
    Model,
    Moments,
    Operator,
    Pass,
    PassContext,
    Patches,
    Peaks,
    Precision,
    Reaches,
    Request,
    Rewrite,
    Scale,
    Subgraph,
    Tensor,
    Weights,
    normalized_stream,
    spec_of,
)

from .channels import (
    ChannelGroup,
    ChannelGroups,
    by_input_channel,
    exact_in_int8,
    is_linear,
    layer_weights,
)

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_FLOORS = (0.25, 0.5, 0.75, 0.9, 0.97, 0.99)
"""Quantiles of the channels' peaks."""
_ROUNDING = 1 / (12 * 127**2)
"""The power of the rounding noise in int8, relative to the square of the peak."""
_INPUT_CAUTION, _OUTPUT_CAUTION, _STREAM_CAUTION = 8, 32, 1
"""How many times a clipped peak counts. It stands for its neighbours too, and before an activation
it is the rare feature that decides. In a residual stream it is one term of many."""
_LEAST_GAIN, _LEAST_FITTED_GAIN = 1.5, 2
"""The factor by which the estimated noise must fall, with and without samples to leave out."""
_OUTLIER_RATIO = 3
"""An output outside a stream needs a channel that is this many times the median one."""
_TRIES = 8
"""The most tries for one group. Each reads all its weights, and a residual stream has many."""

_Candidates = dict[Tensor, list[Operator]]
_Rule = Callable[[Array], Array]
"""Gives the divisors for channels with these peaks."""


@dataclass(frozen=True)
class Smooth(Pass):
    """Moves activation outliers into the weights, like SmoothQuant (Xiao et al., 2023).

    All channels of an activation share one scale, so a few large ones leave the rest with few
    levels. A layer's input is divided by a factor for each channel, and its weights are multiplied
    by it. Its output is divided too, which is free where each row of weights has its own scale.
    """

    strength: float | None = None
    """How much of the outliers moves into the weights. By default, the best for each tensor."""

    def __post_init__(self) -> None:
        if self.strength is not None and not 0 <= self.strength <= 1:
            raise ValueError(f"strength runs from 0 to 1, so it cannot be {self.strength}")

    def requests(self, model: Model, context: PassContext) -> Iterator[Request[Measure]]:
        groups, stream = ChannelGroups(model, context.pinned), {*normalized_stream(model.operators)}
        for graph in model.subgraphs:
            for tensor, layers in _candidates(groups, graph, stream).items():
                tensors = tensor, *(layer.outputs[0] for layer in layers)
                are_products = all(map(_is_product, layers))
                yield _moments(tensor, is_optional=not are_products)
                yield from (Request(Reaches, each, is_optional=True) for each in tensors)
                yield from (Request(Peaks, each) for each in tensors if are_products)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        groups, stream = ChannelGroups(model, context.pinned), {*normalized_stream(model.operators)}
        work = _Rescaling(groups, stream, context)
        for candidates in [_candidates(groups, graph, stream) for graph in model.subgraphs]:
            work.inputs(candidates, _STRENGTHS if self.strength is None else [self.strength])
            for layer in (layer for layers in candidates.values() for layer in layers):
                work.output(layer)
        if not work.rescaled:
            return None
        counts = f"tensors rescaled: {len(work.rescaled)}, MULs added: {len(work.products)}"
        return Rewrite(f"smooth: evened out channels ({counts}).", work.holders_of_outliers())


class _Peaks(NamedTuple):
    """Each channel's greatest magnitude, with and without the sample that has it."""

    first: Array
    second: Array
    rows: int
    """How many values each channel had; 0 if the statistics do not tell the samples apart."""

    def floors(self, least: float) -> list[float]:
        """Returns the floors to try. Only left-out samples can speak for a higher one."""
        higher = np.quantile(self.first, _FLOORS).tolist() if self.rows else []
        return [least, *(each for each in higher if each > least)]

    def noise(self, floor: float, rule: _Rule, energy: Array, caution: float) -> float:
        """Returns the noise of rounding, and of clipping left-out samples, in `_ROUNDING`s.

        `energy` says by how much the error of each channel counts.
        """
        floored = np.maximum(self.first, floor)
        factors = rule(floored)
        rounding = np.max(floored / factors) ** 2 * np.sum(energy * factors**2)
        if not self.rows or len(factors) < 2:
            return float(rounding)
        levels = self.first / factors
        runner_up, greatest = np.partition(levels, -2)[-2:]
        of_others = np.where(levels == greatest, runner_up, greatest)
        limits = np.maximum(of_others * rule(np.maximum(self.second, floor)), self.second)
        clipped = np.sum(energy * np.maximum(self.first - limits, 0) ** 2)
        return float(rounding + caution * clipped / (self.rows * _ROUNDING))


@dataclass
class _Rescaling:
    """One run of the pass."""

    groups: ChannelGroups
    stream: Collection[Operator]
    """The normalizations, and the residual sums between them."""
    context: PassContext
    rescaled: set[Tensor] = field(default_factory=set)
    products: list[Operator] = field(default_factory=list)
    """The MULs that were added."""
    later: list[Operator] = field(default_factory=list)
    """The operators that move a restored output on, and those that then read it."""

    def inputs(self, candidates: _Candidates, strengths: Sequence[float]) -> None:
        tries: Counter[ChannelGroup | None] = Counter()
        for tensor, layers in candidates.items():
            peaks, moments = self._peaks(tensor), self.context.measurements.get(_moments(tensor))
            if tensor in self.rescaled or not (peaks and moments):
                continue
            group = self.groups.of(tensor)
            if peaks.rows and not group and self._stays_int8(tensor.producer):
                continue
            tries[group] += 1
            if group and tries[group] > _TRIES:
                continue
            readers = (
                group.reading_weights if group else list(filter(None, map(layer_weights, layers)))
            )
            factors = _input_factors(peaks, moments.power[0], readers, strengths)
            if factors is None:
                continue
            if group is None:
                group, factors = self.groups.products_before(layers), 1 / exact_in_int8(1 / factors)
                self.products += group.writers
            group.divide(factors)
            self.rescaled.update(group.tensors)

    def output(self, layer: Operator) -> None:
        output, peaks = layer.outputs[0], self._peaks(layer.outputs[0])
        if not peaks or output in self.rescaled:
            return
        later = _readers_through_moves(output)
        ends = [op for op in later if not _is_move(op)]
        is_stream = bool(peaks.rows and ends) and all(op in self.stream for op in ends)
        is_free = is_stream or all(map(_is_elementwise, output.readers))
        if not (is_free and all(map(is_linear, self.groups.twins(layer)))):
            return
        if peaks.rows and any(map(self._stays_int8, ends)):
            return
        if (factors := _output_factors(peaks, is_stream=is_stream)) is not None:
            group = self.groups.products_after(layer)
            group.divide(factors)
            self.rescaled.update(group.tensors)
            self.products += group.readers
            self.later += later

    def holders_of_outliers(self) -> list[Operator]:
        """Returns the MULs, and the operators beside them that see the channels as they were."""
        sides = (tensor for op in self.products for tensor in (op.operands[0], op.outputs[0]))
        beside = (op for t in sides if t not in self.rescaled for op in (t.producer, *t.readers))
        return [*self.products, *self.later, *(op for op in beside if op and _is_elementwise(op))]

    def _stays_int8(self, op: Operator | None) -> bool:
        """Whether the operator can have neither float nor int16, and so would undo the gain."""
        if op is None:
            return False
        wide = Precision("static", activations=DType.INT16)
        return self.context.needs_integers(op) and not self.context.target.check(op, wide).runs

    def _peaks(self, tensor: Tensor) -> _Peaks | None:
        if (reaches := self.context.measurements.get(Request(Reaches, tensor))) and reaches.rows:
            first, second = reaches.distances.max(1)
            return _Peaks(first, second, reaches.rows)
        plain = self.context.measurements.get(Request(Peaks, tensor))
        return _Peaks(plain.peaks, plain.peaks, 0) if plain else None


def _candidates(
    groups: ChannelGroups, graph: Subgraph, stream: Collection[Operator]
) -> _Candidates:
    """Returns the inputs of layers, with the layers that read them.

    Convolutions count only beside a normalized stream. Elsewhere batch normalization has kept
    their channels even.
    """
    inputs = groups.layer_inputs(graph)
    is_cnn = not all(_is_product(op) for layers in inputs.values() for op in layers)

    def counts(tensor: Tensor, layers: list[Operator]) -> bool:
        if all(map(_is_product, layers)):
            # In a CNN, a product with a single row is the classifier.
            return not (is_cnn and tensor.size == tensor.shape[-1])
        later = (op for layer in layers for op in _readers_through_moves(layer.outputs[0]))
        return tensor.producer in stream or any(op in stream for op in later)

    return {tensor: layers for tensor, layers in inputs.items() if counts(tensor, layers)}


def _moments(tensor: Tensor, *, is_optional: bool = False) -> Request[Moments]:
    return Request(Moments, tensor, Patches(tensor.shape[-1]), is_optional)


def _is_product(layer: Operator) -> bool:
    return layer.option("stride_w") is None


def _is_move(op: Operator) -> bool:
    return not spec_of(op).takes_weights and spec_of(op).scale is Scale.SAME


def _is_elementwise(op: Operator) -> bool:
    return not spec_of(op).takes_weights and spec_of(op).scale is not Scale.SAME


def _readers_through_moves(tensor: Tensor) -> list[Operator]:
    """Returns the tensor's readers, and in turn those of each that only moves its values."""
    found = list(dict.fromkeys(tensor.readers))
    for move in filter(_is_move, found):
        readers = (op for each in move.outputs if each.is_float for op in each.readers)
        found += [op for op in dict.fromkeys(readers) if op not in found]
    return found


def _input_factors(
    peaks: _Peaks, power: Array, readers: list[Weights], strengths: Sequence[float]
) -> Array | None:
    """Returns the divisors with the least estimated 8-bit noise, or None if they gain little."""
    if not readers or not 0 < peaks.first.max() < np.inf:
        return None
    matrices = [by_input_channel(weights) for weights in readers]
    energy = np.asarray(sum(np.square(m).sum((1, 2)).ravel() for m in matrices))
    columns = [(m.max(2), m.shape[2]) for m in matrices]
    sizes = np.sqrt(np.maximum(energy, np.max(energy) * 1e-4) + 1e-30)

    def divisors(strength: float, floored: Array) -> Array:
        return np.asarray(floored**strength / sizes ** (1 - strength))

    def noise(floor: float, rule: _Rule) -> float:
        total = peaks.noise(floor, rule, energy, _INPUT_CAUTION)
        factors = rule(np.maximum(peaks.first, floor))
        for column, taps in columns:
            shape = (len(column), 1, -1)
            steps = (column * factors.reshape(shape).astype(np.float32)).max(2, keepdims=True)
            inputs = (power / factors**2).reshape(shape).sum(2, keepdims=True)
            total += taps * np.sum(np.square(steps) * inputs)
        return float(total)

    floors = peaks.floors(np.median(peaks.first[peaks.first > 0]) / 8)
    options = [(floor, partial(divisors, each)) for floor in floors for each in strengths]
    floor, rule = min(options, key=lambda option: noise(*option))
    gain = _LEAST_GAIN if peaks.rows else _LEAST_FITTED_GAIN
    if not gain * noise(floor, rule) < noise(floors[0], np.ones_like):
        return None
    best = rule(np.maximum(peaks.first, floor))
    return np.asarray(best / np.median(best))


def _output_factors(peaks: _Peaks, *, is_stream: bool) -> Array | None:
    """Returns the divisors that bring the channels above a floor down to it, if that gains."""
    typical, ratio = np.median(peaks.first), 1 if is_stream else _OUTLIER_RATIO
    if not 0 < ratio * typical < peaks.first.max() < np.inf:
        return None
    # What reads a quiet channel is unknown, and tends to amplify it.
    energy = 1 / np.maximum(peaks.second, typical / 8)
    caution = _STREAM_CAUTION if is_stream else _OUTPUT_CAUTION
    noise = partial(peaks.noise, energy=energy, caution=caution)
    floors = peaks.floors(typical / 4 if is_stream else typical)
    floor = min(floors, key=lambda each: noise(each, np.asarray))
    if peaks.rows and not _LEAST_GAIN * noise(floor, np.asarray) < noise(floor, np.ones_like):
        return None
    return exact_in_int8(np.maximum(peaks.first / floor, 1))
