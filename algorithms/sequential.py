"""Aims a layer at the float model's outputs, from the inputs that the quantized model gives it.

As in GPTAQ (Li et al., 2025) and Qronos (Zhang et al., 2025). For those inputs x and the error e
that the float weights W leave, the weights with the least squared error are W + E[e xT] E[x xT]^-1.
Rounding these, for inputs x, minimizes the error against the float model.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ptq.plugin import SharedWeights, Tensor

from .bias_correction import takes_the_mean
from .roundings._hessian import centered, solved

_SHARE = 0.75
"""Of the correction. All of it would fit the samples too closely."""


def aimed(shared: SharedWeights) -> SharedWeights:
    """With corrected values in place of the weights, if they are rounded in sequence.

    A table keeps its values, since its rows are read as they are.
    """
    is_table = any(weights.is_lookup for _, weights in shared.readers)
    drift = shared.context.drift() if shared.context.drift and not is_table else None
    if not drift or not (count := drift.moments.count):
        return shared
    hessian = drift.products.total / np.float32(count)
    correlations = drift.correlations / np.float32(count)
    if takes_the_mean(shared):
        mean = drift.moments.mean
        centered(hessian, mean, mean)
        centered(correlations, drift.errors / count, mean)
    steps = np.stack([solved(*pair, count) for pair in zip(hessian, correlations, strict=True)])
    tensor = shared.weights.tensor
    values = tensor.stored() + _SHARE * shared.weights.from_matrix(steps)
    target = Tensor.constant(tensor.name, values.astype(np.float32))
    return replace(shared, readers=[(r, w._replace(tensor=target)) for r, w in shared.readers])
