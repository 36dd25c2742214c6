"""What can be chosen: the operators in units, and the precisions that the target offers each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ptq.errors import RecipeError
from ptq.graph import DType, Model, Operator, Tensor
from ptq.ops import FLOAT_PRECISION, Precision, data_inputs, data_outputs, weights_of
from ptq.pipeline import Pipeline
from ptq.planning.cache import Cache
from ptq.planning.choices import Choice
from ptq.planning.job import Job
from ptq.planning.ties import Ties
from ptq.recipe import LoadedRecipe, match_rules
from ptq.tuning.start import Changes, Start, with_rules

Option = tuple[Precision, ...]
"""One for each operator of a unit."""
Selection = tuple[int, ...]
"""The number of an option for each unit."""


@dataclass(frozen=True, eq=False)
class Unit:
    """Operators that must be decided together, as they share weights, a variable or a number."""

    ops: list[Operator]
    options: list[Option]
    """The first is that of the starting recipe."""


class Space:
    def __init__(self, bench: Cache, start: Start) -> None:
        self.job = Job.checked(start.recipe, bench.model)
        pipeline = Pipeline(bench, self.job)
        pipeline.calibrate()
        pipeline.review()
        self.model, first = pipeline.model, pipeline.choices
        fixed = _selected_numbers(start.recipe, bench.model)
        # What `prepare` adds bears the number of the operator that it serves, and follows its rule.
        kinds = {op.number: op.kind for op in bench.model.operators}
        served = {op.number for op in first if op.kind == kinds[op.number]}
        self._added = {op for op in first if op.number in served and op.kind != kinds[op.number]}
        plans = [plan for level in _levels(start) if (plan := _plan(bench, start.uniform(level)))]
        self.units = []
        for ops in _groups(list(first), self.model):
            options = [tuple(first[op].got for op in ops)]
            if not any(op.number in fixed for op in ops):
                options += [
                    tuple(plan[op].got for op in ops)
                    for plan in plans
                    if all(_is_open(first[op], plan[op], start.recipe.strict) for op in ops)
                ]
            self.units.append(Unit(ops, list(dict.fromkeys(options))))

    def changes(self, selection: Selection) -> Changes:
        return {
            op: precision
            for unit, number in zip(self.units, selection, strict=True)
            for op, precision, first in zip(
                unit.ops, unit.options[number], unit.options[0], strict=True
            )
            if precision != first and op not in self._added
        }


def activations(op: Operator) -> list[Tensor]:
    """The float tensors that a static operator reads or writes as integers."""
    tensors = [*data_inputs(op).values(), *data_outputs(op)]
    return [tensor for tensor in tensors if not tensor.is_constant]


def _levels(start: Start) -> Iterator[Precision]:
    mode = start.general.mode
    for weights in (DType.INT8, DType.INT4):
        if mode in ("static", "float"):
            yield Precision("static", weights, activations=DType.INT8)
            yield Precision("static", weights, activations=DType.INT16)
        yield Precision("dynamic" if mode == "dynamic" else "weight_only", weights)
    yield FLOAT_PRECISION


def _plan(bench: Cache, recipe: LoadedRecipe) -> dict[Operator, Choice] | None:
    """What each operator gets, or None if the recipe's algorithm refuses this precision."""
    try:
        pipeline = Pipeline(bench, Job.checked(recipe, bench.model))
    except RecipeError:
        return None
    with suppress(RecipeError):  # The operators that do run are still of use.
        pipeline.review()
    return pipeline.choices


def _is_open(first: Choice, other: Choice, strict: bool) -> bool:
    # A rule of its own would pin an operator that was taken out of static mode for a reason.
    was_taken_out = first.asked.mode == "static" and not first.is_static
    is_refused = not other.runs or (strict and other.got != other.asked)
    return not (is_refused or other.is_kept or (was_taken_out and other.is_static))


def _selected_numbers(recipe: LoadedRecipe, model: Model) -> set[int]:
    marks = [{"select": rule.select, "mode": "float"} for rule in recipe.rules if rule.select]
    settings = match_rules(with_rules(recipe, marks), model).settings
    return {op.number for op in settings if settings[op].is_pinned}


def _groups(ops: Sequence[Operator], model: Model) -> list[list[Operator]]:
    ties = {k: [op for op in v if op in ops] for k, v in Ties(model).variables.items()}
    for op in ops:
        ties.setdefault(op.number, []).append(op)
        for weights in weights_of(op):
            ties.setdefault(weights.tensor.buffer, []).append(op)
    groups = {op: frozenset([op]) for op in ops}
    for tied in ties.values():
        joined = frozenset[Operator]().union(*(groups[op] for op in tied))
        groups |= dict.fromkeys(joined, joined)
    members: dict[frozenset[Operator], list[Operator]] = {}
    for op in ops:
        members.setdefault(groups[op], []).append(op)
    return list(members.values())
