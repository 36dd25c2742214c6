"""Makes inner tensors readable on any backend, by turning them into outputs."""

from collections.abc import Mapping
from dataclasses import replace

from ptq.graph import Model, Tensor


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
