"""Passes that rescale channels between layers: `equalize` and `balance`."""

from __future__ import annotations

import numpy as np

from ptq.plugin import (
    Array,
    Model,
    Pass,
    PassContext,
    Rewrite,
    Weights,
    bias_of,
    weights_of,
)

from .channels import (
    ChannelGroup,
    ChannelGroups,
    by_input_channel,
    exact_in_int8,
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
