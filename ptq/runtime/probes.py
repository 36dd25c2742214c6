"""Makes inner tensors readable on any backend."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from ptq.graph import Array, Model, Subgraph, Tensor
from ptq.graph.calls import CALLS, traceable
from ptq.runtime.backends import Backend, open_backend
from ptq.threads import CORES


class Run(NamedTuple):
    """One run of a subgraph."""

    graph: Subgraph
    values: Mapping[Tensor, Array]
    """The stored values of its inputs, and of the tensors that are watched."""


class Probe:
    def __init__(
        self, model: Model, watched: Collection[Tensor], backend: str, threads: int = CORES
    ) -> None:
        from ptq.runtime.tracer import Tracer

        self._model, self._runs = model, list[Run]()
        # The keys name added outputs, so they must differ from the model's own.
        longest = max((len(name) for entry in model.entries for name in entry.outputs), default=0)
        self._keys = {tensor: f"{'#' * longest}#{i}" for i, tensor in enumerate(watched)}
        opened = partial(open_backend, backend, threads=threads)
        self.backend: Backend
        if watched and any(op.kind in CALLS for op in model.operators) and traceable(model):
            self.backend = Tracer(
                model, self._keys, opened, lambda *run: self._runs.append(Run(*run))
            )
        else:
            tensors = {key: tensor for tensor, key in self._keys.items()}
            self.backend = opened(exposed(model, tensors) if watched else model)

    def run(self, entry: int, inputs: Mapping[str, Array]) -> tuple[Mapping[str, Array], list[Run]]:
        """The outputs, and each run as it ended: the entry's comes last."""
        self._runs, signature = [], self._model.entries[entry]
        found = self.backend.run(entry, inputs)
        fed = {tensor: inputs[name] for name, tensor in signature.inputs.items()}
        values = ChainMap(fed, cast(MutableMapping[Tensor, Array], _Exposed(self._keys, found)))
        return found, self._runs or [Run(signature.subgraph, values)]


class _Exposed(Mapping[Tensor, Array]):
    """Leaves each tensor in the runtime until it is read."""

    def __init__(self, keys: Mapping[Tensor, str], outputs: Mapping[str, Array]) -> None:
        names = set(outputs)
        self._keys = {tensor: key for tensor, key in keys.items() if key in names}
        self._outputs = outputs

    def __getitem__(self, tensor: Tensor) -> Array:
        return self._outputs[self._keys[tensor]]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def exposed(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """A model whose entries also give `tensors`, under those keys. It shares the operators."""
    graphs = {}
    signatures = []
    for entry in model.entries:
        graph = entry.subgraph
        own = set(graph.tensors)
        extra = {key: tensor for key, tensor in tensors.items() if tensor in own}
        outputs = [t for t in dict.fromkeys(extra.values()) if t not in graph.outputs]
        if graph not in graphs:
            graphs[graph] = replace(graph, outputs=graph.outputs + outputs)
        signatures.append(
            replace(
                entry,
                key=entry.key or "main",
                subgraph=graphs[graph],
                outputs=entry.outputs | extra,
            )
        )
    subgraphs = [graphs.get(graph, graph) for graph in model.subgraphs]
    return Model(subgraphs, signatures)
