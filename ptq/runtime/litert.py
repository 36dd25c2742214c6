"""LiteRT's interpreter as a backend."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ptq.analysis.pairs import without_fake_quant
from ptq.files import Scratch, using_temporary_room
from ptq.formats import ModelFile, model_bytes
from ptq.graph import Array, Model, Options
from ptq.ops.table import is_random
from ptq.runtime.backends import LazyArrays, refusals
from ptq.runtime.custom import with_stand_ins

_REFERENCE_VERSIONS = {
    "ABS": 3,
    "ARG_MAX": 2,
    "ARG_MIN": 2,
    "DEPTH_TO_SPACE": 1,
    "DEPTHWISE_CONV_2D": 6,
    "RANGE": 1,
    "SQUEEZE": 1,
    "STRIDED_SLICE": 4,
    "TILE": 2,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 3,
}
"""The last version of each reference kernel that LiteRT 2.3 registers. They handle later ones."""
_LENT_VALUES = 1024
"""Tensors with fewer values are copied even by a backend that gives views."""
_THREADED_VALUES = 1 << 16
"""In a smaller model, threads spend more time waiting for each other than computing."""


class LiteRT:
    def __init__(
        self, kernels: OpResolverType, model: Model, threads: int, *, lends: bool = False
    ) -> None:
        """If it `lends`, its outputs are views of its memory, which the next call overwrites."""
        if any(op.option("narrow_range") for op in model.operators):
            model = without_fake_quant(model)
        given, model = model, _seeded(with_stand_ins(model))
        if given.path and not model.path:  # A model in a file may be too large for memory.
            self._scratch = Scratch()
            model.path = self._scratch.path / "model.tflite"
            with using_temporary_room(), model.path.open("wb") as file:
                ModelFile(model).write(file)
        self.model, self._lends = model, lends
        self._entries = model.entries
        path, content = model.path, None if model.path else model_bytes(model)
        if path and os.name == "nt" and not str(path).isascii():  # LiteRT cannot open it there.
            content, path = path.read_bytes(), None
        with refusals():
            self._interpreter = Interpreter(
                model_path=path,
                model_content=content,
                num_threads=1 if _is_tiny(model) else threads,
                experimental_op_resolver_type=kernels,
            )
        self._indices = {t: i for graph in model.subgraphs for i, t in enumerate(graph.tensors)}
        self._states = [[t for t in graph.tensors if t.is_variable] for graph in model.subgraphs]
        self._shapes: dict[int, list[tuple[int, ...]]] = {}

    @refusals()
    def run(self, entry: int, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        signature = self._entries[entry]
        graph = self.model.subgraphs.index(signature.subgraph)
        feed = {self._indices[tensor]: inputs[name] for name, tensor in signature.inputs.items()}
        # The public class reaches other subgraphs only by copying out all their outputs. This
        # attribute is why pyproject.toml has an upper bound on LiteRT's version.
        native = self._interpreter._interpreter
        if self._shapes.get(graph) != (shapes := [value.shape for value in feed.values()]):
            for index, value in feed.items():
                if value.ndim:  # On 64-bit Arm, resizing to a scalar crashes LiteRT.
                    native.ResizeInputTensor(index, np.array(value.shape, np.int32), False, graph)
            native.AllocateTensors(graph)
            self._shapes[graph] = shapes
        for index, value in feed.items():
            native.SetTensor(index, value, graph)
        native.Invoke(graph)

        @refusals()
        def fetch(name: str) -> Array:
            index = self._indices[tensor := signature.outputs[name]]
            if 0 in (shape := native.TensorSize(index, graph).tolist()):
                return np.empty(shape, tensor.dtype.numpy)  # LiteRT hands out no empty tensor.
            if self._lends and tensor.size > _LENT_VALUES:
                return np.asarray(native.tensor(native, index, graph))
            return np.asarray(native.GetTensor(index, graph))

        return LazyArrays(signature.outputs, fetch)

    def repeater(self, entry: int) -> Callable[[], object]:
        """The last call of an entry again, without copying inputs or outputs: for timing."""
        graph = self.model.subgraphs.index(self._entries[entry].subgraph)
        return partial(self._interpreter._interpreter.Invoke, graph)

    def reset(self) -> None:
        """Clears state tensors. LiteRT's own call reaches only the first subgraph, after a run."""
        for graph in self._shapes:
            for tensor in self._states[graph]:
                zeros = np.full(tensor.shape, tensor.form.zero, tensor.dtype.numpy)
                self._interpreter._interpreter.SetTensor(self._indices[tensor], zeros, graph)


def _seeded(model: Model) -> Model:
    """The model, or a copy whose random operators draw the same values each time it is loaded."""
    if not any(map(is_random, model.operators)):
        return model
    model = replace(model.copy(), path=None)
    for number, op in enumerate(filter(is_random, model.operators), 1):
        if not (op.option("seed") or op.option("seed2")):
            op.options = Options("RandomOptions", seed=number, seed2=number)
    return model


def _is_tiny(model: Model) -> bool:
    tensors = model.tensors
    is_fixed = all(-1 not in tensor.open_shape for tensor in tensors)
    return is_fixed and sum(tensor.size for tensor in tensors) < _THREADED_VALUES


def reference_kernels(model: Model, threads: int) -> LiteRT:
    if any(op.version > _REFERENCE_VERSIONS.get(op.kind, op.version) for op in model.operators):
        model = replace(model.copy(), path=None)
        for op in model.operators:
            op.version = min(op.version, _REFERENCE_VERSIONS.get(op.kind, op.version))
    return LiteRT(OpResolverType.BUILTIN_REF, model, threads)


default_kernels = partial(LiteRT, OpResolverType.AUTO)
mapped_kernels = partial(LiteRT, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
"""Kernels that read weights from the file, where XNNPACK would copy them for each signature."""
