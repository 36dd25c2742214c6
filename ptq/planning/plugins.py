"""Finds algorithms and `prepare` steps through entry points. Built-in ones are no different."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ptq.errors import RecipeError, suggestion
from ptq.planning.algorithm import Algorithm, Config, Preparation
from ptq.recipe import LoadedRecipe, Matches, Settings

_ALGORITHMS, _PREPARATIONS = "ptq.algorithms", "ptq.prepare"
_DEFAULTS = {"float16": "float_casting"}
_DEFAULT = "uniform"


def algorithm_name(settings: Settings) -> str:
    return settings.algorithm or _DEFAULTS.get(settings.weights.dtype, _DEFAULT)


def find_algorithm(settings: Settings) -> Algorithm:
    algorithm: Algorithm = _load(_ALGORITHMS, algorithm_name(settings), "algorithm")
    return algorithm


def find_preparation(name: str) -> Preparation:
    preparation: Preparation = _load(_PREPARATIONS, name, "prepare step")
    return preparation


def refusals(recipe: LoadedRecipe, matches: Matches) -> Iterator[str]:
    """What a recipe asks of plug-ins that are missing, or that cannot do it."""
    for step in recipe.prepare:
        try:
            find_preparation(step)
        except RecipeError as error:
            yield f"prepare: {error}"
    for aim in matches.aims:
        settings = aim.settings
        if settings.mode == "float" and not (aim.activations or settings.algorithm):
            continue
        has_activations = aim.activations or settings.mode == "static"
        activations = settings.activations if has_activations else None
        try:
            algorithm = find_algorithm(settings)
        except RecipeError as error:
            yield str(error)
            continue
        config = Config(settings.mode, settings.weights, activations, aim.weightless)
        if (settings.mode != "float" or aim.activations) and (why := algorithm.refusal(config)):
            yield f"{aim.label}: {algorithm_name(settings)}: {why}"


@cache
def _installed() -> dict[str, dict[str, EntryPoint]]:
    points = entry_points()
    return {g: {p.name: p for p in points.select(group=g)} for g in (_ALGORITHMS, _PREPARATIONS)}


@cache
def _load(group: str, name: str, noun: str) -> Any:
    points = _installed()[group]
    if name not in points:
        raise RecipeError(f"unknown {noun} {name!r}; {suggestion(name, points)}")
    try:
        return points[name].load()()
    except Exception as error:
        raise RecipeError(f"the {noun} {name!r} does not load ({error}); reinstall it") from error
