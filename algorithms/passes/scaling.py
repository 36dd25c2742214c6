"""Passes that rescale channels between layers: `equalize`, `balance` and `smooth`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ptq.plugin import (
    Array,
    Measure,
    Measurements,
    Model,
    Moments,
    Operator,
    Pass,
    PassContext,
    Patches,
    Peaks,
    Request,
    Rewrite,
    Scale,
    Subgraph,
    Tensor,
    Weights,
    bias_of,
    spec_of,
    weights_of,
)

from .channels import (
    ChannelGroup,
    ChannelGroups,
    by_input_channel,
    exact_in_int8,
    is_linear,
    layer_weights,
)

_ROUNDS = 8
"""A layer is in two groups, so each change calls for a smaller one in the neighbouring group."""
_SETTLED = 1.05
_DEAD_CHANNEL = 0.02
_GREATEST_FACTOR = 256
"""A nearly dead channel would otherwise get a huge bias, which would set its tensor's range."""
_FAINT = 4 / 127
"""An input is faint if its weights all lie within four int8 steps of 0."""
_DEAD_INPUT = _FAINT / 100
_FAINT_SHARE = 0.2
_LEAST_OUTPUTS = 16
"""With fewer outputs, an input can be faint in all of them by chance."""
_BALANCE_STRENGTH = 0.75
_Candidates = dict[Tensor, list[Operator]]
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 2
"""The factor by which smoothing must lower the estimated noise."""
_OUTLIER_RATIO = 3
"""An output is rescaled if its largest channel is this many times the median one."""
_TRIES = 8
"""The most tries for one group. Each reads all its weights, and a residual stream has many."""


class Equalize(Pass):
    """Cross-layer equalization (Nagel et al., 2019).

    Gives each channel the same range in the layers that write it and in those that read it. It
    needs no data, and helps most where a layer's weights share one scale.
    """

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        finder = ChannelGroups(model, context.pinned)
        found = dict.fromkeys(finder.of(t) for g in model.subgraphs for t in finder.layer_inputs(g))
        groups = [g for g in found if g and all(map(layer_weights, g.writers + g.readers))]
        totals: dict[int, Array] = {}
        for _ in range(_ROUNDS):
            for number, group in enumerate(groups):
                so_far = totals.get(number, np.ones(1))
                factors = (_equalizing_factors(group) * so_far).clip(
                    1 / _GREATEST_FACTOR, _GREATEST_FACTOR
                ) / so_far
                if np.maximum(factors, 1 / factors).max() > _SETTLED:
                    group.divide(factors)
                    totals[number] = so_far * factors
        if not totals:
            return None
        return Rewrite(
            f"equalize: evened out the channels at {len(totals)} of {len(groups)} places."
        )


def _equalizing_factors(group: ChannelGroup) -> Array:
    """Returns the divisors that give each channel equal ranges in its writers and readers."""
    written, biases = [], []
    for op in group.writers:
        weights = layer_weights(op)
        assert weights is not None
        written.append(by_input_channel(weights).max((2, 3)).ravel())
        if (bias := bias_of(op)) is not None:
            biases.append(np.abs(bias.stored()).ravel())
    writes = np.max(written, 0)
    reads = np.max([by_input_channel(w).max((1, 2)).ravel() for w in group.reading_weights], 0)
    # Nearly dead channels have arbitrary ratios, and must not sway the others.
    strength = np.sqrt(writes * reads, dtype=float)
    alive = strength > _DEAD_CHANNEL * strength.max()
    if not alive.any():
        return np.ones(len(alive))
    factors = np.sqrt(np.divide(writes, reads, out=np.ones_like(writes), where=alive), dtype=float)
    factors[alive] /= np.exp(np.average(np.log(factors[alive]), weights=strength[alive]))
    # No bias may grow beyond the greatest one, or it would set the range of the activations.
    for sizes in biases:
        if sizes.any():
            factors = np.maximum(factors, sizes / sizes.max())
    return np.asarray(factors)


