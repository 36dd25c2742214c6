"""Finds where a model may hold NaN on purpose, since it discards that before any output."""

from __future__ import annotations

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import activations_of
from ptq.graph import Model, Operator, Tensor
from ptq.graph.calls import CALLS, called_by
from ptq.ops import weights_of

COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
SELECTS = ("SELECT", "SELECT_V2")
_GUARDS = (
    *COMPARISONS,
    *SELECTS,
    *("WHERE", "SHAPE", "ZEROS_LIKE", "MAXIMUM", "MINIMUM"),
    *("SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND"),
)
"""Operators whose results need not hold the NaN of their inputs."""


def guarded(model: Model) -> set[Tensor]:
    """The computed floats that reach no output but through an operator that can discard NaN."""
    aliases = Aliases(model)
    branches = (g for op in model.operators if op.kind == "IF" for g in called_by(op, model))
    conditional = {tensor for graph in branches for tensor in graph.inputs}
    seen = set(exposed := [t for entry in model.entries for t in entry.outputs.values()])
    for tensor in exposed:
        op = tensor.producer
        sources = set(() if tensor in conditional else aliases.handed_over.get(tensor, ()))
        sources.update(op.operands if op and op.kind not in (*_GUARDS, *CALLS) else ())
        exposed += sources - seen
        seen |= sources
    return {t for t in model.tensors if t.is_float and not t.is_constant and t not in seen}


def inputs_with_missing_values(model: Model) -> set[Tensor]:
    """The inputs that may hold NaN or infinity: the graph tests or replaces their values."""
    inputs = {tensor for entry in model.entries for tensor in entry.inputs.values()}
    aliases, tested = Aliases(model), list[Tensor]()
    # Behind a layer, a comparison is a threshold, and says nothing of missing values.
    for kinds, stops_at_layers in ((COMPARISONS, True), (SELECTS, False)):
        tests = [op for op in model.operators if op.kind in kinds]
        tested += _upstream(tests, aliases, stops_at_layers)
    found = inputs.intersection(tested)
    return found & guarded(model) if found else found


def _upstream(ops: list[Operator], aliases: Aliases, stops_at_layers: bool) -> list[Tensor]:
    """The floats from which the operators' inputs are computed."""

    def inputs(op: Operator) -> list[Tensor]:
        return [] if stops_at_layers and weights_of(op) else activations_of(op)

    read = [tensor for op in ops for tensor in activations_of(op)]
    earlier = (tensor for op in aliases.producers(read, inputs) for tensor in inputs(op))
    return aliases.sources([*read, *earlier])
