"""Revises the choices for hazards and slow kernels, in order, and enforces `strict`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from ptq.analysis.aliases import Aliases
from ptq.analysis.masks import find_masks
from ptq.errors import RecipeError, listing
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Precision, data_tensors, spec_of
from ptq.planning.choose import Choice, Chooser
from ptq.planning.io import ModelIO
from ptq.planning.job import Job, candidates
from ptq.planning.materialize import AlgorithmManager
from ptq.planning.ranges import Ranges
from ptq.planning.review.exactness import Exactness
from ptq.planning.review.hazards import (
    Hazard,
    Hazards,
    float_variables,
    read_in_float,
    state_hazards,
    widened,
)
from ptq.planning.review.magnifiers import front_end_hazards
from ptq.planning.review.normalizations import NormalizationHazards
from ptq.planning.review.saturation import saturate_masks
from ptq.planning.review.speed import avoid_slow_kernels
from ptq.planning.subgraphs import SubgraphBoundary, SubgraphCalls
from ptq.targets import Target

_UNROUNDED = ("weight_only", "float")
_BYTES = (DType.INT8, DType.UINT8)


@dataclass
class Reviewer:
    """Changes `choices` in place, and collects what the solver and the report need to know."""

    choices: dict[Operator, Choice]
    chooser: Chooser
    job: Job
    aliases: Aliases
    ranges: Ranges
    model_io: ModelIO
    masks: dict[Tensor, float] = field(default_factory=dict)
    boundaries: list[SubgraphBoundary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._calls = SubgraphCalls(self.choices, self.chooser, self.aliases, self.ranges)

    def after_calibration(self) -> None:
        """Takes out of static mode what no sample ran, or had a tensor that was always empty."""
        self.warnings += self._calls.leave_unreached()
        unfilled: list[Tensor] = []
        for op, choice in self.choices.items():
            if choice.is_static and (own := list(filter(self._is_unfilled, data_tensors(op)))):
                self.chooser.settle(choice, "one of its tensors was empty in every sample")
                unfilled += own
        if unfilled:
            self.warnings.append(
                f"{unfilled[0]} was empty in every sample, so the operators around it keep float "
                "activations; add samples that fill it"
            )

    def _is_unfilled(self, tensor: Tensor) -> bool:
        can_hold_values = not tensor.is_constant and 0 not in tensor.open_shape
        seen = self.ranges.of(tensor) if can_hold_values else None
        return seen is not None and seen.low > seen.high

    def review(self, keep_float: Sequence[Operator], prequantized: Collection[Tensor]) -> None:
        """Revises the choices. Passes name the operators to `keep_float`."""
        choices, job, aliases = self.choices, self.job, self.aliases
        outputs = {tensor for graph in aliases.model.subgraphs for tensor in graph.outputs}
        exactness = Exactness(
            choices, job.target, self.ranges, aliases, outputs, job.wants_integers
        )
        if not (job.wants_integers or job.recipe.strict):
            self.warnings += self._avoid(front_end_hazards(aliases.model, self.ranges))
        has_integers = self.model_io.inputs or any(choice.is_static for choice in choices.values())
        if has_integers:
            self._avoid_hazards(keep_float, exactness)
        avoid_slow_kernels(aliases.model, choices.values(), self.chooser, job)
        if has_integers:
            self._spare_floats(exactness, [*self.model_io.inputs, *prequantized])
        enforce(choices.values(), job.recipe.strict, job.target)

    def _avoid_hazards(self, keep_float: Sequence[Operator], exactness: Exactness) -> None:
        choices, job, aliases = self.choices, self.job, self.aliases
        reason = "it holds outliers that `prepare` took out of a layer"
        outliers = Hazard(keep_float, reason, ignores_rules=True, widens=job.wants_integers)
        reason = "it takes ids or counts to an output, and they must be exact"
        ids = Hazard(self.model_io.ids.found.before_outputs(), reason)
        self.warnings += self._avoid(chain([outliers], state_hazards(aliases), exactness, [ids]))
        if job.wants_integers:
            self.notes += saturate_masks(choices, self.ranges, exactness.outputs)
        else:
            normalizations = NormalizationHazards(choices, job.target, self.ranges)
            self._avoid([normalizations.patch_embeddings(), normalizations.unevened(keep_float)])
        self.masks = find_masks(aliases.model.operators, self.ranges)
        rest = Hazards(
            choices, job.target, self.ranges, self.masks, job.wants_integers, job.recipe.strict
        )
        self.warnings += self._avoid(chain(rest, () if job.wants_integers else exactness.offsets()))
        self.model_io.ids.claim_exact(exactness.compared)

    def _spare_floats(self, exactness: Exactness, rounded: Collection[Tensor]) -> None:
        """Keeps variables, moves and calls from rounding what a float operator reads."""
        choices, aliases, is_strict = self.choices, self.aliases, self.job.recipe.strict
        if not is_strict:
            self._avoid(float_variables(aliases, choices))
            self._avoid([exactness.idle_moves(rounded)])
        unite_variables(choices, self.chooser, aliases)
        if aliases.slots:
            exact = set() if is_strict else read_in_float(aliases, choices)
            exact.update(
                () if self.job.wants_integers or self.model_io.inputs else self._calls.uneven()
            )
            self.boundaries = self._calls.settle({*exact, *self.masks})

    def _avoid(self, hazards: Iterable[Hazard]) -> list[str]:
        """Gives the hazards' operators int16 or float. Returns warnings for those that stay."""
        choices, chooser = self.choices, self.chooser
        warnings: dict[str, str] = {}
        for hazard in hazards:
            members = [choices[op] for op in hazard.ops if op in choices]
            members = [c for c in members if c.got.mode in hazard.modes and not c.is_prequantized]
            if hazard.is_fatal:
                for choice in members:
                    chooser.settle(choice, hazard.reason)
                continue
            if hazard.widens:
                members = [choice for choice in members if not _widen(choice, hazard, chooser)]
            ways = {choice: _way_out(choice, hazard, chooser) for choice in members}
            forced = {
                choice: why
                for choice, way in ways.items()
                if (why := self._forced_by(choice, hazard, way))
            }
            for choice, why in forced.items():
                warnings.setdefault(
                    hazard.reason, f"{choice.op} stays in integers: {hazard.reason}; {why}"
                )
            for choice, way in ways.items():
                if way and choice not in forced and not (forced and hazard.is_indivisible):
                    choice.got, choice.reasons = way, [hazard.reason]
        return list(warnings.values())

    def _forced_by(self, choice: Choice, hazard: Hazard, way: Precision | None) -> str | None:
        """Why the operator has to stay in integers, if it does."""
        if choice.settings.is_pinned and not hazard.ignores_rules:
            return "a rule asks for this, so change that rule to avoid it"
        if any(self.model_io.outputs.get(t) in _BYTES for t in choice.op.outputs):
            return "the 8-bit output asks for this, so use float32 outputs to avoid it"
        return None if way else "the target has no way around this"


