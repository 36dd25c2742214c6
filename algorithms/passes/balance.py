"""Rescues layers in which the weights of many inputs are too small to be rounded at all.

Training gives small weights to large inputs. Where they lie below one step of the row's scale, they
all round to 0 and their sum is lost. This step needs no data, and leaves ordinary layers alone.
"""

from __future__ import annotations

import numpy as np

from ptq.plugin import Array, Model, Pass, PassContext, Rewrite, Weights, weights_of

from ._channels import Flows
from ._layers import by_input_channel, layer_weights, on_grid

_FAINT = 4 / 127
"""An input whose weights all lie within four int8 steps."""
_DEAD = _FAINT / 100
_SHARE = 0.2
_LEAST_OUTPUTS = 16
"""With fewer, an input can be faint in all of them by chance."""
_STRENGTH = 0.75


class Balance(Pass):
    def matches(self, model: Model, context: PassContext) -> bool:
        found = (weights for op in model.operators for weights in weights_of(op))
        return any(_may_be_faint(each) and each.tensor not in context.pinned for each in found)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        numbers, flows = [], Flows(model, context.pinned)
        for graph in model.subgraphs:
            for tensor, layers in flows.layer_inputs(graph).items():
                for weights in filter(_may_be_faint, filter(None, map(layer_weights, layers))):
                    reach = _reach(by_input_channel(weights)[0])
                    if np.mean((reach > _DEAD) & (reach < _FAINT)) < _SHARE:
                        continue
                    flow = flows.of(tensor)
                    if flow is None or set(flow.readers) != set(flows.twins(weights.op)):
                        flow = flows.products_before([weights.op])
                    flow.divide(1 / on_grid(np.maximum(reach, _FAINT / 4) ** _STRENGTH))
                    numbers.append(f"#{weights.op.number}")
        if not numbers:
            return None
        return Rewrite(
            f"balance: rescaled the inputs of {', '.join(numbers)}, to save faint weights."
        )


def _may_be_faint(weights: Weights) -> bool:
    """More outputs can only make fewer inputs faint, so a few of them clear most layers."""
    tensor = weights.tensor
    patches = weights.patches if weights.channels >= _LEAST_OUTPUTS and tensor.is_float else None
    if patches is None or patches.groups > 1:
        return False
    rows = tensor.stored() if weights.axis == 0 else weights.matrix(tensor.stored())[0]
    reach = _reach(np.abs(rows[:_LEAST_OUTPUTS]).reshape(_LEAST_OUTPUTS, -1, patches.depth))
    return bool(np.count_nonzero(reach < _FAINT) >= _SHARE * len(reach))


def _reach(magnitudes: Array) -> Array:
    """For each input, its greatest weight as a share of the greatest in the same row."""
    peaks = magnitudes.max((1, 2), keepdims=True, initial=1e-30)
    return np.asarray((magnitudes / peaks).max((0, 1)))
