"""Materializes layers in order, so that each can see what the quantized ones before it give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

import numpy as np

from ptq.calibration.streams import Streams
from ptq.data import Samples
from ptq.graph import FLOAT, Array, Buffer, Form, Model, Operator, Tensor
from ptq.graph.buffers import Computed
from ptq.ops import Role, Weights, weights_of
from ptq.planning.algorithm import Context, Layer, TensorTransformationParams, Transformation
from ptq.planning.constants import Constants
from ptq.progress import tracked

Params = list[TensorTransformationParams]

_MOST_PRODUCTS = 1 << 26
"""Of pairs of a layer's inputs: 256 MB, of which several copies are made."""


def can_be_sequential(model: Model, samples: Samples) -> set[Operator]:
    """Layers that the samples reach, and whose inputs do not depend on their own weights."""
    fed = {model.entries[entry].subgraph for entry in samples.entries}
    found = [(g, w) for g in model.subgraphs for op in g.operators for w in weights_of(op)]
    found = [(graph, weights) for graph, weights in found if not weights.is_lookup]
    counts = Counter((graph, weights.tensor.buffer) for graph, weights in found)
    reused = {buffer for (_, buffer), count in counts.items() if count > 1}
    return {
        weights.op
        for graph, weights in found
        if graph in fed and weights.tensor.buffer not in reused
        if weights.input and not weights.input.is_constant and (patches := weights.patches)
        if patches.groups * patches.width**2 <= _MOST_PRODUCTS
    }


def in_sequence(
    model: Model,
    samples: Samples,
    layers: Collection[Layer],
    context: Context,
    materialize: Callable[[Layer, Context], Params],
) -> dict[Layer, Params]:
    # A table that a layer shares is rounded for that layer. Until then its rows count as exact.
    followers = {
        reader
        for group in context.sharers.values()
        for reader, weights in group
        if weights.is_lookup and _sequential(group)
    }
    leaders = [layer for layer in layers if layer not in followers]
    streams = Streams(model, samples, [layer.op for layer in leaders if layer.weights])
    found: dict[Layer, Params] = {}
    memo = context.memo
    for layer in tracked("Quantizing", leaders):
        if layer in found:
            continue
        group, own = [each for w in layer.weights for each in context.sharers.get(w, ())], context
        if readers := _sequential(group):
            own = replace(context, constants=Constants(), memo=memo, drift=streams.drift(readers))
        decoded = cache(_decoded)
        for reader in dict.fromkeys([layer, *(reader for reader, _ in group)]):
            found[reader] = found.get(reader) or materialize(reader, own)
            if reader.weights and reader not in followers:
                keys = {p.operand.position: _values_key(p) for p in found[reader] if _is_weights(p)}
                streams.settle(reader.op, {at: decoded(*key) for at, key in keys.items()})
                # A result holds only after the same weights, so each history has its own memo.
                memo = memo.setdefault((reader.op, *keys.values()), {})
    return found


def _sequential(group: list[tuple[Layer, Weights]]) -> list[Weights]:
    """Those that multiply by the weights, if all of them do so in sequence."""
    layers = [(reader, weights) for reader, weights in group if not weights.is_lookup]
    return [w for _, w in layers] if all(reader.is_sequential for reader, _ in layers) else []


def _is_weights(params: TensorTransformationParams) -> bool:
    tensor = params.operand.tensor
    return params.operand.role in (Role.WEIGHTS, Role.BIAS) and bool(tensor and tensor.is_constant)


def _values_key(
    params: TensorTransformationParams,
) -> tuple[Buffer | None, tuple[int, ...], Form, Buffer | None]:
    tensor = params.operand.tensor
    assert tensor is not None
    form = FLOAT if params.transformation is Transformation.NO_QUANTIZE else params.form
    return tensor.buffer, tensor.shape, form, params.stored


def _decoded(
    values: Buffer | None, shape: tuple[int, ...], form: Form, stored: Buffer | None
) -> Tensor:
    """A float constant with the values that are left in a form. They are made when read."""
    source = Tensor("decoded", shape, FLOAT, values)

    def decode() -> Array:
        return source.like("", form, stored or source.encoded(form)).real().ravel().view(np.uint8)

    return source.like(source.name, FLOAT, Computed.whole(4 * source.size, decode))
