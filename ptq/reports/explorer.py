"""Writes the error by operator as node data, with which Model Explorer colours a model's graph."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ptq.files import NODE_DATA_FILE, NODE_DATA_NAME, PathLike, atomic_output
from ptq.graph import Model
from ptq.reports.validation import Layers

_COLOURS = {20: "#e5484d", 30: "#f5a524", 40: "#f7e58c"}
"""By the greatest SNR that gets it, in dB. Fixed bounds keep a good model from looking bad."""


def write_node_data(
    layers: Layers, original: Model, path: PathLike, inputs: Iterable[PathLike | None]
) -> None:
    """Writes the own SNR of each operator of the float model that was measured."""
    snrs = {op.index: op.own_snr_db for op in layers.operators[::-1] if op.own_snr_db is not None}
    thresholds = [{"value": snr, "bgColor": colour} for snr, colour in _COLOURS.items()]
    graphs: dict[str, dict[str, Any]] = {}
    for graph_id, graph in zip(_graph_ids(original), original.subgraphs, strict=True):
        # A tensor's name also finds the node in the quantized model, and a position does not.
        uses = Counter(tensor.name for tensor in graph.tensors)
        empty = {"name": NODE_DATA_NAME, "results": {}, "thresholds": thresholds}
        results = graphs.setdefault(graph_id, empty)["results"]
        for position, op in enumerate(graph.operators):
            if op.number in snrs:
                key = op.name if op.name and uses[op.name] == 1 else str(position)
                results[key] = {"value": round(snrs[op.number], 1)}
    with atomic_output(path, NODE_DATA_FILE, inputs) as file:
        file.write(json.dumps(graphs, indent=2).encode() + b"\n")


def _graph_ids(model: Model) -> list[str]:
    """What Model Explorer calls each subgraph."""
    keys = {signature.subgraph: signature.key for signature in model.signatures}
    return [
        graph.name or keys.get(graph) or (f"subgraph_{number}" if number else "main")
        for number, graph in enumerate(model.subgraphs)
    ]