def _widen(choice: Choice, hazard: Hazard, chooser: Chooser) -> bool:
    """Gives the operator int16 if it can. Returns whether it has that now."""
    if choice.got.activations is DType.INT16:
        return True
    way = chooser.first_possible(choice, widened(choice))
    if way is None or (choice.settings.is_pinned and not hazard.ignores_rules):
        return False
    choice.got, choice.reasons = way, [hazard.reason]
    return True


def _way_out(choice: Choice, hazard: Hazard, chooser: Chooser) -> Precision | None:
    """A precision that computes in float, with narrow weights if it can; else int16 for a layer."""
    modes = (*_UNROUNDED, "dynamic") if hazard.spares_input else _UNROUNDED
    safe = {*modes}.difference(hazard.modes)
    ways = [each for each in candidates(choice.asked, choice.weights) if each.mode in safe]
    if choice.is_layer and choice.got.activations is DType.INT8:
        ways.append(choice.got._replace(activations=DType.INT16))
    return chooser.first_possible(choice, ways)


def leave_unmeasured(
    choices: Iterable[Choice], chooser: Chooser, manager: AlgorithmManager, ranges: Ranges
) -> None:
    """Takes a recurrent layer out of static mode if saved statistics lack its measures.

    Statistics that were made for int16, which has no such kernels, can then serve int8.
    """
    for choice in choices:
        if choice.is_static and spec_of(choice.op).recurrent:
            requests = manager.requests([choice], ranges.stated)
            if not all(each.is_optional or ranges.measurements.get(each) for each in requests):
                chooser.settle(choice, "the statistics lack its ranges; run `ptq calibrate` again")


def unite_variables(choices: dict[Operator, Choice], chooser: Chooser, aliases: Aliases) -> None:
    """Leaves all accesses to a variable in float, unless they have one precision."""
    groups = {key: [op for op in ops if op in choices] for key, ops in aliases.variables.items()}
    for group in groups.values():
        if groups.get(None) or len({choices[op].got for op in group}) > 1:
            for choice in (choices[op] for op in group if choices[op].is_static):
                chooser.settle(choice, "another access to its variable stays float")


def enforce(choices: Iterable[Choice], strict: bool, target: Target) -> None:
    """Raises if an operator cannot run, or does not get what a strict recipe asks."""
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
    if choice.is_static and choice.is_lookup:
        return choice.got.weights is choice.asked.weights
    return choice.got == choice.asked
