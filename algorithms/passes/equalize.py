"""Cross-layer equalization (Nagel et al., 2019).

Gives each channel the same range in the layers that write it and in those that read it. It needs no
data, and helps most where a layer's weights share one scale.
"""

from __future__ import annotations

import numpy as np

from ptq.plugin import Array, Model, Pass, PassContext, Rewrite, bias_of

from ._channels import Flow, Flows
from ._layers import by_input_channel, layer_weights

_ROUNDS = 8
"""A layer is in two flows, so each change asks for a smaller one next door."""
_SETTLED = 1.05
_DEAD = 0.02
_LIMIT = 256
"""On a channel's factor: a nearly dead one would get a huge bias and flood its tensor's range."""


class Equalize(Pass):
    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        finder = Flows(model, context.pinned)
        found = dict.fromkeys(finder.of(t) for g in model.subgraphs for t in finder.layer_inputs(g))
        flows = [f for f in found if f and all(map(layer_weights, f.writers + f.readers))]
        totals: dict[int, Array] = {}
        for _ in range(_ROUNDS):
            for number, flow in enumerate(flows):
                so_far = totals.get(number, np.ones(1))
                factors = (_factors(flow) * so_far).clip(1 / _LIMIT, _LIMIT) / so_far
                if np.maximum(factors, 1 / factors).max() > _SETTLED:
                    flow.divide(factors)
                    totals[number] = so_far * factors
        if not totals:
            return None
        return Rewrite(
            f"equalize: evened out the channels at {len(totals)} of {len(flows)} places."
        )


def _factors(flow: Flow) -> Array:
    written, biases = [], []
    for op in flow.writers:
        weights = layer_weights(op)
        assert weights is not None
        written.append(by_input_channel(weights).max((2, 3)).ravel())
        if (bias := bias_of(op)) is not None:
            biases.append(np.abs(bias.stored()).ravel())
    writes = np.max(written, 0)
    reads = np.max([by_input_channel(w).max((1, 2)).ravel() for w in flow.reading_weights], 0)
    # Nearly dead channels have arbitrary ratios, and must not sway the others.
    strength = np.sqrt(writes * reads, dtype=float)
    alive = strength > _DEAD * strength.max()
    if not alive.any():
        return np.ones(len(alive))
    factors = np.sqrt(np.divide(writes, reads, out=np.ones_like(writes), where=alive), dtype=float)
    factors[alive] /= np.exp(np.average(np.log(factors[alive]), weights=strength[alive]))
    # No bias may grow beyond the greatest one, or it would set the range of the activations.
    for sizes in biases:
        if sizes.any():
            factors = np.maximum(factors, sizes / sizes.max())
    return np.asarray(factors)
