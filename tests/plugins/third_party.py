"""Plug-ins of every kind, as another package would write them."""

from dataclasses import dataclass

import numpy as np

from ptq import plugin

PLUGINS = {"from_table": ":ByHand"}


class ByHand(plugin.Pass):
    """Edits the lists of the graph by hand, without an editor."""

    def requests(self, model, context):
        return [plugin.Request(plugin.Range, model.subgraphs[0].inputs[0])]

    def run(self, model, context):
        graph = model.subgraphs[0]
        [x], first = graph.inputs, graph.operators[0]
        seen = context.measurements[plugin.Request(plugin.Range, x)]
        first.inputs[0] = x.like("copy", x.form)
        shape = plugin.Tensor.constant("shape", np.array(x.shape, np.int32))
        copy = plugin.Operator("RESHAPE", [x, shape], first.inputs[:1], number=first.number)
        graph.operators.insert(0, copy)
        graph.link()
        return plugin.Rewrite(f"copied up to {seen.high:.0f}")


@dataclass
class Coarse(plugin.Algorithm):
    """Speaks only of the weights, in static mode too."""

    levels: int = 127

    def refusal(self, config):
        return None

    def materialize(self, layer, context):
        for operand in layer.operands:
            if weights := operand.weights:
                peaks = np.abs(weights.matrix(weights.tensor.real())).max(-1).ravel() + 1e-30
                form = plugin.Form(plugin.DType.INT8, peaks / self.levels, axis=weights.axis)
                yield plugin.TensorTransformationParams(
                    operand, plugin.Transformation.QUANTIZE, form
                )


@dataclass
class Fixed(plugin.ActivationRange):
    reach: float

    def limits(self, tensor, layer, context):
        return -self.reach, self.reach


class Unit(plugin.WeightRange):
    def form(self, shared):
        channels = shared.weights.channels
        return plugin.Form(
            plugin.DType.INT8, np.full(channels, 2**-6, "f"), axis=shared.weights.axis
        )


class Down(plugin.Rounding):
    def round(self, shared, form):
        return form, np.floor(shared.weights.tensor.real() / form.scale[:, None]).astype(np.int8)
