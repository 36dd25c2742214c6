"""Turns an average over the whole image into a MEAN.

AVERAGE_POOL_2D must write in the scale of its input, of which averages use a small part: in a
classifier this is often the largest error of all. MEAN has an output scale of its own.
"""

import numpy as np

from ptq.plugin import Editor, Model, Operator, Options, Pass, PassContext, Rewrite, Tensor


class PoolAsMean(Pass):
    def matches(self, model: Model, context: PassContext) -> bool:
        return any(map(is_global_average, model.operators))

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        numbers = []
        for editor in map(Editor, model.subgraphs):
            for pool in list(filter(is_global_average, editor.graph.operators)):
                if context.runs_as_asked(mean := as_mean(pool)):
                    editor.replace(pool, mean)
                    numbers.append(f"#{pool.number}")
        note = f"pool_as_mean: MEAN replaces the pooling of {', '.join(numbers)}."
        return Rewrite(note) if numbers else None


def as_mean(pool: Operator) -> Operator:
    axes = Tensor.constant(f"{pool.name}_axes", np.array([1, 2], np.int32))
    options = Options("ReducerOptions", keep_dims=True)
    return Operator("MEAN", [pool.inputs[0], axes], pool.outputs[:], options, number=pool.number)


def is_global_average(op: Operator) -> bool:
    if op.kind != "AVERAGE_POOL_2D" or op.option("fused_activation_function") != "NONE":
        return False
    image, window = op.operands[0], (op.option("filter_height"), op.option("filter_width"))
    return image.open_shape[1:3] == window and op.outputs[0].shape[1:3] == (1, 1)
