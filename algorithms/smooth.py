"""Moves outlier channels of activations into the weights, like SmoothQuant (Xiao et al., 2023).

All channels of an activation share one scale, so a few loud ones leave the rest with few levels. A
layer's input is divided by a factor for each channel, which its weights take on. Its output is
divided too, which costs nothing where each row of weights has a scale of its own.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ptq.graph import Operator, Subgraph
from ptq.ops import Scale, spec_of
from ptq.ops.patches import Patches
from ptq.plugin import (
    Array,
    Measure,
    Measurements,
    Model,
    Moments,
    Peaks,
    Preparation,
    Request,
    Rewrite,
    Tensor,
    Weights,
)
from ptq.text import counted

from .channels import (
    by_input_channel,
    flow_of,
    layer_inputs,
    layer_weights,
    on_grid,
    product_after,
    product_before,
)

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 2
"""By how much the estimated noise must fall."""
_LOUD = 3
"""An output is rescaled if its loudest channel is this many times the median one."""


class Smooth(Preparation):
    def calibrate(self, model: Model, keep: Collection[Tensor]) -> Iterator[Request[Measure]]:
        for graph in model.subgraphs:
            for tensor, layers in _candidates(graph, keep).items():
                yield from _requests(tensor)
                yield from (Request(Peaks, layer.outputs[0]) for layer in layers)

    def apply(
        self, model: Model, measurements: Measurements, keep: Collection[Tensor]
    ) -> Rewrite | None:
        rescaled: set[Tensor] = set()
        products: list[Operator] = []
        for graph in model.subgraphs:
            candidates = _candidates(graph, keep)
            for tensor, layers in candidates.items():
                peaks, moments = (measurements.get(request) for request in _requests(tensor))
                if not (isinstance(peaks, Peaks) and isinstance(moments, Moments)):
                    continue
                flow = None if tensor in rescaled else flow_of(tensor, graph, keep)
                readers = (
                    flow.reading_weights if flow else list(filter(None, map(layer_weights, layers)))
                )
                factors = _input_factors(peaks.peaks, moments.power[0], readers)
                if factors is None or tensor in rescaled:
                    continue
                if flow is None:
                    flow, factors = product_before(layers, tensor, graph), 1 / on_grid(1 / factors)
                    products += flow.writers
                flow.divide(factors)
                rescaled.update(flow.tensors)
            for layer in (layer for layers in candidates.values() for layer in layers):
                output = layer.outputs[0]
                found = measurements.get(Request(Peaks, output))
                is_free = output not in rescaled and all(map(_is_elementwise, output.readers))
                is_linear = layer.option("fused_activation_function", "NONE") in ("NONE", "RELU")
                if (
                    found
                    and is_free
                    and is_linear
                    and (factors := _output_factors(found.peaks)) is not None
                ):
                    flow = product_after(layer, graph)
                    flow.divide(factors)
                    rescaled.update(flow.tensors)
                    products += flow.readers
        if not rescaled:
            return None
        ends = [t for op in products for t in (op.operands[0], op.outputs[0]) if t not in rescaled]
        beside = [op for t in ends for op in (t.producer, *t.readers) if op and _is_elementwise(op)]
        note = f"smooth: evened out the channels of {counted(len(rescaled), 'tensor')}"
        return Rewrite(f"{note}, with {counted(len(products), 'added MUL')}.", products + beside)


def _candidates(graph: Subgraph, keep: Collection[Tensor]) -> dict[Tensor, list[Operator]]:
    """The inputs of matrix products. CNNs keep their channels even through batch normalization."""
    inputs = layer_inputs(graph, keep)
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


def _input_factors(peaks: Array, power: Array, readers: list[Weights]) -> Array | None:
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
    options = [peaks**strength / sizes ** (1 - strength) for strength in _STRENGTHS]
    best = min(options, key=noise)
    return best / np.median(best) if noise(best) * _LEAST_GAIN < noise(np.ones_like(best)) else None


def _output_factors(peaks: Array) -> Array | None:
    typical = np.median(peaks)
    if not 0 < _LOUD * typical < peaks.max() < np.inf:
        return None
    return on_grid(np.maximum(peaks / typical, 1))
