"""Says, in the user's terms, why each operator of a repair was widened."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.calibration import Measurements, Peaks, Request
from ptq.evaluation.metrics import decibels
from ptq.graph import DType, Tensor
from ptq.ops import data_inputs
from ptq.ops.limits import Status
from ptq.planning.choices import Choice
from ptq.report import Repair
from ptq.tuning.sensitivity import Sensitivity
from ptq.tuning.space import Selection, Space, activations

_SLIGHT = 10**-3
_UNEVEN = 30
"""Features that differ by this factor leave the smallest under three bits of eight."""


def repairs(space: Space, sensitivity: Sensitivity, selection: Selection) -> list[Repair]:
    """The worst first."""
    changes = space.changes(selection)
    tensors = (tensor for old in changes for tensor in activations(old.op) if tensor.shape)
    measured = space.pipeline.measure(Request(Peaks, t, is_optional=True) for t in tensors)
    found = []
    for unit, number in zip(space.units, selection, strict=True):
        first, chosen = unit.options[0], unit.options[number]
        of_weights = sensitivity.of_weights(unit, first) - sensitivity.of_weights(unit, chosen)
        harm = sensitivity.of(unit, first)
        for old in filter(changes.__contains__, first):
            status, why = space.job.target.check(old.op, old.got)
            if harm < _SLIGHT and status is Status.SLOW and old.got.activations is not DType.INT16:
                reason = why
            elif harm < sensitivity.negligible:
                reason = "it stands between widened operators, or its small error adds to theirs"
            else:
                cause = (
                    _of_weights(old) if of_weights > harm / 2 else _of_values(old, space, measured)
                )
                left = max(decibels(1, harm), 0)
                reason = f"{cause}, and alone it leaves {left:.0f} dB{' or less' * (not left)}"
            found.append((-harm, old.op.number, Repair.of(old, changes[old], reason)))
    return [record for *_, record in sorted(found, key=lambda each: each[:2])]


def _of_weights(choice: Choice) -> str:
    return f"its weights lose too much in {choice.got.weights}"


def _of_values(choice: Choice, space: Space, measured: Measurements) -> str:
    for tensor, least, greatest in _feature_spans(choice, measured):
        if greatest > _UNEVEN * least:
            features = f"the {tensor.shape[-1]} features of {_named(tensor, choice)}"
            return f"{features} span {least:.3g} to {greatest:.{6 if greatest >= 1000 else 3}g}"
    dtype = choice.got.activations or "int8"
    seen = {t: found for t in activations(choice.op) if (found := space.pipeline.ranges.of(t))}
    if not seen:
        return f"its input loses too much in {dtype}"
    low, high = seen[widest := max(seen, key=lambda tensor: seen[tensor].peak)].limits
    return f"{_named(widest, choice)} runs from {low:.3g} to {high:.3g}, too far for {dtype}"


def _feature_spans(choice: Choice, measured: Measurements) -> Iterator[tuple[Tensor, float, float]]:
    """The least and the greatest size among the features of each tensor that are not dead."""
    constants = [tensor for tensor in data_inputs(choice.op).values() if tensor.is_constant]
    for tensor in [*constants, *activations(choice.op)]:
        if tensor.is_constant:
            peaks = np.abs(tensor.real()).reshape(-1, *tensor.shape[-1:]).max(0, initial=0)
        else:
            found = measured.get(Request(Peaks, tensor))
            peaks = found.peaks if found else np.zeros(0)
        if np.ndim(peaks) and (alive := peaks[(peaks > 0) & np.isfinite(peaks)]).size > 1:
            yield tensor, float(alive.min()), float(alive.max())


def _named(tensor: Tensor, choice: Choice) -> str:
    if tensor in choice.op.outputs:
        return "its output"
    return "its constant" if tensor.is_constant else "its input"
