"""Weights that several layers read are quantized once, for the inputs of them all."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from typing import TypeVar

from ptq.plugin import Context, Layer, Measure, Request, Weights

Kind = TypeVar("Kind", bound=Measure)


@dataclass(frozen=True)
class Shared:
    """One stored tensor, and the layers that want it in the same way."""

    readers: list[tuple[Layer, Weights]]
    context: Context

    @property
    def layer(self) -> Layer:
        """Any one of them: their settings and precision for these weights agree."""
        return self.readers[0][0]

    @property
    def weights(self) -> Weights:
        """As a layer multiplies by them, if one does. The others may read them as a table."""
        return next((w for _, w in self.readers if w.patches), self.readers[0][1])

    def measured(self, kind: type[Kind]) -> Kind | None:
        """Of the inputs of all readers that see the same matrix."""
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
