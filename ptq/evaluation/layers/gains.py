"""Finds tensors whose channels were rescaled before quantization, as by equalization.

A gain is read off the constants of the operator that makes the tensor. Damaged constants can look
the same, so it counts only if the constants of the operators that read the tensor take it out.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from ptq.evaluation.layers.matching import Match, activations, readers, real_values
from ptq.graph import Array, Operator, Subgraph, Tensor
from ptq.ops import CONVERSIONS, Role, Weights, bias_of, spec_of
from ptq.ops.precision import is_stored, unconverted

LEAST_GAIN = 0.01
MARGIN = 0.8
"""An error must shrink to this share to count as smaller."""

Gains = dict[Tensor, Array]
"""For tensors of the quantized graph: its values over the float graph's, along the last axis."""


class _Fit(NamedTuple):
    gain: Array
    error: float
    """Between the constants of the two operators, as a share of their energy."""
    residue: float
    """What is left of the error once the gain is taken out."""


def find_gains(graph: Subgraph, match: Match) -> Gains:
    suspects = _followed(graph, match, set(graph.tensors))
    outputs = {unconverted(tensor) for tensor in graph.outputs}
    confirmed: set[Tensor] = set()
    for tensor, gain in reversed(suspects.items()):
        verdicts = (_expects(op, match, gain, confirmed) for op in readers(tensor))
        if tensor not in outputs and all(verdicts):
            confirmed.add(tensor)
    return _followed(graph, match, confirmed)


def _followed(graph: Subgraph, match: Match, allowed: Container[Tensor]) -> Gains:
    gains: Gains = {}
    for op in graph.operators:
        if op.kind in CONVERSIONS or not op.outputs or op.outputs[0] not in allowed:
            continue
        output, sources = op.outputs[0], map(unconverted, activations(op))
        gain = next((gains[tensor] for tensor in sources if tensor in gains), None)
        if fit := _fit(op, match, gain):
            if fit.residue < fit.error / 2 and np.abs(fit.gain - 1).max() > LEAST_GAIN:
                gains[output] = fit.gain
        elif gain is not None and output.shape and output.shape[-1] % gain.size == 0:
            gains[output] = np.resize(gain, output.shape[-1])
    return gains


def _expects(op: Operator, match: Match, gain: Array, confirmed: Container[Tensor]) -> bool:
    """Whether a reader is made for an input with this gain."""
    passes_it_on = bool(op.outputs) and op.outputs[0] in confirmed
    if not (given := _fit(op, match, gain)) or not (plain := _fit(op, match, None)):
        return passes_it_on or op.kind == "SHAPE"
    if passes_it_on:
        return MARGIN * given.residue <= plain.residue + 1e-9
    return given.error < MARGIN * plain.error


def _fit(op: Operator, match: Match, input_gain: Array | None) -> _Fit | None:
    if (matrices := _matrices(op, match)) is None:
        return None
    want, got = matrices
    if input_gain is not None:
        if input_gain.size != len(got) * got.shape[-1]:
            return None
        got = got * input_gain.reshape(len(got), 1, 1, -1)
    want, got = (m.reshape(m.shape[0] * m.shape[1], -1) for m in (want, got))

    def errors(gain: Array) -> Array:
        return np.asarray(np.square(got / gain[..., None] - want).sum(-1))

    with np.errstate(all="ignore"):
        gain = np.vecdot(got, got) / np.vecdot(want, got)
        # Biases are hardly rounded, so they show a gain better, unless they were corrected.
        of_bias = np.resize(_bias(op) / _bias(match.operators.get(op, op)), gain.size)
        contradicts = errors(of_bias) > 1.5 * errors(gain)
        gain = np.where(_is_gain(of_bias) & ~contradicts, of_bias, gain)
        gain[~_is_gain(gain)] = 1
        energy = np.square(want).sum()
        return _Fit(
            gain, errors(np.ones(1, np.float32)).sum() / energy, errors(gain).sum() / energy
        )


def _is_gain(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values > 0))


def _bias(op: Operator) -> Array:
    bias = bias_of(op)
    return real_values(bias).ravel() if bias and is_stored(bias) else np.zeros(1, np.float32)


def _matrices(op: Operator, match: Match) -> tuple[Array, Array] | None:
    """Of a linear map in both models: its factors as [groups, outputs, taps, input channels]."""
    twin = match.operators.get(op)
    if (got := _factors(op)) is None:
        return None
    want = _factors(twin) if twin else np.ones_like(got) if op.kind == "MUL" else None
    return (want, got) if want is not None and want.shape == got.shape else None


def _factors(op: Operator) -> Array | None:
    spec, data = spec_of(op), activations(op)
    if not data or not data[0].shape:
        return None
    for position, tensor in enumerate(op.inputs):
        if tensor is None or not is_stored(tensor) or not tensor.size:
            continue
        channels = data[0].shape[-1:]
        if op.kind == "MUL" and tensor.shape[-1:] == channels == (tensor.size,):
            return real_values(tensor).astype(np.float32).reshape(-1, 1, 1, 1)
        if spec.role(position) in (Role.WEIGHTS, Role.TABLE) and tensor.shape:
            weights = Weights.at(op, position)
            if (patches := weights.patches) and not patches.channels_first:
                matrix = weights.matrix(real_values(tensor))
                return matrix.reshape(*matrix.shape[:2], -1, patches.depth)
    return None
