"""Values that the caller hands from one call of a model to the next, such as KV caches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ptq.errors import suggestion
from ptq.graph.model import Model, Tensor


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
        others = {tensor for name, tensor in entry.outputs.items() if name not in entry.inputs}
        for name in sorted(names):
            read, written = entry.inputs.get(name), entry.outputs.get(name)
            if read or written:
                found.append(State(name, number, read, written or successor(read, others)))
    return found


def feedback_problems(model: Model, state: Mapping[str, str]) -> Iterator[str]:
    """`state` names, for some inputs, the output that the caller hands back to them."""
    inputs = [end for entry in model.entries for end in entry.inputs.items()]
    outputs = [end for entry in model.entries for end in entry.outputs.items()]
    for pair in state.items():
        tensors = []
        for name, side, ends in zip(pair, ("input", "output"), (inputs, outputs), strict=True):
            tensors += (named := [tensor for key, tensor in ends if key == name])
            if not named:
                yield f"state: the model has no {side} {name!r}; {suggestion(name, dict(ends))}"
        if len(kinds := dict.fromkeys(f"{t.dtype} {list(t.shape)}" for t in tensors)) > 1:
            yield f"state: {pair[1]!r} cannot become {pair[0]!r}: they are {' and '.join(kinds)}"


def successor(state: Tensor | None, outputs: Collection[Tensor]) -> Tensor | None:
    """The nearest output of its shape that is computed from it."""
    seen = set(reached := [state] if state else [])
    for tensor in reached:
        if tensor in outputs and tensor.shape == reached[0].shape:
            return tensor
        results = dict.fromkeys(t for op in tensor.readers for t in op.outputs if t not in seen)
        reached += results
        seen.update(results)
    return None
