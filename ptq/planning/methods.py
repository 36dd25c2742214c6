"""The stages of uniform quantization, each a plug-in that a rule names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from ptq import registry
from ptq.calibration import Measure, Moments, Products, Request
from ptq.calibration.variation import Variation
from ptq.graph import Array, Form, Tensor
from ptq.ops import Weights
from ptq.planning.algorithm import Context, Layer
from ptq.recipe.matching import Settings

Kind = TypeVar("Kind", bound=Measure)

_IN_DRIFT: dict[type, str] = {Moments: "moments", Products: "products", Variation: "variation"}


@dataclass(frozen=True)
class SharedWeights:
    """One stored tensor, and the layers that want it in the same way."""

    readers: list[tuple[Layer, Weights]]
    context: Context
    scratch: dict[Any, Any] = field(default_factory=dict)
    """For what the stages hand to each other. It lasts only while these weights are worked on."""

    @property
    def layer(self) -> Layer:
        """One of the layers. Their settings and precision for these weights agree."""
        return self.readers[0][0]

    @property
    def weights(self) -> Weights:
        """The weights as a layer multiplies by them, or else as a lookup reads them."""
        return next((w for _, w in self.readers if w.patches), self.readers[0][1])

    @property
    def is_table(self) -> bool:
        """Whether a lookup reads them."""
        return any(weights.is_lookup for _, weights in self.readers)

    def measured(self, kind: type[Kind]) -> Kind | None:
        """A measure of the inputs of all layers that read the same matrix, merged."""
        if self.context.drift and (name := _IN_DRIFT.get(kind)):
            return cast(Kind, getattr(self.context.drift(), name))
        found: list[Kind] = []
        shape = self.weights.patches
        for _, weights in self.readers:
            data, patches = weights.input, weights.patches
            if data and patches and shape and patches.groups == shape.groups:
                found += filter(None, [self.context.measurements.get(Request(kind, data, patches))])
        if len(found) < 2:
            return next(iter(found), None)
        total = deepcopy(found[0])
        for measure in found[1:]:
            total.merge(measure)
        return total


class ActivationRange(ABC):
    """A plug-in of the group `ptq.activation_ranges`."""

    def requests(self, tensor: Tensor, layer: Layer) -> Iterable[Request[Measure]]:
        return ()

    @abstractmethod
    def limits(self, tensor: Tensor, layer: Layer, context: Context) -> tuple[float, float]:
        """The least and greatest real value to cover."""


class WeightRange(ABC):
    """A plug-in of the group `ptq.weight_ranges`."""

    def requests(self, weights: Weights, layer: Layer) -> Iterable[Request[Measure]]:
        return ()

    @abstractmethod
    def form(self, shared: SharedWeights) -> Form:
        """Scales for the type and the granularity of `shared.layer.precision`."""


class Rounding(ABC):
    """A plug-in of the group `ptq.roundings`."""

    def requests(self, weights: Weights, layer: Layer) -> Iterable[Request[Measure]]:
        return ()

    def rescaled(self, shared: SharedWeights, form: Form) -> Form:
        """Scales that suit this rounding better. They may yet be raised to fit an accumulator."""
        return form

    @abstractmethod
    def round(self, shared: SharedWeights, form: Form) -> tuple[Form, Array | None]:
        """The form, and integers in the shape of the weights; None for the nearest ones."""


class Methods(NamedTuple):
    """The plug-ins that a rule names."""

    activation_range: ActivationRange
    weight_range: WeightRange
    rounding: Rounding

    @classmethod
    def of(cls, settings: Settings) -> Methods:
        return cls(
            registry.load(registry.ACTIVATION_RANGES, settings.activations.range),
            registry.load(registry.WEIGHT_RANGES, settings.weights.range),
            registry.load(registry.ROUNDINGS, settings.weights.rounding),
        )
