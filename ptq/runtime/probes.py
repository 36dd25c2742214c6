"""Makes inner tensors readable on any backend, in every run of every subgraph.

Branches, loops and variables are followed in Python, and what lies between runs on a backend.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple, cast

from ptq.graph import Array, Model, Operator, Subgraph, Tensor
from ptq.graph.calls import CALLS, CONTROL, traceable
from ptq.graph.segments import Segment, as_model
from ptq.reference import Interpreter
from ptq.runtime.backends import Backend, LazyArrays, open_backend
from ptq.threads import CORES

Values = Mapping[Tensor, Array]


class Tracer(Interpreter):
    """A backend that follows IF, WHILE and composites in Python, to show each subgraph's runs."""

    def __init__(
        self,
        model: Model,
        watched: Collection[Tensor],
        open_segment: Callable[[Model], Backend],
        after_run: Callable[[Subgraph, Values], None],
    ) -> None:
        """`after_run` gets the stored values of a subgraph: its inputs and what is `watched`."""
        super().__init__(model)
        self._watched, self._open, self._after_run = watched, open_segment, after_run
        self._steps = cache(lambda graph: list(self._divided(graph)))
        self._backends: list[Backend] = []

    def reset(self) -> None:
        for backend in self._backends:
            backend.reset()

    def _evaluate(
        self, graph: Subgraph, values: dict[Tensor, Array], wanted: list[Tensor]
    ) -> list[Array]:
        for step in self._steps(graph):
            if isinstance(step, Operator):
                values.update(zip(step.outputs, self.apply(step, values), strict=True))
            else:
                segment, backend = step
                found = backend.run(0, {key: values[t] for key, t in segment.inputs.items()})
                values |= {tensor: found[key] for key, tensor in segment.outputs.items()}
        self._after_run(graph, values)
        return [self._read(tensor, values) for tensor in wanted]

    def _divided(self, graph: Subgraph) -> Iterator[Operator | tuple[Segment, Backend]]:
        for is_control, run in groupby(graph.operators, lambda op: op.kind in CONTROL):
            if is_control:
                yield from run
            elif (segment := self._segment(graph, list(run))).outputs:
                self._backends.append(self._open(as_model(segment)))
                yield segment, self._backends[-1]

    def _segment(self, graph: Subgraph, ops: list[Operator]) -> Segment:
        own = set(ops)
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        inputs = [t for t in read if (t.producer and t.producer not in own) or t in graph.inputs]
        outputs = [
            tensor
            for tensor in (*(t for op in ops for t in op.outputs), *read)
            if tensor.is_variable or tensor.producer in own
            if tensor in self._watched
            or tensor in graph.outputs
            or (tensor.producer and not own.issuperset(tensor.readers))
        ]
        sides = (
            {str(i): t for i, t in enumerate(dict.fromkeys(side))} for side in (inputs, outputs)
        )
        return Segment(self.model, self.model.subgraphs.index(graph), ops, *sides)


class SubgraphRun(NamedTuple):
    graph: Subgraph
    values: Mapping[Tensor, Array]
    """The stored values of its inputs, and of the tensors that are watched."""


class Probe:
    """Runs a model on a backend, and also gives the values of the `watched` tensors."""

    def __init__(
        self, model: Model, watched: Collection[Tensor], backend: str, threads: int = CORES
    ) -> None:

        self._model, self._runs = model, list[SubgraphRun]()
        # The keys name added outputs, so they must differ from the model's own.
        longest = max((len(name) for entry in model.entries for name in entry.outputs), default=0)
        self._keys = {tensor: f"{'#' * longest}#{i}" for i, tensor in enumerate(watched)}
        opened = partial(open_backend, backend, threads=threads)
        self.backend: Backend
        if watched and any(op.kind in CALLS for op in model.operators) and traceable(model):
            self.backend = Tracer(
                model, self._keys, opened, lambda *run: self._runs.append(SubgraphRun(*run))
            )
        else:
            tensors = {key: tensor for tensor, key in self._keys.items()}
            self.backend = opened(exposed(model, tensors) if watched else model)

    def run(
        self, entry: int, inputs: Mapping[str, Array]
    ) -> tuple[Mapping[str, Array], list[SubgraphRun]]:
        """The outputs of a call, and the runs of all subgraphs in it, with the signature's last."""
        self._runs, signature = [], self._model.entries[entry]
        found = self.backend.run(entry, inputs)
        fed = {tensor: inputs[name] for name, tensor in signature.inputs.items()}
        names = set(found)
        keys = {tensor: key for tensor, key in self._keys.items() if key in names}
        watched = LazyArrays(keys, lambda tensor: found[keys[tensor]])
        values = ChainMap(fed, cast(MutableMapping[Tensor, Array], watched))
        return found, self._runs or [SubgraphRun(signature.subgraph, values)]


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
