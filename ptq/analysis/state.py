"""Finds values that last across calls or iterations: KV caches, accumulators, loop conditions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import nan
from typing import NamedTuple

from ptq.analysis.aliases import Aliases
from ptq.graph import Model, Operator, Tensor
from ptq.graph.calls import CALLS, Slot, called_by, callees_of, slots_of
from ptq.ops import data_inputs, data_outputs, spec_of

_LASTING = 0.9
"""Rounded state that keeps this share of itself ignores changes of under five steps."""
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_IN_PLACE = (*_RESHAPES, "SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM", "RELU")
_INDICES = ("ARG_MAX", "ARG_MIN", "TOPK_V2", "SHAPE")
_WRITE = "DYNAMIC_UPDATE_SLICE"
CACHE_UPDATE = b"odml.cache_update"
"""The composite that writes new keys and values, its inputs 0 and 1, to its two outputs."""


class KVCache(NamedTuple):
    """A state that is only ever written in part."""

    tensors: list[Tensor]
    """The inputs and outputs of all signatures."""
    updates: list[Tensor]
    """The new values that are written to it."""
    writes: list[Operator]
    """Each DYNAMIC_UPDATE_SLICE of it, also inside composites."""
    slots: list[Slot]
    """Where it enters and leaves composites."""


def kv_cache(state: list[Tensor], model: Model) -> KVCache | None:
    """A group of `Aliases.states` as a KV cache, if it is one."""
    cache, holders = KVCache(state, [], [], []), list(state)
    for tensor in state:
        if (op := tensor.producer) is None:
            continue
        if op.option("name") == CACHE_UPDATE and len(op.outputs) == 2:
            position = op.outputs.index(tensor)
            cache.slots.extend(slot for slot in slots_of(op, model) if tensor in slot.copies)
        elif op.kind == _WRITE and op.inputs[0] in state:
            position = 1
        else:
            return None
        cache.updates.append(op.operands[position])
    # A GPU lays out in its own way what that composite writes, so no operator may come between.
    readers = (op for tensor in state if cache.slots for op in tensor.readers)
    for op in dict.fromkeys(op for op in readers if op.kind == "STABLEHLO_COMPOSITE"):
        entering = [slot for slot in slots_of(op, model) if op.input(slot.position) in state]
        cache.slots.extend(entering)
        holders += [tensor for slot in entering for tensor in slot.copies]
    cache.writes.extend(
        op for t in holders for op in t.readers if op.kind == _WRITE and op.inputs[0] is t
    )
    return cache if cache.updates else None


def accumulators(aliases: Aliases) -> Iterator[list[Operator]]:
    """For each state that is added to on every call, such as a sum, the operators that use it."""
    cycles: list[tuple[list[Operator], list[Tensor], list[Tensor]]]
    cycles = [([], [read], [written]) for written, read in aliases.fed_back]
    for accesses in aliases.variables.values():
        reads = [tensor for op in accesses for tensor in data_outputs(op)]
        writes = [tensor for op in accesses for tensor in data_inputs(op).values()]
        cycles.append((accesses, reads, writes))
    for accesses, reads, writes in cycles:
        gains = _Gains(aliases.model, reads)
        if any(tensor in gains.sums and abs(gains.of[tensor]) >= _LASTING for tensor in writes):
            yield [*accesses, *gains.readers]


def loop_condition(loop: Operator, aliases: Aliases) -> list[Operator]:
    """The operators inside a WHILE whose results decide when it ends."""
    model = aliases.model
    inside = (
        op for number in callees_of(model, [loop]) for op in model.subgraphs[number].operators
    )
    deciding = {op for op in inside if op.kind not in (*_INDICES, *CALLS)}
    condition = [tensor for graph in called_by(loop, model)[:1] for tensor in graph.outputs]
    return aliases.producers(condition, lambda op: op.operands, lambda t: t.producer in deciding)


class _Gains:
    """The factor with which some state appears in each tensor, as far as the graph tells."""

    def __init__(self, model: Model, state: Iterable[Tensor]) -> None:
        self._model, self.of = model, dict.fromkeys(state, 1.0)
        self.sums: set[Tensor] = set()
        """Tensors that hold the state plus some other value."""
        self.readers: list[Operator] = []
        for graph in dict.fromkeys(entry.subgraph for entry in model.entries):
            self._follow(graph.operators)

    def _follow(self, ops: list[Operator]) -> None:
        for op in ops:
            if op.kind in CALLS:
                self._hand_over(op)
                for graph in called_by(op, self._model):
                    self._follow(graph.operators)
                self._hand_over(op)
            elif self.of.keys() & op.operands and not spec_of(op).takes_weights:
                self.readers.append(op)
                if gain := self._through(op):
                    self._set(op.outputs, gain, op.operands, op.kind in ("ADD", "SUB", "ADD_N"))

    def _hand_over(self, call: Operator) -> None:
        for slot in slots_of(call, self._model):
            if gains := [self.of[tensor] for tensor in slot.sources if tensor in self.of]:
                self._set(slot.copies, max(gains, key=abs), slot.sources, False)

    def _set(self, results: list[Tensor], gain: float, sources: list[Tensor], adds: bool) -> None:
        self.of |= dict.fromkeys(results, gain)
        self.sums.update(results if adds or self.sums.intersection(sources) else ())

    def _through(self, op: Operator) -> float:
        gains = [self.of.get(tensor, 0) for tensor in op.operands]
        factors = [t.real() for t in op.operands if t.is_constant and t.is_float and t.size]
        match op.kind:
            case "ADD" | "ADD_N":
                return sum(gains)
            case "SUB":
                return gains[0] - gains[1]
            case "MUL" if factors:
                return sum(gains) * float(max(factors[0].min(), factors[0].max(), key=abs))
            case "MUL" if any(t.producer and t.producer.kind == "LOGISTIC" for t in op.operands):
                return nan  # A gate forgets, and only measuring tells how soon.
            case "DIV" if factors and factors[0].all():
                return gains[0] / float(abs(factors[0]).min())
        return max(gains, key=abs) if op.kind in _IN_PLACE else 0