class Balance(Pass):
    """Rescales the inputs of layers in which many inputs' weights would all round to 0.

    Training gives small weights to large inputs. Where they lie below one step of the row's scale,
    their whole contribution is lost. This pass needs no data, and leaves ordinary layers alone.
    """

    def matches(self, model: Model, context: PassContext) -> bool:
        found = (weights for op in model.operators for weights in weights_of(op))
        return any(_may_be_faint(each) and each.tensor not in context.pinned for each in found)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        numbers, groups = [], ChannelGroups(model, context.pinned)
        for graph in model.subgraphs:
            for tensor, layers in groups.layer_inputs(graph).items():
                for weights in filter(_may_be_faint, filter(None, map(layer_weights, layers))):
                    reach = _reach(by_input_channel(weights)[0])
                    if np.mean((reach > _DEAD_INPUT) & (reach < _FAINT)) < _FAINT_SHARE:
                        continue
                    group = groups.of(tensor)
                    if group is None or set(group.readers) != set(groups.twins(weights.op)):
                        group = groups.products_before([weights.op])
                    group.divide(
                        1 / exact_in_int8(np.maximum(reach, _FAINT / 4) ** _BALANCE_STRENGTH)
                    )
                    numbers.append(f"#{weights.op.number}")
        if not numbers:
            return None
        return Rewrite(
            f"balance: rescaled the inputs of {', '.join(numbers)}, to keep small weights."
        )


def _may_be_faint(weights: Weights) -> bool:
    """Whether many inputs are faint in the first few rows. More rows can only lower the count."""
    tensor = weights.tensor
    patches = weights.patches if weights.channels >= _LEAST_OUTPUTS and tensor.is_float else None
    if patches is None or patches.groups > 1:
        return False
    rows = tensor.stored() if weights.axis == 0 else weights.matrix(tensor.stored())[0]
    reach = _reach(np.abs(rows[:_LEAST_OUTPUTS]).reshape(_LEAST_OUTPUTS, -1, patches.depth))
    return bool(np.count_nonzero(reach < _FAINT) >= _FAINT_SHARE * len(reach))


def _reach(magnitudes: Array) -> Array:
    """Returns each input's greatest weight, relative to the greatest weight in the same row."""
    peaks = magnitudes.max((1, 2), keepdims=True, initial=1e-30)
    return np.asarray((magnitudes / peaks).max((0, 1)))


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
        groups = ChannelGroups(model, context.pinned)
        for graph in model.subgraphs:
            for tensor, layers in _candidates(groups, graph).items():
                yield from (Request(Peaks, tensor), _moments(tensor))
                yield from (Request(Peaks, layer.outputs[0]) for layer in layers)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        rescaled: set[Tensor] = set()
        products: list[Operator] = []
        groups = ChannelGroups(model, context.pinned)
        for candidates in [_candidates(groups, graph) for graph in model.subgraphs]:
            products += self._inputs(groups, candidates, context.measurements, rescaled)
            products += _outputs(groups, candidates, context.measurements, rescaled)
        if not rescaled:
            return None
        unscaled = [
            t for op in products for t in (op.operands[0], op.outputs[0]) if t not in rescaled
        ]
        neighbours = [
            op for t in unscaled for op in (t.producer, *t.readers) if op and _is_elementwise(op)
        ]
        counts = f"tensors rescaled: {len(rescaled)}, MULs added: {len(products)}"
        return Rewrite(f"smooth: evened out channels ({counts}).", products + neighbours)

    def _inputs(
        self,
        groups: ChannelGroups,
        candidates: _Candidates,
        measured: Measurements,
        rescaled: set[Tensor],
    ) -> Iterator[Operator]:
        """Rescales the inputs of layers, and yields the MULs that it adds."""
        strengths = _STRENGTHS if self.strength is None else [self.strength]
        tries: Counter[ChannelGroup | None] = Counter()
        for tensor, layers in candidates.items():
            peaks, moments = measured.get(Request(Peaks, tensor)), measured.get(_moments(tensor))
            if tensor in rescaled or not (peaks and moments):
                continue
            group = groups.of(tensor)
            tries[group] += 1
            if group and tries[group] > _TRIES:
                continue
            readers = (
                group.reading_weights if group else list(filter(None, map(layer_weights, layers)))
            )
            factors = _input_factors(peaks.peaks, moments.power[0], readers, strengths)
            if factors is None:
                continue
            if group is None:
                group, factors = groups.products_before(layers), 1 / exact_in_int8(1 / factors)
                yield from group.writers
            group.divide(factors)
            rescaled.update(group.tensors)


