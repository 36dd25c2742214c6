"""The recipe that tuning starts from, and the recipes that it makes of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from ptq.files import PathLike
from ptq.graph import DType, Operator
from ptq.ops import Precision
from ptq.recipe import LoadedRecipe, RecipeSource, Settings, built_in, load_recipe
from ptq.recipe.fields import Section, spelled_out
from ptq.recipe.schema import Rule
from ptq.text import printable

DEFAULT = "int8-static-accurate"
_WEIGHT_METHODS = {DType.INT4: "int4-static", DType.INT8: DEFAULT}
_ACTIVATION_METHODS = {DType.INT8: DEFAULT, DType.INT16: "int16x8-accurate"}
_NAMED = 6
"""Operator types that the comment of a rule lists."""

Keys = dict[str, Any]
Changes = Mapping[Operator, Precision]


class Start:
    def __init__(self, source: RecipeSource | None, target: PathLike | None, io: str | None):
        self.recipe = load_recipe(DEFAULT if source is None else source, target=target, io=io)
        self.general = _general(self.recipe)
        """What operators get that no rule selects."""
        self._is_built_in = source is None or (
            isinstance(source, str) and source in built_in("recipe")
        )
        has_methods = source is not None and self.general.mode != "float"
        self._weights = {
            dtype: _general(load_recipe(name)).weights
            for dtype, name in _WEIGHT_METHODS.items()
            if not has_methods
        }
        self._activations = {
            dtype: _general(load_recipe(name)).activations
            for dtype, name in _ACTIVATION_METHODS.items()
            if (self.general.mode, self.general.activations.dtype) != ("static", dtype)
        }

    def rule(self, precision: Precision) -> Keys:
        """The fewest keys that take an operator from the general settings to a precision."""
        general, rule = self.general, Keys()
        if precision.mode != general.mode:
            rule["mode"] = precision.mode
        if dtype := precision.weights:
            weights = self._weights.get(dtype, general.weights)
            if precision.granularity:
                weights = weights.model_copy(update={"granularity": precision.granularity})
            rule["weights"] = _differences(general.weights, weights, dtype)
        if dtype := precision.activations:
            activations = self._activations.get(dtype, general.activations)
            rule["activations"] = _differences(general.activations, activations, dtype)
        return {key: value for key, value in rule.items() if value} or {"mode": precision.mode}

    def uniform(self, precision: Precision) -> LoadedRecipe:
        """One precision for all, whatever selected rules say."""
        general = [rule for rule in self.recipe.rules if rule.select is None]
        return with_rules(self.recipe, [*general, self.rule(precision)])

    def tuned(self, changes: Changes) -> LoadedRecipe:
        """Loaded from the very text that is saved, so that `ptq apply` makes the same model."""
        recipe = load_recipe(yaml.safe_load(self.text(changes)))
        return recipe.model_copy(update={"name": "tuned"})

    def text(self, changes: Changes, comments: Iterable[str] = ()) -> str:
        lines = [f"# {printable(comment)}" for comment in comments]
        keys, rules = self._own_keys()
        lines += [_yaml({key: value})[1:-1] for key, value in keys.items() if value]
        groups: dict[str, list[Operator]] = {}
        for op, precision in changes.items():
            groups.setdefault(_block(self.rule(precision)), []).append(op)
        lines += ["rules:"] * bool(rules or groups)
        lines += ["  # From the starting recipe."] * bool(rules)
        lines += [f"  - {_block(rule) or '{}'}" for rule in rules]
        for body, ops in groups.items():
            kinds = list(dict.fromkeys(op.kind for op in ops))
            names = ", ".join(kinds[:_NAMED] + ["..."] * (len(kinds) > _NAMED))
            select = {"index": sorted(op.number for op in ops)}
            lines.append(f"  # {names}: {changes[ops[0]]._replace(granularity=None)}")
            lines.append(f"  - select: {_yaml(select)}\n    {body}")
        return "\n".join([*lines, ""])

    def _own_keys(self) -> tuple[Keys, list[Keys]]:
        """A file or a dict is spelled out, so that the saved recipe stands alone."""
        recipe = self.recipe
        target = recipe.target or "litert"
        keys: Keys = {
            "extends": recipe.name if self._is_built_in else None,
            "target": target if target in built_in("target") else str(Path(target).resolve()),
            "io": recipe.io.model_dump(exclude_none=True),
        }
        if self._is_built_in:
            return keys, []
        keys["prepare"], keys["strict"] = list(map(spelled_out, recipe.prepare)), recipe.strict
        keys["ranges"] = {name: list(limits) for name, limits in recipe.ranges.items()}
        return keys, [rule.model_dump(mode="json", exclude_unset=True) for rule in recipe.rules]


def with_rules(recipe: LoadedRecipe, rules: Iterable[Rule | Keys]) -> LoadedRecipe:
    checked = tuple(map(Rule.model_validate, rules))
    return recipe.model_copy(update={"rules": checked, "rule_labels": ("tuning",) * len(checked)})


def _general(recipe: LoadedRecipe) -> Settings:
    rules = (rule for rule in recipe.rules if rule.select is None)
    return reduce(lambda settings, rule: settings.after(rule, ""), rules, Settings())


def _differences(old: Section, new: Section, dtype: DType) -> Keys:
    wanted = new.model_dump() | {"dtype": dtype.value}
    return {key: value for key, value in wanted.items() if value != old.model_dump()[key]}


def _yaml(keys: Keys) -> str:
    return yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=1 << 30).strip()


def _block(rule: Keys) -> str:
    return "\n    ".join(_yaml({key: value})[1:-1] for key, value in rule.items())
