"""Takes the mean error of rounded weights out of the bias."""

import numpy as np

from ptq.plugin import (
    Buffer,
    Context,
    Form,
    Layer,
    Moments,
    Operand,
    Request,
    Role,
    SharedWeights,
    Tensor,
    Weights,
)


def is_corrected(layer: Layer) -> bool:
    bias = layer.operand(Role.BIAS)
    can_change = bias is not None and (bias.tensor is None or bias.tensor.is_constant)
    return can_change and layer.settings.weights.bias_correction


def takes_the_mean(shared: SharedWeights) -> bool:
    """Whether a bias takes out the mean error, so that the weights need only mind the spread."""
    return len(shared.readers) == 1 and is_corrected(shared.layer)


def corrected(
    bias: Operand, weights: Weights, form: Form, stored: Buffer | None, context: Context
) -> Operand:
    """The bias, less the mean error that the rounded weights add to each output."""
    tensor, key = weights.tensor, (weights, form, stored)
    if key not in context.memo:
        drift = context.drift() if context.drift else None
        moments = drift.moments if drift else None
        if weights.input and not drift:
            moments = context.measurements.get(Request(Moments, weights.input, weights.patches))
        if not moments or not moments.count:
            why = "its inputs cannot be measured"
            context.notes.append(f"{weights.op} has no bias correction: {why}.")
            return bias
        error = tensor.like("", form, stored or tensor.encoded(form)).real()
        error -= tensor.stored()
        shift = weights.matrix(error) @ moments.mean.astype(np.float32)[:, :, None]
        if drift:
            shift -= drift.errors[:, :, None] / moments.count
        name = bias.tensor.name if bias.tensor else f"{weights.op.name}_bias"
        values = bias.tensor.stored() if bias.tensor else np.zeros(weights.channels, np.float32)
        context.memo[key] = Tensor.constant(name, values - shift.reshape(values.shape))
    return bias._replace(tensor=context.memo[key])
