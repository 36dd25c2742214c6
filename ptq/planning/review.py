"""Revises the choices for what the graph and the statistics show, and enforces `strict`."""

from collections.abc import Collection, Iterable

from ptq.errors import RecipeError, listing
from ptq.graph import DType, Operator, Tensor
from ptq.ops import FLOAT_PRECISION, Precision
from ptq.planning.choices import Choice, Chooser
from ptq.planning.hazards import Hazard
from ptq.planning.ties import Ties
from ptq.targets import Target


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
        forced = {
            choice: why
            for choice in ([] if hazard.is_fatal else members)
            if (why := hazard.remedy or _forced_by(choice, hazard, chooser, narrow_outputs))
        }
        for choice, why in forced.items():
            warnings.setdefault(
                hazard.reason, f"{choice.op} stays in integers: {hazard.reason}; {why}"
            )
        for choice in members:
            if choice in forced or (forced and hazard.is_indivisible):
                continue
            if choice.is_layer and not hazard.is_fatal:
                choice.got = _way_out(choice)
                choice.reasons.append(hazard.reason)
            else:
                chooser.settle(choice, hazard.reason)
    return list(warnings.values())


def _way_out(choice: Choice) -> Precision:
    return choice.got._replace(activations=DType.INT16) if choice.is_layer else FLOAT_PRECISION


def _forced_by(
    choice: Choice, hazard: Hazard, chooser: Chooser, narrow_outputs: Collection[Tensor]
) -> str | None:
    if choice.settings.is_pinned and not hazard.ignores_rules:
        return "a rule asks for this, so change that rule to avoid it"
    if any(tensor in narrow_outputs for tensor in choice.op.outputs):
        return "the 8-bit output asks for this, so use float32 outputs to avoid it"
    if _way_out(choice) == choice.got or chooser.against(choice, _way_out(choice)):
        return "the target has no way around this"
    return None


def unite_variables(choices: dict[Operator, Choice], chooser: Chooser, ties: Ties) -> None:
    groups = {key: [op for op in ops if op in choices] for key, ops in ties.variables.items()}
    for group in groups.values():
        if groups.get(None) or len({choices[op].got for op in group}) > 1:
            for choice in (choices[op] for op in group if choices[op].is_static):
                chooser.settle(choice, "another access to its variable stays float")


def enforce(choices: Iterable[Choice], strict: bool, target: Target) -> None:
    failed = [c for c in choices if not c.runs or (strict and c.got != c.asked)]
    if failed:
        heading = (
            "the recipe is strict, and these operators cannot have what their rules ask; "
            "give them rules of their own, or drop `strict`"
            if all(choice.runs for choice in failed)
            else f"these operators cannot run on {target.name}; change the recipe or the target"
        )
        problems = (f"{c.op} ({c.asked}): {'; '.join(c.reasons)}" for c in failed)
        raise RecipeError(listing(heading, problems))
