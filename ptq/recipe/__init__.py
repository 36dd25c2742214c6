"""Recipes: their schema, how they load, and which rule covers which operator."""
