"""Recipes and targets: their schemas, how they load, and which rule covers which operator."""

from ptq.recipe.loading import LoadedRecipe, RecipeSource, built_in, load_recipe, load_target
from ptq.recipe.matching import Matches, Settings, match_rules, stated_ranges
from ptq.recipe.schema import ActivationSettings, Images, Recipe, WeightSettings
from ptq.recipe.target import Target

__all__ = [
    "ActivationSettings",
    "Images",
    "LoadedRecipe",
    "Matches",
    "Recipe",
    "RecipeSource",
    "Settings",
    "Target",
    "WeightSettings",
    "built_in",
    "load_recipe",
    "load_target",
    "match_rules",
    "stated_ranges",
]
