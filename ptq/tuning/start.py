"""The recipe that the search starts from, and the recipes that it makes of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ptq.files import RECIPE_NOTICE, PathLike, relative_path
from ptq.graph import DType
from ptq.ops import Precision
from ptq.planning.choose import Choice
from ptq.recipe.fields import KeyGroup, spelled_out
from ptq.recipe.loading import LoadedRecipe, RecipeSource, built_in, load_recipe
from ptq.recipe.matching import Settings
from ptq.recipe.schema import Images
from ptq.text import printable

DEFAULT = "int8-static-accurate"
PLAIN = "int8-static"
_WEIGHT_METHODS = {DType.INT4: "int4-static", DType.INT8: DEFAULT}
ACTIVATION_METHODS = {DType.INT8: DEFAULT, DType.INT16: "int16x8-accurate"}
_NAMED_KINDS = 6
"""How many operator types the comment above a rule lists."""
_ANY_RESULT = "min_snr: null  # Accepts any result. Delete this line to have it repaired."

Keys = dict[str, Any]
Changes = Mapping[Choice, Precision]
"""The new precision of each operator that changes, by its choice under the starting recipe."""


class AddedRule(NamedTuple):
    keys: Keys
    comment: str


class Start:
    keeps_sequential = False
    """With `sequential`, each trial rounds all later layers again, so few searches can keep it."""

    def __init__(self, recipe: LoadedRecipe, *, has_methods: bool = True) -> None:
        """Unless it `has_methods` of its own, such as GPTQ, it gets the accurate recipes'."""
        self.recipe, self.general = recipe, general_settings(recipe)
        self._has_methods = has_methods and self.general.mode != "float"

    @classmethod
    def of(
        cls, source: RecipeSource | None, target: PathLike | None, io: str | None, shape: Any = None
    ) -> Start:
        source_or_default = DEFAULT if source is None else source
        recipe = load_recipe(source_or_default, target=target, io=io, shape=shape)
        if source is None:  # Any layer may get 4 bits, and those passes allow for it.
            steps = load_recipe(_WEIGHT_METHODS[DType.INT4]).prepare
            recipe = recipe.model_copy(update={"prepare": steps})
        return cls(recipe, has_methods=source is not None)

    def with_default_target(self, target: str) -> Start:
        recipe = self.recipe.model_copy(update={"target": self.recipe.target or target})
        return Start(recipe, has_methods=self._has_methods)

    def leaner(self) -> Start | None:
        """The default recipe without the passes that add operators and so cost RAM, or None."""
        steps = load_recipe(PLAIN).prepare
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
                weights = methods_of(_WEIGHT_METHODS[dtype]).weights
            if precision.granularity:
                weights = weights.model_copy(update={"granularity": precision.granularity})
            rule["weights"] = _differences(old.weights, weights, dtype)
        has_type = old.mode == "static" and old.activations.dtype == precision.activations
        if (dtype := precision.activations) and not has_type:
            activations = methods_of(ACTIVATION_METHODS[dtype]).activations
            rule["activations"] = _differences(old.activations, activations, dtype)
        return {key: value for key, value in rule.items() if value} or {"mode": precision.mode}

    def added_rules(self, changes: Changes) -> list[AddedRule]:
        """The rules that make the changes. Operators that need the same keys share a rule."""
        groups: dict[str, list[Choice]] = {}
        for old, precision in changes.items():
            groups.setdefault(repr(self.rule(old.settings, precision)), []).append(old)
        added = []
        for group in groups.values():
            precision = changes[group[0]]
            select = {"index": sorted(choice.op.number for choice in group)}
            keys = {"select": select} | self.rule(group[0].settings, precision)
            kinds = list(dict.fromkeys(choice.op.kind for choice in group))
            names = ", ".join(kinds[:_NAMED_KINDS] + ["..."] * (len(kinds) > _NAMED_KINDS))
            added.append(AddedRule(keys, f"{names}: {precision._replace(granularity=None)}"))
        return added

    def tuned(self, changes: Changes) -> LoadedRecipe:
        """The recipe with the changes. It has the keys that `text` prints."""
        rules = self._own_rules(changes) + [rule.keys for rule in self.added_rules(changes)]
        recipe = load_recipe(self._own_keys(Path()) | self._limits() | {"rules": rules})
        return recipe.model_copy(update={"name": "tuned"})

    def text(
        self,
        changes: Changes,
        comments: Iterable[str] = (),
        *,
        folder: Path = Path(),
        is_checked: bool = True,
    ) -> str:
        """The recipe with the changes as YAML, with paths that are relative to `folder`.

        Unless it `is_checked`, it accepts any result, so that no repair changes its bytes.
        """
        lines = [RECIPE_NOTICE, *(f"# {printable(comment)}" for comment in comments)]
        lines += _yaml_lines(self._own_keys(folder))
        lines += _yaml_lines(self._limits()) if is_checked else [_ANY_RESULT]
        own, added = self._own_rules(changes), self.added_rules(changes)
        if own or added:
            lines.append("rules:")
        if own:
            lines += ["  # From the starting recipe.", *map(_yaml_item, own)]
        if added:
            lines.append(rules_text(added))
        return "\n".join([*lines, ""])

    @property
    def _is_built_in(self) -> bool:
        """A built-in recipe is extended. Any other is copied, so that the result stands alone."""
        return self.recipe.files[:1] == (built_in("recipe").get(self.recipe.name),)

    def _own_keys(self, folder: Path) -> Keys:
        """The starting recipe's keys, without its rules and limits."""
        recipe = self.recipe
        target = recipe.target or "litert"
        keys: Keys = {
            "extends": recipe.name if self._is_built_in else None,
            "target": target if target in built_in("target") else self._path(target, folder),
            "io": recipe.io.model_dump(exclude_none=True),
            "shape": {name: list(shape) for name, shape in recipe.shape.items()},
            "state": recipe.state,
            "kv_cache": None if recipe.kv_cache == "float32" else recipe.kv_cache,
            "strict": recipe.strict,
            "data": self._data(folder),
        }
        if not self._is_built_in or recipe.prepare != load_recipe(recipe.name).prepare:
            keys["prepare"] = list(map(spelled_out, recipe.prepare))
        if not self._is_built_in:
            keys["ranges"] = {name: list(limits) for name, limits in recipe.ranges.items()}
        return {key: value for key, value in keys.items() if value}

    def _limits(self) -> Keys:
        stated = {"min_snr": self.recipe.states_floor, "max_kl": self.recipe.max_kl}
        return {key: getattr(self.recipe, key) for key in stated if stated[key]}

    def _own_rules(self, changes: Changes) -> list[Keys]:
        copied = () if self._is_built_in else self.recipe.rules
        rules = [rule.model_dump(mode="json", exclude_unset=True) for rule in copied]
        if not changes or self.keeps_sequential:
            return rules
        if not rules and self.general.weights.sequential:
            return [{"weights": {"sequential": False}}]
        for rule in rules:
            (rule.get("weights") or {}).pop("sequential", None)
        return rules

    def _data(self, folder: Path) -> object:
        data = self.recipe.data
        if isinstance(data, Images):
            return data.model_dump(mode="json") | {"images": self._path(data.images, folder)}
        return data and self._path(data, folder)

    def _path(self, path: str, folder: Path) -> str:
        relative = relative_path(self.recipe.cwd / path, folder)
        return f"./{relative}" if relative in built_in("target") else relative