def _outputs(
    groups: ChannelGroups, candidates: _Candidates, measured: Measurements, rescaled: set[Tensor]
) -> Iterator[Operator]:
    """Rescales the outputs of layers, and yields the MULs that it adds."""
    for layer in (layer for layers in candidates.values() for layer in layers):
        output = layer.outputs[0]
        found = measured.get(Request(Peaks, output))
        is_free = output not in rescaled and all(map(_is_elementwise, output.readers))
        is_free = is_free and all(map(is_linear, groups.twins(layer)))
        factors = _output_factors(found.peaks) if found and is_free else None
        if factors is not None:
            group = groups.products_after(layer)
            group.divide(factors)
            rescaled.update(group.tensors)
            yield from group.readers


def _candidates(groups: ChannelGroups, graph: Subgraph) -> _Candidates:
    """Returns the inputs of matrix products, with the layers that read them.

    Convolutions are left out, since batch normalization keeps their channels even.
    """
    inputs = groups.layer_inputs(graph)
    products = {
        t: ops for t, ops in inputs.items() if all(op.option("stride_w") is None for op in ops)
    }
    is_cnn = len(products) < len(inputs)
    # In a CNN, a product with a single row is the classifier.
    return {t: ops for t, ops in products.items() if not (is_cnn and t.size == t.shape[-1])}


def _moments(tensor: Tensor) -> Request[Moments]:
    return Request(Moments, tensor, Patches(tensor.shape[-1]))


def _is_elementwise(op: Operator) -> bool:
    return not spec_of(op).takes_weights and spec_of(op).scale is not Scale.SAME


def _input_factors(
    peaks: Array, power: Array, readers: list[Weights], strengths: Sequence[float]
) -> Array | None:
    """Returns the divisors with the least estimated 8-bit noise, or None if they gain little."""
    if not readers or not 0 < peaks.max() < np.inf:
        return None
    peaks = np.maximum(peaks, np.median(peaks[peaks > 0]) / 8)
    matrices = [by_input_channel(weights) for weights in readers]
    energy = sum(np.square(m).sum((1, 2)).ravel() for m in matrices)
    columns = [(m.max(2), m.shape[2]) for m in matrices]

    def noise(factors: Array) -> float:
        of_input = np.max(peaks / factors) ** 2 * np.sum(energy * factors**2)
        for column, taps in columns:
            shape = (len(column), 1, -1)
            steps = (column * factors.reshape(shape).astype(np.float32)).max(2, keepdims=True)
            of_input += taps * np.sum(
                np.square(steps) * (power / factors**2).reshape(shape).sum(2, keepdims=True)
            )
        return float(of_input)

    sizes = np.sqrt(np.maximum(energy, np.max(energy) * 1e-4) + 1e-30)
    options = [peaks**strength / sizes ** (1 - strength) for strength in strengths]
    best = min(options, key=noise)
    return best / np.median(best) if noise(best) * _LEAST_GAIN < noise(np.ones_like(best)) else None


def _output_factors(peaks: Array) -> Array | None:
    typical = np.median(peaks)
    if not 0 < _OUTLIER_RATIO * typical < peaks.max() < np.inf:
        return None
    return exact_in_int8(np.maximum(peaks / typical, 1))
