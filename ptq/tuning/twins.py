"""Pairs the matrices of a float model with their quantized twins, and compares their weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ptq.graph import Array, Model, Operator, Tensor
from ptq.ops import FLOAT_PRECISION, Precision, Weights, precision_of, weights_of
from ptq.ops.precision import unconverted

_ROWS = 32
"""How many rows stand for a matrix."""
_CLIPS = np.array([1, 0.9, 0.8, 0.65, 0.5, 0.35])
"""The scales to try for an estimate of the rounding error, relative to the widest."""

Twins = Mapping[Operator, Operator]
"""For operators of a float model that have weights, the same ones in a quantized model."""


def twins_of(model: Model, quantized: Model) -> dict[Operator, Operator]:
    """Pairs the layers and lookups whose weights are quantized, by name, shape and order."""
    theirs = _by_identity(quantized)
    return {
        op: twin
        for key, ops in _by_identity(model).items()
        for op, twin in zip(ops, theirs.get(key, ()), strict=False)
        if precision_of(twin) != FLOAT_PRECISION
    }


def _by_identity(model: Model) -> dict[object, list[Operator]]:
    found: dict[object, list[Operator]] = defaultdict(list)
    for entry in model.entries:
        for op in entry.subgraph.operators:
            stored = _with_stored_weights(op)
            for weights in weights_of(stored)[:1]:
                if weights.input or weights.is_lookup:
                    found[entry.key, op.name, weights.position, weights.tensor.shape].append(op)
    return found


def _with_stored_weights(op: Operator) -> Operator:
    """The operator as it would be without a DEQUANTIZE before its weights."""
    return op.rewired([tensor and unconverted(tensor) for tensor in op.inputs], op.outputs)


def stored_weights(op: Operator) -> Weights:
    return weights_of(_with_stored_weights(op))[0]


def first_rows(weights: Weights) -> Array:
    """The real values of a few output channels, as a matrix."""
    tensor, rows = weights.tensor, slice(_ROWS)
    if weights.axis:
        return weights.matrix(tensor.real())[0, rows]
    assert tensor.buffer is not None
    shape = min(_ROWS, weights.channels), *tensor.shape[1:]
    head = Tensor("", shape, tensor.form.rows(rows, tensor.shape), tensor.buffer)
    return head.real().reshape(shape[0], -1)


def weight_error(op: Operator, twin: Operator) -> float:
    """The squared error of the twin's weights, relative to the operator's."""
    return relative_error(*(first_rows(stored_weights(each)).ravel() for each in (op, twin)))


def relative_error(exact: Array, found: Array) -> float:
    """The mean over the rows. A norm comes next, so a huge token counts no more than others."""
    power, noise = (np.square(each, dtype=np.float64).sum(-1) for each in (exact, found - exact))
    return float(np.mean(noise / np.where(power, power, 1)))


def rounding_error(rows: Array, precision: Precision) -> float:
    """About the squared error that the nearest integers leave, relative to the weights."""
    if precision.weights is None or not precision.weights.is_integer:
        return 0
    granularity, (least, greatest) = precision.granularity, precision.weights.limits
    size = {"tensor": rows.size, "channel": rows.shape[1]}.get(str(granularity), granularity)
    groups = rows.reshape(-1, int(size or 1)).astype(np.float64)
    steps = np.multiply.outer(_CLIPS, np.abs(groups).max(1, initial=1e-30) / greatest)[..., None]
    errors = np.square(np.rint(groups / steps).clip(least, greatest) * steps - groups)
    return float(errors.sum(2).min(0).sum() / (np.square(groups).sum() or 1))
