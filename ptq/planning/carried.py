"""Values that are carried from call to call, or round a loop, where rounding errors add up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import nan

from ptq.graph import Model, Operator, Tensor
from ptq.graph.calls import CALLS, called_by, callees_of, slots_of
from ptq.ops import data_inputs, data_outputs, spec_of
from ptq.planning.choices import Choice
from ptq.planning.hazards import Hazard
from ptq.planning.ties import Ties

_LASTING = 0.9
"""State that keeps this share of itself no longer follows changes of under five steps."""
_IN_PLACE = (
    "RESHAPE",
    "SQUEEZE",
    "EXPAND_DIMS",
    "SELECT",
    "SELECT_V2",
    "MAXIMUM",
    "MINIMUM",
    "RELU",
)
_INDICES = ("ARG_MAX", "ARG_MIN", "TOPK_V2", "SHAPE")


def accumulators(ties: Ties) -> Iterator[Hazard]:
    """State that something is added to on each call: sums, averages, counts, trained weights."""
    cycles: list[tuple[list[Operator], list[Tensor], list[Tensor]]]
    cycles = [([], [read], [written]) for written, read in ties.fed_back]
    for accesses in ties.variables.values():
        reads = [tensor for op in accesses for tensor in data_outputs(op)]
        cycles.append((accesses, reads, [t for op in accesses for t in data_inputs(op).values()]))
    for accesses, reads, writes in cycles:
        gains = _Gains(ties.model, reads)
        if any(t in gains.sums and abs(gains.of[t]) >= _LASTING for t in writes):
            reason = "it works on state that adds up from call to call, as rounding errors would"
            yield Hazard([*accesses, *gains.readers], reason)


def loop_conditions(ties: Ties) -> Iterator[Hazard]:
    """A loop that waits for a value to reach a bound, or to settle, might never end in integers."""
    model = ties.model
    for loop in (op for op in model.operators if op.kind == "WHILE"):
        inside = {op for n in callees_of(model, [loop]) for op in model.subgraphs[n].operators}
        found: list[Operator] = []
        waiting = [tensor for graph in called_by(loop, model)[:1] for tensor in graph.outputs]
        while waiting:
            makers = dict.fromkeys(
                t.producer for t in ties.sources(waiting) if t.producer in inside
            )
            inside.difference_update(makers)
            new = [op for op in makers if op and op.kind not in (*_INDICES, *CALLS)]
            found += new
            waiting = [tensor for op in new for tensor in op.operands]
        yield Hazard(found, f"it decides when #{loop.number} WHILE ends")


def float_variables(ties: Ties, choices: dict[Operator, Choice]) -> Iterator[Hazard]:
    exact = read_in_float(ties, choices) if ties.variables else set()
    for accesses in ties.variables.values():
        if any(tensor in exact for op in accesses for tensor in op.outputs):
            yield Hazard(accesses, "an operator that computes in float reads its variable")


def read_in_float(ties: Ties, choices: dict[Operator, Choice]) -> set[Tensor]:
    """The tensors whose values reach, as they are, an operator that would not round them."""
    ops = (op for op, choice in choices.items() if not (choice.is_static or op.kind in CALLS))
    return set(ties.sources(tensor for op in ops for tensor in op.operands if tensor.is_float))


class _Gains:
    """How much of some state lies in each tensor, value by value, as far as the graph tells."""

    def __init__(self, model: Model, state: Iterable[Tensor]) -> None:
        self._model, self.of = model, dict.fromkeys(state, 1.0)
        self.sums: set[Tensor] = set()
        """Those to which something was added on the way."""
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
