"""Makes inner tensors readable on any backend, by turning them into outputs."""

from collections.abc import Mapping
from dataclasses import replace

from ptq.graph import Model, Operator, Tensor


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


def cut_after(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """A model whose entries give only `tensors`, and stop as soon as they have them."""
    probe = exposed(model, tensors).copy()
    for entry in probe.signatures:
        if wanted := {key: tensor for key, tensor in entry.outputs.items() if key in tensors}:
            graph, makers = entry.subgraph, {tensor.producer for tensor in wanted.values()}
            ends = (n for n, op in enumerate(graph.operators, 1) if op in makers or _has_state(op))
            entry.outputs, graph.outputs = wanted, list(dict.fromkeys(wanted.values()))
            graph.operators, graph.tensors = graph.operators[: max(ends, default=0)], []
            graph.link()
    return probe


def _has_state(op: Operator) -> bool:
    """Whether it may leave something behind for the next call."""
    calls = op.options and op.options.callees
    return bool(calls or not op.outputs or any(tensor.is_variable for tensor in op.operands))
