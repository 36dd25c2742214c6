"""Recipes: their schema, how they load, and which rule covers which operator."""

from ptq.recipe.loading import LoadedRecipe, RecipeSource, built_in, load_recipe
from ptq.recipe.matching import Matches, Settings, match_rules, stated_ranges
from ptq.recipe.schema import ActivationSettings, Images, Recipe, WeightSettings

__all__ = [
    "ActivationSettings",
    "Images",
    "LoadedRecipe",
    "Matches",
    "Recipe",
    "RecipeSource",
    "Settings",
    "WeightSettings",
    "built_in",
    "load_recipe",
    "match_rules",
    "stated_ranges",
]
