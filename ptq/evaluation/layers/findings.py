"""Turns the sums at each operator into the error for which each is to blame."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from ptq.evaluation.layers.attribution import Attribution, Usage, passes_values_on
from ptq.graph import Operator, Tensor


@dataclass
class Finding:
    """Errors are noise over signal."""

    op: Operator
    original: Operator
    accumulated: float
    is_measured: bool
    constants: float | None
    activations: float | None
    tensor: Tensor
    """The activation whose rounding does the most harm."""
    usage: Usage | None

    @property
    def own(self) -> float:
        return (self.constants or 0) + (self.activations or 0)

    @property
    def blames_constants(self) -> bool:
        return (self.constants or 0) > (self.activations or 0)


def findings(attribution: Attribution) -> list[Finding]:
    """A tensor's rounding is its maker's error: at its own output, and at its worst-hit reader.

    Otherwise one bad range would show as a fault of every operator that reads the tensor.
    """
    tallies = attribution.tallies
    harm = {op: {op.outputs[0]: _share(t.output, t.signal)} for op, t in tallies.items()}
    for op, tally in tallies.items():
        for tensor, noise in tally.inputs.items():
            maker, source = _maker(tensor, attribution)
            known = harm[maker or op]
            known[source] = max(known.get(source, 0), _share(noise, tally.signal))
    found = []
    for op, tally in tallies.items():
        tensor = max(harm[op], key=harm[op].__getitem__)
        found.append(
            Finding(
                op,
                attribution.match.operators[op],
                _share(tally.accumulated, tally.signal),
                tally.is_measured,
                None if tally.weights is None else _share(tally.weights, tally.signal),
                None if tally.output is None else sum(harm[op].values()),
                tensor,
                attribution.usages.get(tensor),
            )
        )
    return found


def _maker(tensor: Tensor, attribution: Attribution) -> tuple[Operator | None, Tensor]:
    """The operator that chose a tensor's stored values; None for inputs and conversions."""
    while (op := tensor.producer) and op in attribution.tallies:
        source = next((t for t in op.operands if t.form == tensor.form), None)
        if not passes_values_on(op) or source is None:
            return op, op.outputs[0]
        tensor = source
    return None, tensor


def _share(noise: float | None, signal: float) -> float:
    return 0 if not noise else noise / signal if 0 < signal < inf else inf
