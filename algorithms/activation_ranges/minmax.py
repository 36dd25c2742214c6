"""The true extremes."""

from ptq.plugin import ActivationRange, Context, Layer, Range, Request, Tensor


class Minmax(ActivationRange):
    def limits(self, tensor: Tensor, layer: Layer, context: Context) -> tuple[float, float]:
        return context.measurements[Request(Range, tensor)].limits
