"""Shows the tensors of every run of every subgraph, of which a runtime keeps only the last.

Branches, loops and variables are followed in Python, and what lies between runs on a backend.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from itertools import groupby

from ptq.graph import Array, Model, Operator, Subgraph, Tensor
from ptq.graph.calls import CONTROL
from ptq.graph.segments import Segment, as_model
from ptq.reference import Evaluator
from ptq.runtime.backends import Backend

Values = Mapping[Tensor, Array]


class Tracer(Evaluator):
    """A backend for models whose subgraphs are `traceable`."""

    def __init__(
        self,
        model: Model,
        watched: Collection[Tensor],
        open_stretch: Callable[[Model], Backend],
        after_run: Callable[[Subgraph, Values], None],
    ) -> None:
        """`after_run` gets the stored values of a subgraph: its inputs and what is `watched`."""
        super().__init__(model)
        self._watched, self._open, self._after_run = watched, open_stretch, after_run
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
        ends = (
            {str(i): t for i, t in enumerate(dict.fromkeys(side))} for side in (inputs, outputs)
        )
        return Segment(self.model, self.model.subgraphs.index(graph), ops, *ends)
