"""What can be chosen: the operators in units, and the precisions that the target offers each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ptq.graph import DType, Model, Operator, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import (
    FLOAT_PRECISION,
    Precision,
    Scale,
    data_tensors,
    spec_of,
)
from ptq.pipeline import Pipeline
from ptq.planning.algorithm import Config, algorithm_of
from ptq.planning.cache import Cache
from ptq.planning.choices import Choice
from ptq.planning.job import Job
from ptq.planning.precisions import asked_of
from ptq.planning.storage import store_tables_once
from ptq.planning.ties import Ties, UnionFind
from ptq.recipe import LoadedRecipe, Settings, match_rules
from ptq.recipe.schema import Rule
from ptq.tuning.start import Start, with_rules

Option = tuple[Choice, ...]
"""One for each operator of a unit."""
Selection = tuple[int, ...]
"""The number of an option for each unit."""


@dataclass(frozen=True, eq=False)
class Unit:
    """Operators that must be decided together, as they share weights, a variable or a number."""

    options: list[Option]
    """The first is that of the starting recipe, and the last the widest."""

    @property
    def ops(self) -> list[Operator]:
        return [choice.op for choice in self.options[0]]


class Space:
    def __init__(
        self,
        source: Cache,
        start: Start,
        fixed: set[int],
        allows: Callable[[Precision, Precision], bool] = lambda old, new: True,
    ) -> None:
        """Operators with the `fixed` numbers have no choice; others what `allows` lets them."""
        self.job, self._start = Job.checked(start.recipe, source.model), start
        self.pipeline = Pipeline(source, self.job)
        self.pipeline.calibrate()
        self.pipeline.review()
        self.model, in_float = self.pipeline.model, self.pipeline.float_layers
        first = {
            op: choice
            for op, choice in self.pipeline.choices.items()
            # What crosses into a subgraph follows the operators around it.
            if op not in in_float and (choice.weights or op.kind not in CALLS)
        }
        self._settings = cache(self._after_rule)
        # What a pass adds bears the number of the operator that it serves, and follows its rule.
        kinds = {op.number: op.kind for op in source.model.operators}
        by_rank = sorted(
            first, key=lambda op: (bool(first[op].weights), op.kind == kinds[op.number])
        )
        self._served = {op.number: op for op in by_rank}
        self.units = []
        for ops in _groups(first, self.model):
            starting = tuple(first[op] for op in ops)
            options = {precisions(starting): starting}
            for level in () if fixed.intersection(op.number for op in ops) else _levels(start):
                option = self._option(starting, level)
                if option and all(map(allows, precisions(starting), precisions(option))):
                    options.setdefault(precisions(option), option)
            self.units.append(Unit(list(options.values())))

    def changes(self, selection: Selection) -> dict[Choice, Precision]:
        """For the starting choice of each operator that a rule has to change, what it gets."""
        return {
            old: new.got
            for unit, number in zip(self.units, selection, strict=True)
            for old, new in zip(unit.options[0], unit.options[number], strict=True)
            if new.got != old.got and self._served[old.op.number] is old.op
        }

    def _option(self, starting: Option, level: Precision) -> Option | None:
        chooser, option = self.pipeline.chooser, []
        for old in starting:
            if (settings := self._settings(old.settings, level)) is None:
                return None
            new = Choice(old.op, settings, old.weights, asked_of(old.op, settings, old.weights))
            chooser.settle(new)
            # A rule of its own would pin an operator that left static mode for a reason.
            if old.asked.mode == "static" and not old.is_static and new.is_static:
                if self._served[old.op.number] is old.op:
                    return None
                new = old
            elif not new.runs or new.is_kept or (self.job.recipe.strict and new.got != new.asked):
                return None
            else:  # As the rule that will be written for it has them.
                new = replace(new, settings=self._settings(old.settings, new.got) or settings)
            option.append(new)
        store_tables_once(option, chooser)
        return tuple(option)

    def _after_rule(self, old: Settings, precision: Precision) -> Settings | None:
        """None if the algorithm refuses them."""
        new = old.after(Rule.model_validate(self._start.rule(old, precision)), "")
        config = Config(new.mode, new.weights, new.activations if new.mode == "static" else None)
        return None if new.mode != "float" and algorithm_of(new).refusal(config) else new


def precisions(option: Option) -> tuple[Precision, ...]:
    return tuple(choice.got for choice in option)


def activations(op: Operator) -> list[Tensor]:
    """The float tensors that a static operator reads or writes as integers."""
    return [tensor for tensor in data_tensors(op) if not tensor.is_constant]


def origin(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a mere rearrangement. Rounding both adds noise only once."""
    while (op := tensor.producer) and spec_of(op).scale is Scale.SAME and not spec_of(op).mixes:
        source, *others = activations(op)
        if others != [tensor] or source.size != tensor.size or spec_of(op).keeps:
            break
        tensor = source
    return tensor


def selected_numbers(recipe: LoadedRecipe, model: Model, since: int = 0) -> set[int]:
    """The operators that rules with `select` cover, from the rule at `since` on."""
    marks = [{"select": r.select, "mode": "float"} for r in recipe.rules[since:] if r.select]
    settings = match_rules(with_rules(recipe, marks), model).settings
    return {op.number for op in settings if settings[op].is_pinned}


def _levels(start: Start) -> Iterator[Precision]:
    """From narrow to wide."""
    mode = start.general.mode
    for weights in (DType.INT2, DType.INT4, DType.INT8)[start.general.weights.dtype != "int2" :]:
        if mode in ("static", "float"):
            yield Precision("static", weights, activations=DType.INT8)
            yield Precision("static", weights, activations=DType.INT16)
        if mode != "weight_only":
            yield Precision("dynamic", weights)
        yield Precision("weight_only", weights)
    yield Precision("weight_only", DType.FLOAT16)
    yield FLOAT_PRECISION


def _groups(choices: dict[Operator, Choice], model: Model) -> Sequence[list[Operator]]:
    tied = UnionFind[Hashable]((op, op.number) for op in choices)
    for op, choice in choices.items():
        for weights in choice.weights:
            tied.unite(op, weights.tensor.buffer)
    for accesses in Ties(model).variables.values():
        for op in accesses:
            tied.unite(accesses[0], op)
    return tied.groups(choices)
