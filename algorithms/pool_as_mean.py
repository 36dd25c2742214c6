"""Turns an average over the whole image into a MEAN.

AVERAGE_POOL_2D must write in the scale of its input, of which averages use a small part: in a
classifier this is often the largest error of all. MEAN has an output scale of its own.
"""

from collections.abc import Collection

import numpy as np

from ptq.graph import Operator, Options
from ptq.plugin import Measurements, Model, Preparation, Rewrite, Tensor


class PoolAsMean(Preparation):
    def applies_to(self, model: Model, keep: Collection[Tensor]) -> bool:
        return any(map(_is_global_average, model.operators))

    def apply(
        self, model: Model, measurements: Measurements, keep: Collection[Tensor]
    ) -> Rewrite | None:
        pools = list(filter(_is_global_average, model.operators))
        for op in pools:
            op.kind, op.version, op.options = "MEAN", 1, Options("ReducerOptions", keep_dims=True)
            op.inputs = [
                op.inputs[0],
                Tensor.constant(f"{op.name}_axes", np.array([1, 2], np.int32)),
            ]
        numbers = ", ".join(f"#{op.number}" for op in pools)
        return Rewrite(f"pool_as_mean: MEAN replaces the pooling of {numbers}.")


def _is_global_average(op: Operator) -> bool:
    if op.kind != "AVERAGE_POOL_2D" or op.option("fused_activation_function") != "NONE":
        return False
    image, window = op.operands[0], (op.option("filter_height"), op.option("filter_width"))
    return image.open_shape[1:3] == window and op.outputs[0].shape[1:3] == (1, 1)
