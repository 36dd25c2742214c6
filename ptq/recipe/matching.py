"""Which rules cover which operator, and what they add up to."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from ptq.analysis.roles import find_roles
from ptq.errors import suggestion
from ptq.graph import Model, Operator, Tensor
from ptq.ops import Mode, spec_of, weights_of
from ptq.recipe.loading import LoadedRecipe
from ptq.recipe.schema import ActivationSettings, Rule, Select, WeightSettings


@dataclass(frozen=True, eq=False)
class Settings:
    """What the rules ask of an operator. Operators under the same rules share one object."""

    mode: Mode = "float"
    weights: WeightSettings = field(default_factory=WeightSettings)
    activations: ActivationSettings = field(default_factory=ActivationSettings)
    algorithm: str | None = None
    is_pinned: bool = False
    """Whether a rule with `select` gave the operator its mode or its activations' type."""
    names_mode: bool = False
    label: str = ""
    """The file and the place of the last of these rules, for messages."""
    has_own_methods: bool = False
    """Whether a rule with `select` gave it an algorithm, or settings for activations."""
    has_own_weights: bool = False
    """Whether a rule with `select` gave its weights their type."""

    @property
    def is_named(self) -> bool:
        """Whether a rule singles it out, so that it is obeyed even where that is slow."""
        return self.is_pinned or self.has_own_methods

    def after(self, rule: Rule, label: str) -> "Settings":
        weights, activations = self.weights, self.activations
        if rule.weights:
            weights = weights.model_copy(update=rule.weights.given())
        if rule.activations:
            activations = activations.model_copy(update=rule.activations.given())
        mode = rule.mode or self.mode
        if not (names_mode := self.names_mode or rule.mode is not None):
            mode = "static" if rule.activations or mode == "static" else mode
            mode = "weight_only" if rule.weights and mode == "float" else mode
        sets_type = rule.mode or (rule.activations and "dtype" in rule.activations.given())
        sets_width = rule.weights and "dtype" in rule.weights.given()
        return Settings(
            mode=mode,
            weights=weights,
            activations=activations,
            algorithm=rule.algorithm or self.algorithm,
            is_pinned=rule.select is not None if sets_type else self.is_pinned,
            names_mode=names_mode,
            label=label,
            has_own_methods=self.has_own_methods
            or (rule.select is not None and bool(rule.activations or rule.algorithm)),
            has_own_weights=rule.select is not None if sets_width else self.has_own_weights,
        )


@dataclass(frozen=True)
class Demand:
    """Settings that a rule states explicitly, and that its algorithm therefore has to accept."""

    label: str
    settings: Settings
    activations: bool = False
    """The rule sets activations, though none of its operators is in static mode."""
    weightless: str | None = None
    """The rule sets weights for this operator type, which has none."""


@dataclass
class Matches:
    settings: dict[Operator, Settings]
    demands: list[Demand]
    problems: list[str]
    warnings: list[str] = field(default_factory=list)


def match_rules(recipe: LoadedRecipe, model: Model) -> Matches:
    operators = model.operators
    # Stand-ins let a rule be checked for the types that it names and this model lacks.
    named = {kind for rule in recipe.rules if rule.select for kind in rule.select.ops or ()}
    absent = [Operator(kind, [], []) for kind in sorted(named - {op.kind for op in operators})]
    found = Matches(dict.fromkeys(operators + absent, Settings()), [], [])
    for rule, label in zip(recipe.rules, recipe.rule_labels, strict=True):
        select = rule.select or Select()
        if problems := list(_unmatched(select, model)):
            said = found.problems if rule.must_match else found.warnings
            said += [f"{label}.select.{problem}" for problem in problems]
            continue
        selected = _with_role(select, model, _selected(select, operators, absent))
        after = cache(lambda settings, rule=rule, label=label: settings.after(rule, label))
        found.settings.update({op: after(found.settings[op]) for op in selected})
        found.demands += _demands(rule, label, {op: found.settings[op] for op in selected})
    for settings in dict.fromkeys(found.settings.values()):
        found.demands.append(Demand(settings.label, settings))
    for op in absent:
        del found.settings[op]
    names = _float_tensors(model) if recipe.ranges else {}
    for name in (name for name in recipe.ranges if name not in names):
        hint = suggestion(name, names)
        found.problems.append(f"ranges: no float tensor is named {name!r}; {hint}")
    return found


def can_match(select: Select, model: Model) -> bool:
    return not list(_unmatched(select, model))


