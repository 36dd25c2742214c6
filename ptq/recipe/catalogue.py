"""Recipes and their schemas, as text."""

import json
from pathlib import Path

import yaml

from ptq.errors import RecipeError, suggestion
from ptq.recipe.fields import Section
from ptq.recipe.foreign import is_foreign, translate
from ptq.recipe.loading import built_in
from ptq.recipe.yaml_files import read_yaml


def built_in_text(name: str) -> str:
    paths = built_in("recipe")
    if name not in paths:
        raise RecipeError(f"there is no built-in recipe {name!r}; {suggestion(name, paths)}")
    return paths[name].read_text(encoding="utf-8")


def summaries() -> str:
    """Each name, with the first line of its file."""
    names = list(built_in("recipe"))
    width = max(map(len, names))
    lines = (built_in_text(name).splitlines()[0].removeprefix("# ") for name in names)
    return "".join(f"{name:<{width}}  {line}\n" for name, line in zip(names, lines, strict=True))


def converted_text(path: Path) -> str:
    """A recipe of litert-quantizer as YAML, with each difference in meaning as a comment."""
    if not is_foreign(content := read_yaml(path)):
        raise RecipeError(
            f"{path} is not a recipe of litert-quantizer, which is a JSON list of entries with "
            "`regex`, `operation` and `algorithm_key`; check the path"
        )
    recipe = translate(content, path)
    keys = recipe.model_dump(mode="json", exclude_unset=True, include={"io", "rules"})
    keys = {key: value for key, value in keys.items() if value or key == "rules"}
    comments = "".join(f"# {warning}\n" for warning in recipe.warnings)
    return comments + yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=88)


def json_schema(noun: str, keys: type[Section]) -> str:
    schema = keys.model_json_schema()
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(head | schema | {"title": f"ptq {noun}"}, indent=2) + "\n"
