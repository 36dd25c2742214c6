"""Revises the choices for what the graph and the statistics show, and enforces `strict`."""

from collections.abc import Collection, Iterable

from ptq.errors import RecipeError, listing
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Precision, data_tensors
from ptq.planning.choices import Choice, Chooser
from ptq.planning.hazards import Hazard, widened
from ptq.planning.precisions import candidates
from ptq.planning.ranges import Ranges
from ptq.planning.ties import Ties
from ptq.targets import Target

_UNROUNDED = ("weight_only", "float")


def avoid(
    hazards: Iterable[Hazard],
    choices: dict[Operator, Choice],
    chooser: Chooser,
    narrow_outputs: Collection[Tensor],
) -> list[str]:
    """Moves operators out of harm's way. Returns a warning for each that has to stay."""
    warnings: dict[str, str] = {}
    for hazard in hazards:
        members = [choices[op] for op in hazard.ops if op in choices and choices[op].is_static]
        if hazard.is_fatal:
            for choice in members:
                chooser.settle(choice, hazard.reason)
            continue
        if hazard.widens:
            members = [choice for choice in members if not _widen(choice, hazard, chooser)]
        ways = {choice: _way_out(choice, chooser) for choice in members}
        forced = {
            choice: why
            for choice, way in ways.items()
            if (why := _forced_by(choice, hazard, way, narrow_outputs))
        }
        for choice, why in forced.items():
            warnings.setdefault(
                hazard.reason, f"{choice.op} stays in integers: {hazard.reason}; {why}"
            )
        for choice, way in ways.items():
            if way and choice not in forced and not (forced and hazard.is_indivisible):
                choice.got, choice.reasons = way, [hazard.reason]
    return list(warnings.values())


def _widen(choice: Choice, hazard: Hazard, chooser: Chooser) -> bool:
    """Whether the operator has int16 afterwards."""
    if choice.got.activations is DType.INT16:
        return True
    way = next((each for each in widened(choice) if chooser.against(choice, each) is None), None)
    if way is None or (choice.settings.is_pinned and not hazard.ignores_rules):
        return False
    choice.got, choice.reasons = way, [hazard.reason]
    return True


def _way_out(choice: Choice, chooser: Chooser) -> Precision | None:
    """Float compute, with narrow weights if it can. Without float, a layer takes int16."""
    ways = [each for each in candidates(choice.asked, choice.weights) if each.mode in _UNROUNDED]
    if choice.is_layer and choice.got.activations is DType.INT8:
        ways.append(choice.got._replace(activations=DType.INT16))
    return next((each for each in ways if chooser.against(choice, each) is None), None)


def _forced_by(
    choice: Choice, hazard: Hazard, way: Precision | None, narrow_outputs: Collection[Tensor]
) -> str | None:
    if choice.settings.is_pinned and not hazard.ignores_rules:
        return "a rule asks for this, so change that rule to avoid it"
    if any(tensor in narrow_outputs for tensor in choice.op.outputs):
        return "the 8-bit output asks for this, so use float32 outputs to avoid it"
    return None if way else "the target has no way around this"


def leave_unfilled(choices: Iterable[Choice], chooser: Chooser, ranges: Ranges) -> list[str]:
    """Takes out of static mode what has a tensor that was empty in all samples, and warns of it."""

    def is_unfilled(tensor: Tensor) -> bool:
        can_hold_values = not tensor.is_constant and 0 not in tensor.open_shape
        seen = ranges.of(tensor) if can_hold_values else None
        return seen is not None and seen.low > seen.high

    unfilled: list[Tensor] = []
    for choice in choices:
        if choice.is_static and (own := list(filter(is_unfilled, data_tensors(choice.op)))):
            chooser.settle(choice, "one of its tensors was empty in every sample")
            unfilled += own
    return [
        f"{tensor} was empty in every sample, so the operators around it keep float activations; "
        "add samples that fill it"
        for tensor in unfilled[:1]
    ]


def unite_variables(choices: dict[Operator, Choice], chooser: Chooser, ties: Ties) -> None:
    groups = {key: [op for op in ops if op in choices] for key, ops in ties.variables.items()}
    for group in groups.values():
        if groups.get(None) or len({choices[op].got for op in group}) > 1:
            for choice in (choices[op] for op in group if choices[op].is_static):
                chooser.settle(choice, "another access to its variable stays float")


def enforce(choices: Iterable[Choice], strict: bool, target: Target) -> None:
    failed = [c for c in choices if not c.runs or (strict and not _is_met(c))]
    if failed:
        heading = (
            "the recipe is strict, and these operators cannot have what their rules ask; "
            "give them rules of their own, or drop `strict`"
            if all(choice.runs for choice in failed)
            else f"these operators cannot run on {target.name}; change the recipe or the target"
        )
        problems = (f"{c.op} ({c.asked}): {'; '.join(c.reasons)}" for c in failed)
        raise RecipeError(listing(heading, problems))


def _is_met(choice: Choice) -> bool:
    """Whether it has what its rule asks. A lookup only copies rows, in the table's one form."""
    if choice.is_static and any(weights.is_lookup for weights in choice.weights):
        return choice.got.weights is choice.asked.weights
    return choice.got == choice.asked
