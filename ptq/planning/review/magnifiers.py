"""Keeps every mode from rounding a front end, whose errors a root, a LOG or a sine magnifies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ptq.analysis.front_ends import PERIODIC, FrontEnd, front_ends
from ptq.graph import DType, Model, Operator
from ptq.ops import Mode, weights_of
from ptq.ops.weights import multiplications
from ptq.planning.ranges import Ranges
from ptq.planning.review.hazards import FEW_LEVELS, Hazard

RADIAN_LEVELS = {DType.INT8: 16, DType.INT16: 512}
"""With fewer steps to a radian, a sine is less exact than the type's other activations."""
_SMALL_SHARE = 1 / 3
"""A front end with more of the model's weights has them rounded, for the check to judge."""
_NETWORK_SHARE = 1 / 5
"""A network with more of the weights or of the work is the model itself, and no front end."""


def front_end_hazards(model: Model, ranges: Ranges) -> Iterator[Hazard]:
    """One for each front end with layers, unless measured ranges show that it is harmless."""
    found = [each for each in front_ends(model) if any(map(weights_of, each.ops))]
    found = [each for each in found if not _is_harmless(each, ranges)]
    if any(each.is_network for each in found):
        shares = (_share(found, model, cost) for cost in (_weights, _multiplications))
        if max(shares) > _NETWORK_SHARE:
            found = [each for each in found if not each.is_network]
    modes: list[Mode] = ["static", "dynamic"]
    modes += ["weight_only"] if found and _share(found, model, _weights) <= _SMALL_SHARE else []
    for last, _, ops, _ in found:
        reason = f"it lies ahead of #{last.number} {last.kind}, which would magnify any rounding"
        yield Hazard(ops, reason, modes=modes)


def _is_harmless(front_end: FrontEnd, ranges: Ranges) -> bool:
    last, tensor = front_end.last, front_end.tensor
    if (seen := ranges.of(tensor)) is None:
        return False
    if last.kind in PERIODIC:
        return ranges.levels(1, tensor, DType.INT8) >= RADIAN_LEVELS[DType.INT8]
    return ranges.levels(max(seen.low, -seen.high, 0), tensor, DType.INT8) >= FEW_LEVELS


def _share(found: list[FrontEnd], model: Model, cost: Callable[[Iterable[Operator]], int]) -> float:
    return cost({op for each in found for op in each.ops}) / cost(model.operators)


def _multiplications(ops: Iterable[Operator]) -> int:
    return max(1, sum(map(multiplications, ops)))


def _weights(ops: Iterable[Operator]) -> int:
    return sum({w.tensor.buffer: w.tensor.size for op in ops for w in weights_of(op)}.values())
