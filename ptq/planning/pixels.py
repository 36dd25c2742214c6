"""MediaPipe and the Task Library copy raw pixels into a uint8 input, and never read its scale."""

from __future__ import annotations

from collections.abc import Iterator

from ptq.calibration import Range, Request
from ptq.graph import DType, Form, Model, Tensor
from ptq.graph.descriptions import ENTRY, descriptions
from ptq.planning.ranges import Limits, Ranges

_SLACK = 0.05
"""Resampling in floats overshoots a little."""


def pixel_ranges(model: Model, inputs: DType) -> dict[Tensor, Limits]:
    """For image inputs, the range with which the stored values are the pixels."""
    return {tensor: form.span for tensor, form in _forms(model)} if inputs is DType.UINT8 else {}


def clipped_pixels(model: Model, ranges: Ranges) -> Iterator[str]:
    """Warns of samples that no image can give, where they are cut off."""
    for tensor, form in _forms(model):
        if ranges.stated.get(tensor) != form.span:
            continue
        (low, high), found = form.span, ranges.measurements.get(Request(Range, tensor))
        if found and max(low - found.low, found.high - high) > _SLACK * (high - low):
            yield (
                f"the samples of {tensor} run from {found.low:.4g} to {found.high:.4g}, but by "
                f"{ENTRY} images give {low:.4g} to {high:.4g}; scale the samples as it says, or "
                "state the input's range under `ranges`"
            )


def _forms(model: Model) -> Iterator[tuple[Tensor, Form]]:
    for tensor, said in descriptions(model).items():
        is_image = said.is_image and tensor.is_float and tensor in model.subgraphs[0].inputs
        if is_image and said.normalization and (form := said.normalization.form):
            yield tensor, form
