"""Chooses the operators that are worth mending, and the cheapest recipe rule for each."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import yaml

from ptq.graph import DType, Model, Operator
from ptq.ops import precision_of, spec_of
from ptq.validation.attribution import OperatorError, final_readers
from ptq.validation.matching import Match

HARMLESS = 10**-3.5
"""An own error of 35 dB or better is what int8 gives where it works well."""
BEYOND_ROUNDING = 0.25
EXPLAINED = 5

_REMEDIES: dict[str, dict[str, Any]] = {
    "weights": {"weights": {"dtype": "int8", "granularity": "channel"}},
    "weight_only": {"mode": "weight_only"},
    "int16": {"activations": {"dtype": "int16"}},
    "float": {"mode": "float"},
}
"""From cheap to dear. A later rule overrides an earlier one."""


class Advice(NamedTuple):
    worst: list[int]
    reasons: list[str]
    rules: list[dict[str, Any]]

    def yaml(self) -> str:
        """Indented as the items under `rules:` are in the built-in recipes."""
        return "\n".join(
            f"{'    ' if place else '  - '}{key}: {_inline(value)}"
            for rule in self.rules
            for place, (key, value) in enumerate(rule.items())
        )


def advise(ranked: list[OperatorError], matches: list[Match], original: Model) -> Advice:
    """`ranked` has the worst first."""
    if not (errors := [finding.own for finding in ranked if finding.own]) or errors[0] < HARMLESS:
        return Advice([], ["No operator has a large error of its own."], [])
    # Those that stand out from the rest, or else those near the worst.
    limit = max(HARMLESS, min(errors[0] / 2, 4 * median(errors)))
    twins = {op: twin for match in matches for op, twin in match.operators.items()}
    chosen: dict[str, set[int]] = {remedy: set() for remedy in _REMEDIES}
    reasons = []
    for finding in (worst := [finding for finding in ranked if finding.own >= limit]):
        causes = list(_causes(finding, min(limit, finding.own / 2)))
        for remedy, ops, _ in causes:
            chosen[remedy].update(
                n for op in ops if op in twins for n in _numbers(twins[op], original)
            )
        label = f"#{finding.original.number} {finding.original.kind}"
        reasons.append(f"{label}: {'; '.join(reason for _, _, reason in causes)}.")
    if len(reasons) > EXPLAINED:
        reasons[EXPLAINED:] = [f"The rules cover {len(reasons) - EXPLAINED} more."]
    for remedy in list(chosen)[:-1]:
        chosen[remedy] -= chosen["float"]
    rules = [
        {"select": {"index": sorted(numbers)}, **_REMEDIES[remedy]}
        for remedy, numbers in chosen.items()
        if numbers
    ]
    return Advice([finding.original.number for finding in worst], reasons, rules)


def _causes(finding: OperatorError, least: float) -> Iterator[tuple[str, list[Operator], str]]:
    op, usage, precision = finding.op, finding.usage, precision_of(finding.op)
    # The constants of an operator without weights have the type of its activations.
    is_data = precision.weights is None and precision.activations is not None
    constants, activations = finding.constants or 0, finding.activations or 0
    if constants >= least and not is_data:
        can_widen = (
            precision.weights in (DType.INT2, DType.INT4) or precision.granularity == "tensor"
        )
        reason = f"its weights lose too much ({precision})"
        if not can_widen and constants > BEYOND_ROUNDING:
            reason = "its weights are further from the float model's than rounding explains"
        yield "weights" if can_widen else "float", [op], reason
    if activations + constants * is_data < least:
        return
    if precision.activations is None:
        yield "weight_only", [op], "its input loses too much when it is rounded at run time"
        return
    side = "output" if finding.tensor in op.outputs else "input"
    # A tensor is as narrow as the narrowest operator at either end wants it.
    ops = [op, *(r for r in final_readers(op) if precision_of(r).activations and side == "output")]
    if usage and usage.suffers_from_clipping:
        low, high = usage.form.span
        reason = (
            f"its {side} is clipped to [{low:.3g}, {high:.3g}] but spans [{usage.least:.3g}, "
            f"{usage.greatest:.3g}] (a wider range, or calibration on such samples, also helps)"
        )
        yield "float", ops, reason
        return
    has_room = usage is None or usage.share > 2**-10
    can_widen = precision.activations.bits < 16 and bool(spec_of(op).int16) and has_room
    reason = f"{precision.activations} is too coarse for its {side}"
    if finding.blames_constants and is_data:
        reason = f"{precision.activations} is too coarse for its constant"
    elif usage and usage.share < 0.25:
        reason += f", which uses {100 * usage.share:.2g}% of its range"
    yield "int16" if can_widen else "float", ops, reason


def _numbers(op: Operator, model: Model) -> set[int]:
    """Of an operator, and of all that it calls."""
    found, waiting = set(), [op]
    while waiting:
        if (op := waiting.pop()).number not in found:
            found.add(op.number)
            callees = op.options.callees if op.options else []
            waiting += [inner for index in callees for inner in model.subgraphs[index].operators]
    return found


def _inline(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1 << 30)[1:-2]
