"""Decides whether a rotation of residual streams can be folded into their weights."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from ptq.plugin import Operator, Tensor, spec_of

from ._edits import Edits
from ._residual import Stream

Way = Literal["fold", "bridge", "leave"]
"""A gain goes into the next layers; or into a matrix that rotates again; or one that does not."""


def gain_ways(streams: list[Stream], edits: Edits) -> dict[Operator, Way]:
    """For each gain. Weights that are shared, as by a table and the head, must stay the same."""
    gains = {w.op: b"" for stream in streams for w in stream.tables + stream.readers}
    norms = [norm for stream in streams for norm in stream.norms]
    gains |= {w.op: norm.gain.values.tobytes() for norm in norms for w in norm.layers}
    ways: dict[Operator, Way] = {}
    for norm in norms:
        found = {gains.get(op) for weights in norm.layers for op in edits.readers(weights.tensor)}
        lacks_bias = norm.shift and any(spec_of(w.op).bias is None for w in norm.layers)
        way: Way = "fold" if len(found) == 1 and not lacks_bias else "bridge"
        ways[norm.gain.op] = "leave" if None in found or not found else way
    return ways


def refusal(
    streams: list[Stream],
    ways: dict[Operator, Way],
    edits: Edits,
    pinned: Collection[Tensor],
) -> str | None:
    """Why the streams cannot be rotated, or only with slow operators or copies of weights."""
    roles: dict[Operator, object] = {}
    for stream in streams:
        if stream.obstacles:
            return f"{stream.obstacles[0]} reads the residual stream channel by channel"
        if len(stream.sources) > 1:
            return f"the residual stream takes {stream.sources[-1]}, which no layer writes"
        if sum(ways[norm.gain.op] != "fold" for norm in stream.norms) > 1:
            return "the gains of several norms cannot move into the layers after them"
        if any(tensor in stream.graph.outputs for tensor in stream.tensors):
            return "the residual stream is an output"
        changed = stream.tensors + [tensor for norm in stream.norms for tensor in norm.tensors]
        if any(tensor in pinned for tensor in changed):
            return "the recipe states a range in the residual stream"
        roles |= {w.op: b"" for w in stream.tables + stream.readers}
        for norm in stream.norms:
            if (way := ways[norm.gain.op]) != "leave":
                gain = norm.gain.values.tobytes() if way == "fold" else b""
                roles |= {w.op: gain for w in norm.layers}
        roles |= {w.op: ("writes", roles.get(w.op)) for w in stream.writers}
    for weights in (weights for stream in streams for weights in stream.weights):
        if len({roles.get(op) for op in edits.readers(weights.tensor)}) > 1:
            return f"{weights.tensor} serves several purposes"
    return None