def _with_role(select: Select, model: Model, ops: list[Operator]) -> list[Operator]:
    roles = find_roles(model) if select.role else {}
    return [op for op in ops if roles.get(op) in select.role] if select.role else ops


def _selected(
    select: Select, ops: list[Operator], absent: Sequence[Operator] = ()
) -> list[Operator]:
    count = _count(ops)
    if select.layer:
        layers = _layers(ops)
        wanted = {place + len(layers) * (place < 0) for place in select.layer}
        ops = [op for place, layer in enumerate(layers) if place in wanted for op in layer]
    if select.index:
        numbers = {index + count * (index < 0) for index in select.index}
        ops = [op for op in ops if op.number in numbers]
    if select.name is not None:
        search = re.compile(select.name).search
        ops = [op for op in ops if any(search(tensor.name) for tensor in op.outputs)]
    if limit := select.weights_under:
        ops = [op for op in ops if 0 < sum(w.tensor.size for w in weights_of(op)) < limit]
    if select.given().keys() <= {"ops"}:
        ops = [*ops, *absent]
    return [op for op in ops if op.kind in select.ops] if select.ops else ops


def _count(ops: list[Operator]) -> int:
    return max((op.number for op in ops), default=-1) + 1


def _layers(ops: list[Operator]) -> list[list[Operator]]:
    """The layers in order. Operators that share weights are one, so that those stay stored once."""
    layers: dict[object, list[Operator]] = {}
    for weights in (weights for op in ops for weights in weights_of(op) if weights.input):
        layers.setdefault(weights.tensor.buffer, []).append(weights.op)
    return list(layers.values())


def _unmatched(select: Select, model: Model) -> Iterator[str]:
    """A message for each condition that selects nothing in this model."""
    ops = model.operators
    count, layers = _count(ops), len(_layers(ops)) if select.layer else 0
    for place in select.layer or ():
        if layers and not -layers <= place < layers:
            yield f"layer: {place} matches nothing; the layers are numbered 0 to {layers - 1}"
    any_size = select.model_copy(update={"weights_under": None})
    wrong = [index for index in select.index or () if not -count <= index < count]
    for index in wrong:
        yield f"index: {index} matches nothing; the operators are numbered 0 to {count - 1}"
    if select.name is not None and not _selected(Select(name=select.name), ops):
        hint = suggestion(select.name, [op.name for op in ops])
        yield f"name: {select.name!r} matches no operator's output; {hint}"
    elif not wrong and (select.index or select.name) and not _selected(any_size, ops):
        keys = " and ".join(sorted(select.given()))
        yield f"{keys} together match nothing; `ptq inspect` lists the operators"
    if select.section:
        yield "section: only a .litertlm bundle has sections; remove it"
    if select.role and not _with_role(select, model, model.operators):
        yield f"role: no layer is found to be {' or '.join(select.role)}; select by name or layer"


def _demands(rule: Rule, label: str, selected: dict[Operator, Settings]) -> Iterator[Demand]:
    if not selected:
        return
    first = next(iter(selected.values()))
    if rule.activations and all(settings.mode != "static" for settings in selected.values()):
        yield Demand(label, first, activations=True)
    if rule.select is None:
        return
    weightless = {op.kind: s for op, s in selected.items() if not spec_of(op).takes_weights}
    has_no_weights = all(op.kind in weightless for op in selected)
    for kind, settings in weightless.items():
        if settings.mode == "static":
            is_futile = has_no_weights and rule.given().keys() == {"select", "weights"}
        else:
            is_futile = (has_no_weights or kind in (rule.select.ops or ())) and bool(
                rule.weights or rule.mode in ("weight_only", "dynamic")
            )
        if is_futile:
            yield Demand(label, settings, weightless=kind)


def stated_ranges(recipe: LoadedRecipe, model: Model) -> dict[Tensor, tuple[float, float]]:
    names = _float_tensors(model) if recipe.ranges else {}
    return {tensor: limits for name, limits in recipe.ranges.items() for tensor in names[name]}


def _float_tensors(model: Model) -> dict[str, list[Tensor]]:
    """The float tensors by their own names, and by those that signatures give them."""
    names: dict[str, list[Tensor]] = {}
    named = [
        port for entry in model.entries for port in (*entry.inputs.items(), *entry.outputs.items())
    ]
    inner = [(tensor.name, tensor) for tensor in model.tensors]
    for name, tensor in named + inner:
        if tensor.is_float:
            names.setdefault(name, []).append(tensor)
    return names
