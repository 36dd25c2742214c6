"""Stands in for data and for costly methods, so that `plan` can build a result and judge it."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from ptq.calibration import Measurements, Range, Request
from ptq.calibration.calibrator import Kind
from ptq.planning.choices import Choice
from ptq.recipe import ActivationSettings, WeightSettings


class AssumedMeasurements(Measurements):
    """Every activation runs from -1 to 1."""

    def get(self, request: Request[Kind]) -> Kind | None:
        return cast(Kind, Range(-1, 1)) if request.kind is Range else None


def with_plain_methods(choice: Choice) -> Choice:
    """The same precision, from the default algorithm and the extremes of its weights."""
    weights = WeightSettings(dtype=choice.settings.weights.dtype)
    plain = replace(
        choice.settings, weights=weights, activations=ActivationSettings(), algorithm=None
    )
    return replace(choice, settings=plain)
