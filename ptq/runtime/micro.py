"""TFLite Micro's interpreter as a backend."""

from collections.abc import Mapping

import numpy as np

from ptq.errors import ModelError, extra
from ptq.formats import model_bytes
from ptq.graph import Array, Model
from ptq.runtime.backends import refusals

_BOOKKEEPING = 1024
"""Ample for what the interpreter keeps about one tensor, a kernel's tables included."""


class Micro:
    def __init__(self, model: Model, threads: int) -> None:
        runtime = extra("tflite_micro.python.tflite_micro.runtime", "tflite-micro")
        self.model = model
        # Writing the model anew brings in buffers that lie outside the flatbuffer.
        content = model_bytes(model)
        with refusals():
            self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=_arena(model))

    @refusals()
    def run(self, entry: int, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        signature, graph = self.model.entries[entry], self.model.subgraphs[0]
        if signature.subgraph is not graph:
            raise ModelError(
                f"TFLite Micro can call only the first subgraph, not signature {signature.key!r}; "
                "use the backend 'numpy-micro'"
            )
        for name, tensor in signature.inputs.items():
            if inputs[name].shape != tensor.shape:
                raise ModelError(
                    f"TFLite Micro cannot resize input {tensor} from {list(tensor.shape)} to "
                    f"{list(inputs[name].shape)}; use the backend 'numpy-micro'"
                )
            self._interpreter.set_input(np.array(inputs[name]), graph.inputs.index(tensor))
        self._interpreter.invoke()
        return {
            name: self._interpreter.get_output(graph.outputs.index(tensor))
            for name, tensor in signature.outputs.items()
        }

    def reset(self) -> None:
        if any(tensor.is_variable for tensor in self.model.subgraphs[0].tensors):
            self._interpreter.reset()


def _arena(model: Model) -> int:
    """Room for all activations at once, and for the largest scratch buffer of a kernel.

    That is a 64-bit sum for each value of an output, or narrow weights unpacked.
    """
    tensors = model.tensors
    activations = sum(t.dtype.nbytes(t.size) for t in tensors if t.producer or not t.is_constant)
    multipliers = 8 * sum(tensor.form.scale.size for tensor in tensors)
    scratch = 8 * max(tensor.size for tensor in tensors)
    return activations + multipliers + scratch + _BOOKKEEPING * (len(tensors) + 64)
