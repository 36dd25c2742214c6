"""Checks a recipe against a model and a target, and lists all its errors at once."""

from __future__ import annotations

from dataclasses import dataclass

from ptq.errors import RecipeError, listing
from ptq.graph import DType, Model, Operator
from ptq.planning.plugins import refusals
from ptq.recipe import LoadedRecipe, Settings, Target, load_target, match_rules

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

    @classmethod
    def checked(cls, recipe: LoadedRecipe, model: Model) -> Job:
        matches = match_rules(recipe, model)
        problems = [*recipe.problems, *matches.problems, *refusals(recipe, matches)]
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
        return cls(recipe, target, DType(inputs), DType(outputs), matches.settings, warnings)

    def settings_in(self, prepared: Model) -> dict[Operator, Settings]:
        """Rules speak of the user's model. What `prepare` adds follows the operator it serves."""
        by_number = {op.number: settings for op, settings in self.settings.items()}
        return {op: by_number[op.number] for op in prepared.operators}
