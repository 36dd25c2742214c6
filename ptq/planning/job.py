"""Checks a recipe against a model and a target, and lists all its errors at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ptq.errors import RecipeError, listing
from ptq.graph import DType, Model, Operator
from ptq.graph.states import feedback_problems
from ptq.ops import Precision
from ptq.ops.limits import Status
from ptq.planning.algorithm import Config, algorithm_name, algorithm_of
from ptq.planning.precisions import asked_of, candidates, float_weights, unquantizable
from ptq.recipe import LoadedRecipe, Matches, Settings, match_rules
from ptq.targets import Target, load_target

_HEADING = "the recipe has errors"


@dataclass(frozen=True)
class Job:
    """A recipe that was checked against a model and a target."""

    recipe: LoadedRecipe
    target: Target
    inputs: DType
    outputs: DType
    settings: dict[Operator, Settings]
    warnings: tuple[str, ...] = ()
    wants_integers: bool = False
    """The result should hold no float at all, even where float would be faster or more exact."""

    @classmethod
    def checked(cls, recipe: LoadedRecipe, model: Model) -> Job:
        matches = match_rules(recipe, model)
        problems = [*recipe.problems, *matches.problems, *_refusals(matches)]
        problems += feedback_problems(model, recipe.state)
        try:
            target = load_target(recipe.target)
        except RecipeError as error:
            raise RecipeError(listing(_HEADING, [*problems, f"target: {error}"])) from None
        for dtype in {recipe.io.inputs, recipe.io.outputs} - {None, *target.io}:
            problems.append(f"io: {target.name} allows {', '.join(target.io)}, not {dtype}")
        if problems:
            raise RecipeError(listing(_HEADING, problems))
        static = [s.activations.dtype for s in matches.settings.values() if s.mode == "static"]
        inputs = recipe.io.inputs or target.default_io(static[:1])
        outputs = recipe.io.outputs or target.default_io(static[-1:])
        warnings = tuple(dict.fromkeys([*recipe.warnings, *matches.warnings]))
        ends = DType(inputs), DType(outputs)
        wants_integers = bool(static) and (
            recipe.strict
            or target.cannot_dequantize(DType(static[0])) is not None
            or (target.microcontroller and not _has_float_end(model, *ends))
        )
        return cls(recipe, target, *ends, matches.settings, warnings, wants_integers)

    def settings_in(self, prepared: Model) -> dict[Operator, Settings]:
        """Rules speak of the user's model. What `prepare` adds follows the operator it serves."""
        return {op: self._by_number[op.number] for op in prepared.operators}

    def asked(self, op: Operator) -> Precision:
        return asked_of(op, self._by_number[op.number], float_weights(op))

    def is_named(self, op: Operator) -> bool:
        return self._by_number[op.number].is_named

    def runs_as_asked(self, op: Operator) -> bool:
        return any(self.target.check(op, each).runs for each in self._nearest(op))

    def status(self, op: Operator) -> Status:
        if not any(tensor.is_float for tensor in op.operands + op.outputs):
            return self.target.check(op).status
        weights = float_weights(op)
        made = (
            p for p in self._nearest(op) if p.mode == "float" or not unquantizable(op, weights, p)
        )
        statuses = (self.target.check(op, each).status for each in made)
        return next((each for each in statuses if each is not Status.REFUSED), Status.REFUSED)

    def _nearest(self, op: Operator) -> Iterator[Precision]:
        """The precisions in the mode and with the activations that the rules ask."""
        asked = self.asked(op)
        for each in candidates(asked, float_weights(op)):
            if (each.mode, each.activations) == (asked.mode, asked.activations):
                yield from self.target.with_stand_ins([each])

    @cached_property
    def _by_number(self) -> dict[int, Settings]:
        return {op.number: settings for op, settings in self.settings.items()}


def _has_float_end(model: Model, inputs: DType, outputs: DType) -> bool:
    return any(
        tensor.is_float and not dtype.is_integer
        for entry in model.entries
        for side, dtype in ((entry.inputs, inputs), (entry.outputs, outputs))
        for tensor in side.values()
    )


def _refusals(matches: Matches) -> Iterator[str]:
    """What a recipe asks of algorithms that cannot do it."""
    for demand in matches.demands:
        settings = demand.settings
        if settings.mode == "float" and not demand.activations:
            continue
        has_activations = demand.activations or settings.mode == "static"
        activations = settings.activations if has_activations else None
        config = Config(settings.mode, settings.weights, activations, demand.weightless)
        if why := algorithm_of(settings).refusal(config):
            yield f"{demand.label}: {algorithm_name(settings)}: {why}"
