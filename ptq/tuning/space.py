"""The search space: the precisions that a target offers each operator.

`widenings` gives coarse steps instead, to repair a bundle, or a model that a search could not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache

from ptq.analysis.aliases import Aliases, UnionFind
from ptq.analysis.roles import LayerRole, find_roles
from ptq.graph import DType, Model, Operator, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import FLOAT_PRECISION, Granularity, Precision, Scale, data_tensors, spec_of
from ptq.pipeline import Pipeline
from ptq.planning.algorithm import Config, algorithm_of
from ptq.planning.choose import Choice, store_tables_once
from ptq.planning.job import Cache, Job, asked_of
from ptq.recipe.loading import LoadedRecipe
from ptq.recipe.matching import Settings, match_rules
from ptq.recipe.schema import Rule
from ptq.reports.quantization import Repair
from ptq.tuning.start import Changes, Start

Option = tuple[Choice, ...]
"""One way to quantize a unit: a choice for each of its operators."""
Selection = tuple[int, ...]
"""The number of an option for each unit."""

_BLOCK = 32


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
        *,
        is_dry: bool = False,
        per_channel: bool = False,
        job: Job | None = None,
        levels: Sequence[Precision] = (),
    ) -> None:
        """Operators with the `fixed` numbers keep their precision; `allows` filters other changes.

        A dry space is made without calibration. With `per_channel`, options ask for a scale for
        each channel; otherwise they keep the granularity of the starting recipe. A model in a
        bundle has its own `job`, and its own `levels` to ask for.
        """
        self.job, self.start = job or Job.checked(start.recipe, source.model), start
        self.pipeline = Pipeline(source, self.job).prepare()
        if not is_dry:
            self.pipeline.calibrate()
        self.pipeline.review()
        self.model, in_float = self.pipeline.model, self.pipeline.float_layers
        first = {
            op: choice
            for op, choice in self.pipeline.choices.items()
            # Values at a subgraph boundary take their type from the operators around it.
            if op not in in_float and (choice.weights or op.kind not in CALLS)
        }
        self._settings = cache(self._after_rule)
        # Operators that a pass adds share the number, and so the rule, of the one they come from.
        kinds = {op.number: op.kind for op in source.model.operators}
        by_rank = sorted(
            first, key=lambda op: (bool(first[op].weights), op.kind == kinds[op.number])
        )
        self._main_ops = set({op.number: op for op in by_rank}.values())
        levels = levels or list(_levels(start, "channel" if per_channel else None))
        self.units = []
        for ops in _groups(first, self.model):
            starting = tuple(first[op] for op in ops)
            options = {precisions(starting): starting}
            for level in () if fixed.intersection(op.number for op in ops) else levels:
                option = self._option(starting, level)
                if option and all(map(allows, precisions(starting), precisions(option))):
                    options.setdefault(precisions(option), option)
            self.units.append(Unit(list(options.values())))

    def joined(self, *others: Space) -> Space:
        """A space that also has the units of other models in the same file."""
        space = copy(self)
        space.units = [unit for each in (self, *others) for unit in each.units]
        space._main_ops = self._main_ops.union(*(each._main_ops for each in others))
        return space

    @property
    def unchanged(self) -> Selection:
        return (0,) * len(self.units)

    @property
    def widest(self) -> Selection:
        return tuple(len(unit.options) - 1 for unit in self.units)

    def changes(self, selection: Selection) -> Changes:
        """The new precision of each operator that needs a rule."""
        return {
            old: new.got
            for unit, number in zip(self.units, selection, strict=True)
            for old, new in zip(unit.options[0], unit.options[number], strict=True)
            if new.got != old.got and old.op in self._main_ops
        }

    def pinned_changes(self, selection: Selection) -> Changes:
        """The changes and, if there are any, the operators that could change as a side effect.

        A pass that keeps some in float may find nothing to do on other samples. Layers that got
        int8 weights for speed may no longer be worth it, beside the changed ones.
        """
        changes, choices = self.changes(selection), self.pipeline.choices
        kept = (choices[op] for op in self.pipeline.kept_float if op in self._main_ops)
        pins = {c: c.got for c in kept if c.asked.mode == "static" and c.got == FLOAT_PRECISION}
        pins |= {c: c.got for c in choices.values() if c.is_widened and c.op in self._main_ops}
        return {**pins, **changes} if changes else {}

    def _option(self, starting: Option, level: Precision) -> Option | None:
        """What the unit gets when it asks for `level`, or None if that is not possible."""
        chooser, option = self.pipeline.chooser, []
        for old in starting:
            if (settings := self._settings(old.settings, level)) is None:
                return None
            new = Choice(old.op, settings, old.weights, asked_of(old.op, settings, old.weights))
            chooser.settle(new)
            # A rule would force static mode on an operator that the review took out of it.
            if old.asked.mode == "static" and not old.is_static and new.is_static:
                if old.op in self._main_ops:
                    return None
                new = old
            elif (
                not new.runs
                or new.is_prequantized
                or (self.job.recipe.strict and new.got != new.asked)
            ):
                return None
            else:  # Take the settings of the rule that will be written for it.
                new = replace(new, settings=self._settings(old.settings, new.got) or settings)
            option.append(new)
        store_tables_once(option, chooser)
        return tuple(option)

    def _after_rule(self, old: Settings, precision: Precision) -> Settings | None:
        """The settings after a rule for the precision, or None if the algorithm refuses them."""
        new = old.after(Rule.model_validate(self.start.rule(old, precision)), "")
        config = Config(new.mode, new.weights, new.activations if new.mode == "static" else None)
        return None if new.mode != "float" and algorithm_of(new).refusal(config) else new


def precisions(option: Option) -> tuple[Precision, ...]:
    return tuple(choice.got for choice in option)


def weight_bits(precision: Precision) -> int:
    return (precision.weights or DType.FLOAT32).bits


def activation_bits(precision: Precision) -> int:
    """A dynamic kernel counts as 9: it rounds to 8 bits, but with a fresh scale on each call."""
    return 9 if precision.mode == "dynamic" else (precision.activations or DType.FLOAT32).bits


def is_as_wide(new: Precision, old: Precision) -> bool:
    """Whether neither the weights nor the activations lose bits."""
    return weight_bits(new) >= weight_bits(old) and activation_bits(new) >= activation_bits(old)


def has_narrow_weights(option: Sequence[Choice]) -> bool:
    return any(weight_bits(choice.got) < 8 for choice in option)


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
    """The numbers of the operators that rules with `select` cover, from rule `since` on."""
    marks = [{"select": r.select, "mode": "float"} for r in recipe.rules[since:] if r.select]
    rules = tuple(map(Rule.model_validate, marks))
    marking = recipe.model_copy(update={"rules": rules, "rule_labels": ("tuning",) * len(rules)})
    settings = match_rules(marking, model).settings
    return {op.number for op in settings if settings[op].is_pinned}


def _levels(start: Start, granularity: Granularity | None) -> Iterator[Precision]:
    """The precisions to ask the target for, from narrow to wide."""
    mode = start.general.mode
    int2 = [DType.INT2] if start.general.weights.dtype == "int2" else []
    for weights in (*int2, DType.INT4, DType.INT8):
        if mode in ("static", "float"):
            yield Precision("static", weights, granularity, DType.INT8)
            yield Precision("static", weights, granularity, DType.INT16)
        if mode != "weight_only":
            yield Precision("dynamic", weights, granularity)
        yield Precision("weight_only", weights, granularity)
    yield Precision("weight_only", DType.FLOAT16)
    yield FLOAT_PRECISION


def _groups(choices: dict[Operator, Choice], model: Model) -> Sequence[list[Operator]]:
    units = UnionFind[Hashable]((op, op.number) for op in choices)
    for op, choice in choices.items():
        for weights in choice.weights:
            units.unite(op, weights.tensor.buffer)
    for accesses in Aliases(model).variables.values():
        for op in accesses:
            units.unite(accesses[0], op)
    return units.groups(choices)


def _float_activations(old: Precision, _role: LayerRole | None) -> Precision:
    if old.mode != "static":
        return old
    return old._replace(mode="dynamic", activations=None) if old.weights else FLOAT_PRECISION


def _blocks(old: Precision, _role: LayerRole | None) -> Precision:
    is_coarse = old.weights is DType.INT2 or (
        weight_bits(old) < 8 and isinstance(old.granularity, str)
    )
    return Precision("dynamic", DType.INT4, _BLOCK) if is_coarse else old


def _int8_vocabulary(old: Precision, role: LayerRole | None) -> Precision:
    return _int8(old, role) if role in ("embedding", "head") else old


def _int8(old: Precision, _role: LayerRole | None) -> Precision:
    is_coarse = weight_bits(old) < 8 or old.granularity == "tensor"
    return old._replace(weights=DType.INT8, granularity="channel") if is_coarse else old


def _float16(old: Precision, _role: LayerRole | None) -> Precision:
    return Precision("weight_only", DType.FLOAT16) if weight_bits(old) < 16 else old


_STEPS: dict[str, Callable[[Precision, LayerRole | None], Precision]] = {
    "one scale for each activation loses too much": _float_activations,
    "its weights lose too much without a scale for each block": _blocks,
    "the vocabulary loses too much in fewer than 8 bits": _int8_vocabulary,
    "its weights lose too much in fewer than 8 bits": _int8,
    "its weights, or its inputs, lose too much in 8 bits": _float16,
}
"""Keyed by the reason that the summary gives. Each step builds on those before it."""
_LAST_STEP = {"nothing narrower passes the check": lambda _old, _role: FLOAT_PRECISION}


def widenings(
    model: Model, job: Job, choices: Collection[Choice], *, to_float: bool = False
) -> Iterator[tuple[Changes, list[Repair]]]:
    """Yields ever wider changes, each with its records. With `to_float`, the last is all float."""
    fixed = selected_numbers(job.recipe, model, job.recipe.built_in_rules)
    roles = {op.number: role for op, role in find_roles(model).items()}
    # Operators that a pass adds share the number, and so the rule, of the one they come from.
    served = {c.op.number: c for c in sorted(choices, key=lambda choice: bool(choice.weights))}
    wanted = {choice: choice.asked for number, choice in served.items() if number not in fixed}
    reasons: dict[int, str] = {}
    for reason, widen in (_STEPS | _LAST_STEP if to_float else _STEPS).items():
        wider = {choice: widen(old, roles.get(choice.op.number)) for choice, old in wanted.items()}
        if changed := [choice.op.number for choice in wider if wider[choice] != wanted[choice]]:
            wanted, reasons = wider, reasons | dict.fromkeys(changed, reason)
            changes = {choice: new for choice, new in wanted.items() if new != choice.asked}
            yield changes, [Repair.of(c, new, reasons[c.op.number]) for c, new in changes.items()]
