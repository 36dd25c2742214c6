"""Values that the caller hands from one call of a model to the next, such as KV caches."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ptq.graph.model import Model, Signature, Tensor


class State(NamedTuple):
    """Its ends in one subgraph. A signature may only read it, or only write it."""

    name: str
    subgraph: int
    input: Tensor | None
    output: Tensor | None


def states_of(model: Model, names: Collection[str]) -> list[State]:
    """The states that enter under these input names, in every signature that has them."""
    found = []
    for entry in model.entries if names else ():
        number = model.subgraphs.index(entry.subgraph)
        for name in sorted(names):
            read, written = entry.inputs.get(name), entry.outputs.get(name)
            if read or written:
                found.append(State(name, number, read, written or _successor(read, entry)))
    return found


def _successor(state: Tensor | None, entry: Signature) -> Tensor | None:
    """The nearest output of its shape that is computed from it."""
    outputs = {tensor for name, tensor in entry.outputs.items() if name not in entry.inputs}
    seen = set(reached := [state] if state else [])
    for tensor in reached:
        if tensor in outputs and tensor.shape == reached[0].shape:
            return tensor
        results = dict.fromkeys(t for op in tensor.readers for t in op.outputs if t not in seen)
        reached += results
        seen.update(results)
    return None
