"""Moves outlier channels of activations into the weights, like SmoothQuant (Xiao et al., 2023).

All channels of an activation share one scale, so a few loud ones leave the rest with few levels. A
layer's input is divided by a factor for each channel, which its weights take on. Its output is
divided too, which costs nothing where each row of weights has a scale of its own.
"""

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
    spec_of,
)

from ._channels import Flow, Flows
from ._layers import by_input_channel, is_linear, layer_weights, on_grid

_Candidates = dict[Tensor, list[Operator]]

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 2
"""By how much the estimated noise must fall."""
_LOUD = 3
"""An output is rescaled if its loudest channel is this many times the median one."""
_TRIES = 8
"""For one flow. Each try weighs all its readers, of which a long residual stream has many."""


@dataclass(frozen=True)
class Smooth(Pass):
    strength: float | None = None
    """How much of the outliers moves into the weights. By default, the best for each tensor."""

    def __post_init__(self) -> None:
        if self.strength is not None and not 0 <= self.strength <= 1:
            raise ValueError(f"strength runs from 0 to 1, so it cannot be {self.strength}")

    def requests(self, model: Model, context: PassContext) -> Iterator[Request[Measure]]:
        flows = Flows(model, context.pinned)
        for graph in model.subgraphs:
            for tensor, layers in _candidates(flows, graph).items():
                yield from _requests(tensor)
                yield from (Request(Peaks, layer.outputs[0]) for layer in layers)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        rescaled: set[Tensor] = set()
        products: list[Operator] = []
        flows = Flows(model, context.pinned)
        for candidates in [_candidates(flows, graph) for graph in model.subgraphs]:
            products += self._inputs(flows, candidates, context.measurements, rescaled)
            products += _outputs(flows, candidates, context.measurements, rescaled)
        if not rescaled:
            return None
        ends = [t for op in products for t in (op.operands[0], op.outputs[0]) if t not in rescaled]
        beside = [op for t in ends for op in (t.producer, *t.readers) if op and _is_elementwise(op)]
        counts = f"tensors rescaled: {len(rescaled)}, MULs added: {len(products)}"
        return Rewrite(f"smooth: evened out channels ({counts}).", products + beside)

    def _inputs(
        self, flows: Flows, candidates: _Candidates, measured: Measurements, rescaled: set[Tensor]
    ) -> Iterator[Operator]:
        """Yields the MULs that it adds."""
        strengths = _STRENGTHS if self.strength is None else [self.strength]
        tries: Counter[Flow | None] = Counter()
        for tensor, layers in candidates.items():
            peaks, moments = map(measured.get, _requests(tensor))
            if tensor in rescaled or not (
                isinstance(peaks, Peaks) and isinstance(moments, Moments)
            ):
                continue
            tries[flow := flows.of(tensor)] += 1
            if flow and tries[flow] > _TRIES:
                continue
            readers = (
                flow.reading_weights if flow else list(filter(None, map(layer_weights, layers)))
            )
            factors = _input_factors(peaks.peaks, moments.power[0], readers, strengths)
            if factors is None:
                continue
            if flow is None:
                flow, factors = flows.products_before(layers), 1 / on_grid(1 / factors)
                yield from flow.writers
            flow.divide(factors)
            rescaled.update(flow.tensors)


def _outputs(
    flows: Flows, candidates: _Candidates, measured: Measurements, rescaled: set[Tensor]
) -> Iterator[Operator]:
    for layer in (layer for layers in candidates.values() for layer in layers):
        output = layer.outputs[0]
        found = measured.get(Request(Peaks, output))
        is_free = output not in rescaled and all(map(_is_elementwise, output.readers))
        is_free = is_free and all(map(is_linear, flows.twins(layer)))
        factors = _output_factors(found.peaks) if found and is_free else None
        if factors is not None:
            flow = flows.products_after(layer)
            flow.divide(factors)
            rescaled.update(flow.tensors)
            yield from flow.readers


def _candidates(flows: Flows, graph: Subgraph) -> _Candidates:
    """The inputs of matrix products. CNNs keep their channels even through batch normalization."""
    inputs = flows.layer_inputs(graph)
    products = {
        t: ops for t, ops in inputs.items() if all(op.option("stride_w") is None for op in ops)
    }
    is_cnn = len(products) < len(inputs)
    # In a CNN, a product with a single row is the classifier.
    return {t: ops for t, ops in products.items() if not (is_cnn and t.size == t.shape[-1])}


def _requests(tensor: Tensor) -> tuple[Request[Measure], ...]:
    return Request(Peaks, tensor), Request(Moments, tensor, Patches(tensor.shape[-1]))


def _is_elementwise(op: Operator) -> bool:
    return not spec_of(op).takes_weights and spec_of(op).scale is not Scale.SAME


def _input_factors(
    peaks: Array, power: Array, readers: list[Weights], strengths: Sequence[float]
) -> Array | None:
    """The factors of the strength that leaves the least noise with 8 bits on both sides."""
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
    if not 0 < _LOUD * typical < peaks.max() < np.inf:
        return None
    return on_grid(np.maximum(peaks / typical, 1))
