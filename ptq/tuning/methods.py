"""Gives a recipe other methods at the same precision: passes, ranges and ways of rounding.

Only the methods that it takes from a built-in recipe change. Those that the user states stay.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from ptq.evaluation.evaluator import Comparison
from ptq.evaluation.gate import Verdict
from ptq.graph import DType
from ptq.recipe.loading import LoadedRecipe, built_in, load_recipe
from ptq.recipe.schema import Rule
from ptq.tuning.start import ACTIVATION_METHODS, DEFAULT, PLAIN, Keys, general_settings, methods_of

_WEIGHTS, _RANGES = "the methods for weights", "the method for ranges"
_CHANCE_DB = 0.3
"""A smaller difference between two results may be chance."""


class Simpler(NamedTuple):
    """A recipe without some of its steps."""

    recipe: LoadedRecipe
    steps: list[str]
    verdict: Verdict
    gain_db: float


def with_accurate_methods(recipe: LoadedRecipe) -> LoadedRecipe | None:
    """The recipe with the methods of the accurate ones, or None if that changes nothing."""
    base, general = _base_of(recipe), general_settings(recipe)
    if base is None or general.mode == "float" or general.weights.dtype == "float16":
        return None
    weights = methods_of(DEFAULT).weights
    rule: Keys = {"weights": weights.model_dump(include={"range", "rounding", "bias_correction"})}
    prepare = recipe.prepare
    if general.mode == "static":
        name = ACTIVATION_METHODS[DType(general.activations.dtype)]
        rule["activations"] = methods_of(name).activations.model_dump(include={"range", "headroom"})
        prepare = load_recipe(name).prepare if prepare == base.prepare else prepare
    return _changed(recipe, prepare, rule)


class Ablation:
    """Tries a built-in recipe without its accurate steps."""

    def __init__(
        self, recipe: LoadedRecipe, own: Verdict, evaluate: Callable[[LoadedRecipe], Verdict]
    ) -> None:
        """`evaluate` gives another recipe's verdict, on the samples of the recipe's `own`."""
        self._recipe, self._own, self._evaluate = recipe, own, evaluate
        self._base = _base_of(recipe)
        self._steps: list[str] = []
        # Rules of its own may come from a search, whose result has to repeat.
        if self._base and len(recipe.rules) == recipe.built_in_rules:
            is_stated = recipe.prepare != self._base.prepare
            needed = (recipe if is_stated else load_recipe(PLAIN)).prepare
            passes = [step for step in recipe.prepare if step not in needed]
            self._steps = [s for s in (*passes, _RANGES, _WEIGHTS) if _without(recipe, [s])]

    def simpler(self) -> Simpler | None:
        """The recipe without the steps that do harm, if it is worse than one without any."""
        if self._plain.gain_db <= _CHANCE_DB:
            return None
        best = self._attempt([])
        for step in self._steps:
            if (found := self._attempt([*best.steps, step])).gain_db > best.gain_db + _CHANCE_DB:
                best = found
        return best if best.gain_db >= self._plain.gain_db else self._plain

    def is_repair_of_plain(self) -> bool:
        """Whether the plain recipe fails, and so would get this one's methods and a repair."""
        has_twin = self._base is not None and self._base.name in ACTIVATION_METHODS.values()
        return has_twin and self._plain.verdict.margin_db < 0

    @cached_property
    def _plain(self) -> Simpler:
        return self._attempt(self._steps)

    def _attempt(self, steps: list[str]) -> Simpler:
        other = _without(self._recipe, steps)
        verdict = self._evaluate(other) if other else self._own
        gain_db = _level_db(verdict.comparison) - _level_db(self._own.comparison)
        return Simpler(other or self._recipe, steps, verdict, gain_db)


def _without(recipe: LoadedRecipe, steps: Collection[str]) -> LoadedRecipe | None:
    general, plain, rule = general_settings(recipe), methods_of(PLAIN), Keys()
    if _WEIGHTS in steps and general.weights.dtype != "float16":
        # Fewer bits need their search for a range, and it reads no samples.
        kept = {"dtype", "granularity", *["range"] * (general.weights.dtype != "int8")}
        rule["weights"] = plain.weights.model_dump(exclude=kept)
    if _RANGES in steps and general.mode == "static":
        rule["activations"] = {"range": plain.activations.range}
    return _changed(recipe, tuple(step for step in recipe.prepare if step not in steps), rule)


def _changed(recipe: LoadedRecipe, prepare: tuple[str, ...], rule: Keys) -> LoadedRecipe | None:
    """The recipe with these passes, and this rule after the built-in ones; None if it is alike."""
    at, rules, labels = recipe.built_in_rules, recipe.rules, recipe.rule_labels
    keys: Keys = {"name": "repaired", "prepare": prepare}
    if rule:
        keys["rules"] = (*rules[:at], Rule.model_validate(rule), *rules[at:])
        keys["rule_labels"] = (*labels[:at], "ptq's methods", *labels[at:])
        keys["built_in_rules"] = at + 1
    changed = recipe.model_copy(update=keys)
    old, new = (
        (each.prepare, settings.weights.model_dump(), settings.activations.model_dump())
        for each in (recipe, changed)
        for settings in [general_settings(each)]
    )
    return None if old == new else changed


def _base_of(recipe: LoadedRecipe) -> LoadedRecipe | None:
    """The built-in recipe that it is, or extends."""
    paths = built_in("recipe").values()
    return next((load_recipe(path.stem) for path in recipe.files if path in paths), None)


def _level_db(comparison: Comparison) -> float:
    """The SNR of the worst output, or of its logits: that of probabilities is mostly chance."""
    return min(output.logits_snr_db or output.snr_db for output in comparison.outputs)
