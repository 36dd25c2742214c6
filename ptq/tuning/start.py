"""The recipe that the search starts from, and the recipes that it makes of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any

import yaml

from ptq.files import RECIPE_NOTICE, PathLike, relative_path
from ptq.graph import DType, Operator
from ptq.ops import Precision
from ptq.planning.choose import Choice
from ptq.recipe import Images, LoadedRecipe, RecipeSource, Settings, built_in, load_recipe
from ptq.recipe.fields import KeyGroup, spelled_out
from ptq.recipe.schema import Rule
from ptq.text import printable

DEFAULT = "int8-static-accurate"
_LEAN = "int8-static"
_WEIGHT_METHODS = {DType.INT4: "int4-static", DType.INT8: DEFAULT}
_ACTIVATION_METHODS = {DType.INT8: DEFAULT, DType.INT16: "int16x8-accurate"}
_NAMED = 6
"""Operator types that the comment of a rule lists."""

Keys = dict[str, Any]
Changes = Mapping[Choice, Precision]


class Start:
    def __init__(self, recipe: LoadedRecipe, *, has_methods: bool = True) -> None:
        """Without methods of its own, each type gets those of the accurate recipe for it."""
        self.recipe, self.general = recipe, _general(recipe)
        """What operators get that no rule selects."""
        self._has_methods = has_methods and self.general.mode != "float"

    @classmethod
    def of(cls, source: RecipeSource | None, target: PathLike | None, io: str | None) -> Start:
        recipe = load_recipe(DEFAULT if source is None else source, target=target, io=io)
        return cls(recipe, has_methods=source is not None)

    def with_default_target(self, target: str) -> Start:
        recipe = self.recipe.model_copy(update={"target": self.recipe.target or target})
        return Start(recipe, has_methods=self._has_methods)

    def leaner(self) -> Start | None:
        """The default start without its steps that add operators, and so cost RAM."""
        steps = load_recipe(_LEAN).prepare
        if self._has_methods or self.general.mode == "float" or self.recipe.prepare == steps:
            return None
        recipe = self.recipe.model_copy(update={"name": f"lean {DEFAULT}", "prepare": steps})
        return Start(recipe, has_methods=False)

    def rule(self, old: Settings, precision: Precision) -> Keys:
        """The fewest keys that take an operator from its settings to a precision."""
        rule = Keys()
        if precision.mode != old.mode:
            rule["mode"] = precision.mode
        if (dtype := precision.weights) is DType.FLOAT16:
            rule["weights"] = {"dtype": dtype.value}
        elif dtype:
            weights = old.weights
            if not self._has_methods and dtype in _WEIGHT_METHODS:
                weights = _methods_of(_WEIGHT_METHODS[dtype]).weights
            if precision.granularity:
                weights = weights.model_copy(update={"granularity": precision.granularity})
            rule["weights"] = _differences(old.weights, weights, dtype)
        has_type = old.mode == "static" and old.activations.dtype == precision.activations
        if (dtype := precision.activations) and not has_type:
            activations = _methods_of(_ACTIVATION_METHODS[dtype]).activations
            rule["activations"] = _differences(old.activations, activations, dtype)
        return {key: value for key, value in rule.items() if value} or {"mode": precision.mode}

    def tuned(self, changes: Changes) -> LoadedRecipe:
        """Loaded from the very text that is saved, so that `ptq apply` makes the same model."""
        recipe = load_recipe(yaml.safe_load(self.text(changes)))
        return recipe.model_copy(update={"name": "tuned"})

    def text(
        self,
        changes: Changes,
        comments: Iterable[str] = (),
        *,
        folder: Path = Path(),
        is_checked: bool = True,
    ) -> str:
        """The recipe as YAML, for a file in `folder`: its paths are relative to that.

        Unless it `is_checked`, it accepts any result, so that no repair changes its bytes.
        """
        lines = [RECIPE_NOTICE, *(f"# {printable(comment)}" for comment in comments)]
        keys, rules = self._own_keys(folder)
        if changes:  # In sequence, each trial would round all later layers again.
            rules = self._in_parallel(rules)
        lines += [_yaml({key: value})[1:-1] for key, value in keys.items() if value]
        if not is_checked:
            lines.append(
                "min_snr: null  # Accepts any result. Delete this line to have it repaired."
            )
        else:
            stated = {"min_snr": self.recipe.states_floor, "max_kl": self.recipe.max_kl}
            lines += [_yaml({k: getattr(self.recipe, k)})[1:-1] for k in stated if stated[k]]
        groups: dict[str, dict[Operator, Precision]] = {}
        for old, precision in changes.items():
            groups.setdefault(_block(self.rule(old.settings, precision)), {})[old.op] = precision
        lines += ["rules:"] * bool(rules or groups)
        lines += ["  # From the starting recipe."] * bool(rules)
        lines += [f"  - {_block(rule) or '{}'}" for rule in rules]
        for body, ops in groups.items():
            kinds = list(dict.fromkeys(op.kind for op in ops))
            names = ", ".join(kinds[:_NAMED] + ["..."] * (len(kinds) > _NAMED))
            select = {"index": sorted(op.number for op in ops)}
            lines.append(f"  # {names}: {next(iter(ops.values()))._replace(granularity=None)}")
            lines.append(f"  - select: {_yaml(select)}\n    {body}")
        return "\n".join([*lines, ""])

    def _in_parallel(self, rules: list[Keys]) -> list[Keys]:
        for rule in rules:
            (rule.get("weights") or {}).pop("sequential", None)
        is_inherited = not rules and self.general.weights.sequential
        return [{"weights": {"sequential": False}}] if is_inherited else rules

    def _own_keys(self, folder: Path) -> tuple[Keys, list[Keys]]:
        """A file or a dict is spelled out, so that the saved recipe stands alone."""
        recipe = self.recipe
        target = recipe.target or "litert"
        is_built_in = recipe.files[:1] == (built_in("recipe").get(recipe.name),)
        keys: Keys = {
            "extends": recipe.name if is_built_in else None,
            "target": target if target in built_in("target") else self._path(target, folder),
            "io": recipe.io.model_dump(exclude_none=True),
            "state": recipe.state,
            "kv_cache": None if recipe.kv_cache == "float32" else recipe.kv_cache,
            "strict": recipe.strict,
            "data": self._data(folder),
        }
        if is_built_in:
            return keys, []
        keys["prepare"] = list(map(spelled_out, recipe.prepare))
        keys["ranges"] = {name: list(limits) for name, limits in recipe.ranges.items()}
        return keys, [rule.model_dump(mode="json", exclude_unset=True) for rule in recipe.rules]

    def _data(self, folder: Path) -> object:
        data = self.recipe.data
        if isinstance(data, Images):
            return data.model_dump(mode="json") | {"images": self._path(data.images, folder)}
        return data and self._path(data, folder)

    def _path(self, path: str, folder: Path) -> str:
        way = relative_path(self.recipe.cwd / path, folder)
        return f"./{way}" if way in built_in("target") else way


def with_rules(recipe: LoadedRecipe, rules: Iterable[Rule | Keys]) -> LoadedRecipe:
    checked = tuple(map(Rule.model_validate, rules))
    return recipe.model_copy(update={"rules": checked, "rule_labels": ("tuning",) * len(checked)})


@cache
def _methods_of(name: str) -> Settings:
    return _general(load_recipe(name))


def _general(recipe: LoadedRecipe) -> Settings:
    rules = (rule for rule in recipe.rules if rule.select is None)
    return reduce(lambda settings, rule: settings.after(rule, ""), rules, Settings())


def _differences(old: KeyGroup, new: KeyGroup, dtype: DType) -> Keys:
    wanted = new.model_dump(exclude={"sequential"}) | {"dtype": dtype.value}
    return {key: value for key, value in wanted.items() if value != old.model_dump()[key]}


def _yaml(keys: Keys) -> str:
    return yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=1 << 30).strip()


def _block(rule: Keys) -> str:
    return "\n    ".join(_yaml({key: value})[1:-1] for key, value in rule.items())
