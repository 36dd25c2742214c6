"""Rescues layers in which the weights of many inputs are too small to be rounded at all.

Training gives small weights to large inputs. Where they lie below one step of the row's scale, they
all round to 0 and their sum is lost. This step needs no data, and leaves ordinary layers alone.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ptq.plugin import Array, Measurements, Model, Preparation, Rewrite, Tensor, Weights

from .channels import (
    by_input_channel,
    flow_of,
    layer_inputs,
    layer_weights,
    on_grid,
    product_before,
)

_FAINT = 4 / 127
"""An input whose weights all lie within four int8 steps."""
_DEAD = _FAINT / 100
_SHARE = 0.2
_LEAST_OUTPUTS = 16
"""With fewer, an input can be faint in all of them by chance."""
_PROBED_OUTPUTS = 32


class Balance(Preparation):
    def apply(
        self, model: Model, measurements: Measurements, keep: Collection[Tensor]
    ) -> Rewrite | None:
        numbers = []
        for graph in model.subgraphs:
            for tensor, layers in layer_inputs(graph, keep).items():
                for layer in layers:
                    weights = layer_weights(layer)
                    if weights and (factors := _factors(weights)) is not None:
                        flow = flow_of(tensor, graph, keep)
                        if flow is None or flow.readers != [layer]:
                            flow = product_before([layer], tensor, graph)
                        flow.divide(1 / factors)
                        numbers.append(f"#{layer.number}")
        if not numbers:
            return None
        return Rewrite(
            f"balance: rescaled the inputs of {', '.join(numbers)}, to save faint weights."
        )


def _factors(weights: Weights) -> Array | None:
    """By how much to multiply each input channel; None if there is no need."""
    assert weights.patches is not None
    if weights.patches.groups > 1 or weights.channels < _LEAST_OUTPUTS:
        return None
    # More outputs can only make fewer inputs faint, so a few of them clear most layers.
    first = weights.matrix(weights.tensor.stored())[0, :_PROBED_OUTPUTS]
    if (
        np.mean(_reach(np.abs(first).reshape(len(first), -1, weights.patches.depth)) < _FAINT)
        < _SHARE
    ):
        return None
    reach = _reach(by_input_channel(weights)[0])
    if not np.mean((reach > _DEAD) & (reach < _FAINT)) >= _SHARE:
        return None
    return on_grid(np.maximum(reach, _FAINT / 4) ** 0.75)


def _reach(magnitudes: Array) -> Array:
    """For each input, its greatest weight as a share of the greatest in the same row."""
    peaks = magnitudes.max((1, 2), keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.asarray((magnitudes / np.maximum(peaks, 1e-30)).max((0, 1)))