def rules_text(rules: Iterable[AddedRule]) -> str:
    """The rules as YAML, indented to stand under `rules:`."""
    return "\n".join(f"  # {rule.comment}\n{_yaml_item(rule.keys)}" for rule in rules)


@cache
def methods_of(name: str) -> Settings:
    """The general settings of a built-in recipe."""
    return general_settings(load_recipe(name))


def general_settings(recipe: LoadedRecipe) -> Settings:
    """The settings of the operators that no rule selects."""
    rules = (rule for rule in recipe.rules if rule.select is None)
    return reduce(lambda settings, rule: settings.after(rule, ""), rules, Settings())


def _differences(old: KeyGroup, new: KeyGroup, dtype: DType) -> Keys:
    wanted = new.model_dump(exclude={"sequential", "symmetric"}) | {"dtype": dtype.value}
    return {key: value for key, value in wanted.items() if value != old.model_dump()[key]}


def _yaml_lines(keys: Keys) -> list[str]:
    """One line for each key."""
    flows = (
        yaml.safe_dump({key: value}, default_flow_style=True, sort_keys=False, width=1 << 30)
        for key, value in keys.items()
    )
    return [flow.strip()[1:-1] for flow in flows]


def _yaml_item(rule: Keys) -> str:
    return "  - " + ("\n    ".join(_yaml_lines(rule)) or "{}")
