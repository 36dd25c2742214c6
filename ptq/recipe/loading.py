"""Finds recipes by name or path, resolves what they and targets extend, and lists them as text."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from pydantic import ValidationError

from ptq.data import names_code
from ptq.errors import RecipeError, suggestion
from ptq.files import PathLike
from ptq.recipe.fields import KeyGroup, problems_in, read_built_in_yaml
from ptq.recipe.foreign import Translation, is_foreign, read_recipe, translate
from ptq.recipe.names import named_recipes
from ptq.recipe.schema import IO, Images, RecipeKeys
from ptq.text import printable

RecipeSource = PathLike | Mapping[str, Any] | RecipeKeys
Kind = TypeVar("Kind", bound=KeyGroup)

DEFAULT_TARGET = "litert"
MAX_EXTENDS = 32
_PACKAGES = {"recipe": "ptq_recipes", "target": "ptq_configs"}


class LoadedRecipe(RecipeKeys):
    """A recipe with all that it extends merged in, and its paths resolved."""

    name: str = "recipe"
    files: tuple[Path, ...] = ()
    cwd: Path = Path()
    """The working directory when it was loaded, from which its relative paths start."""
    rule_labels: tuple[str, ...] = ()
    """Where each rule stands, for messages."""
    problems: tuple[str, ...] = ()
    """What was wrong and is left out. `Job.checked` raises it, with what only a model shows."""
    warnings: tuple[str, ...] = ()
    built_in_rules: int = 0
    """How many of the first rules come from built-in recipes."""
    states_floor: bool = False
    """Whether `min_snr` is given, as a number or as null."""
    is_for_a_chain: bool = False
    """Whether its model is one of several that hand their results on, as those of a .task do."""


@cache
def built_in(noun: str) -> dict[str, Path]:
    folder = Path(import_module(_PACKAGES[noun]).__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def load_recipe(source: RecipeSource, **overrides: object) -> LoadedRecipe:
    """Reads a recipe and all that it extends. `overrides` that are not None replace its keys."""
    merged: dict[str, Any] = {"rules": (), "rule_labels": (), "io": IO()}
    problems: list[str] = []
    chain = list(lineage(source, "recipe", RecipeKeys, problems))
    given = {key: value for key, value in overrides.items() if value is not None}
    on_top = list(lineage(given, "recipe", RecipeKeys, problems)) if given else []
    for recipe, path, places in reversed(on_top + chain):
        keys, folder = recipe.given(), path.parent if path else Path()
        label = f"{path.name}: " if path else ""
        keys.pop("places", None)
        keys["rules"] = merged["rules"] + recipe.rules
        keys["rule_labels"] = merged["rule_labels"] + tuple(f"{label}rules[{i}]" for i in places)
        for key in ("ranges", "shape", "state"):
            keys[key] = merged.get(key, {}) | getattr(recipe, key)
        keys["io"] = IO(**merged["io"].given() | recipe.io.given())
        if path in built_in("recipe").values():
            keys["built_in_rules"] = len(keys["rules"])
        if "min_snr" in keys:
            keys["states_floor"] = True
        if recipe.target and recipe.target not in built_in("target"):
            keys["target"] = str(folder / recipe.target)
        if isinstance(data := recipe.data, Images):
            keys["data"] = data.model_copy(update={"images": str(folder / data.images)})
        elif data and names_code(data):
            problems.append(f"{label}data: a recipe never runs code; pass {data!r} with --data")
        elif data:
            keys["data"] = str(folder / data)
        merged |= keys
    files = tuple(path for _, path, _ in chain if path and path.exists())
    name = path.stem if (path := chain[0][1]) else "recipe"
    return LoadedRecipe.model_construct(
        **merged | {"extends": None},
        name=name,
        files=files,
        cwd=Path.cwd(),
        problems=tuple(problems),
    )


def lineage(
    source: RecipeSource, noun: str, schema: type[Kind], problems: list[str]
) -> Iterator[tuple[Kind, Path | None, list[int]]]:
    """A recipe or target and then each that it extends, with its file and its rules' places."""
    seen: list[Path] = []
    path = _locate(source, noun, Path()) if isinstance(source, str | os.PathLike) else None
    while True:
        read = read_built_in_yaml if path in built_in(noun).values() else read_recipe
        content = read(path) if path else source
        if issubclass(Translation, schema) and is_foreign(content):
            translation = translate(content, path)
            yield cast(Kind, translation), path, list(translation.places)
            return
        if isinstance(content, RecipeKeys):
            content = content.given()
        if not isinstance(content, Mapping) or not content:
            example = f"`extends: {DEFAULT_TARGET if noun == 'target' else 'int8-static'}`"
            raise RecipeError(f"{path or f'the {noun}'} should hold keys, such as {example}")
        label = f"{path.name}: " if path else ""
        section, places, wrong = _valid_part(dict(content), schema)
        problems += [label + problem for problem in wrong]
        yield section, path, places
        seen += [path.resolve()] if path else []
        if (parent := getattr(section, "extends", None)) is None:
            return
        try:
            path = _locate(parent, noun, path.parent if path else Path())
        except RecipeError as error:
            problems.append(f"{label}extends: {error}")
            return
        if path.resolve() in seen:
            cycle = " -> ".join(file.name for file in [*seen[seen.index(path.resolve()) :], path])
            raise RecipeError(f"`extends` forms a cycle: {cycle}; remove one of these links")
        if len(seen) > MAX_EXTENDS:
            raise RecipeError(f"`extends` goes through more than {MAX_EXTENDS} files; merge some")


def _valid_part(content: dict[Any, Any], schema: type[Kind]) -> tuple[Kind, list[int], list[str]]:
    """Leaves out wrong keys and rules, so that the rest can still be checked against a model.

    Returns the rest, the places that its rules had, and the problems.
    """
    problems: list[str] = []
    wrong: set[tuple[int | str, ...]] = set()
    try:
        section = schema.model_validate(content)
    except ValidationError as error:
        problems = list(problems_in(error, schema))
        wrong = {d["loc"][: 2 if d["loc"][0] == "rules" else 1] for d in error.errors()}
        rest = {k: v for k, v in content.items() if k in schema.model_fields and (k,) not in wrong}
        if rules := rest.get("rules"):
            rest["rules"] = [rule for i, rule in enumerate(rules) if ("rules", i) not in wrong]
        section = schema.model_validate(rest)
    places = (i for i in count() if ("rules", i) not in wrong)
    return section, list(islice(places, len(getattr(section, "rules", ())))), problems


def _locate(name: PathLike, noun: str, folder: Path) -> Path:
    names = built_in(noun)
    if isinstance(name, str) and name in names:
        return names[name]
    if os.path.isfile(path := folder / name):  # noqa: PTH113  # Unlike Path's, it never raises.
        return path
    theirs = named_recipes() if noun == "recipe" else {}
    if isinstance(name, str) and name in theirs:
        return path
    hint = suggestion(Path(name).stem, [*names, *theirs])
    raise RecipeError(printable(f"'{path}' is neither a file nor a built-in {noun}; {hint}"))


def built_in_text(name: str) -> str:
    paths = built_in("recipe")
    if name in named_recipes():
        return converted_text(Path(name))
    if name not in paths:
        raise RecipeError(f"there is no built-in recipe {name!r}; {suggestion(name, paths)}")
    return paths[name].read_text(encoding="utf-8")


def summaries() -> str:
    """A line for each built-in recipe: its name, and the first line of its file."""
    names = list(built_in("recipe"))
    width = max(map(len, names))
    lines = (built_in_text(name).splitlines()[0].removeprefix("# ") for name in names)
    return "".join(f"{name:<{width}}  {line}\n" for name, line in zip(names, lines, strict=True))


def converted_text(path: Path) -> str:
    """A recipe of litert-quantizer as YAML, with each difference in meaning as a comment."""
    if not is_foreign(content := read_recipe(path)):
        raise RecipeError(
            f"{path} is not a recipe of litert-quantizer, which is a JSON list of entries with "
            "`regex`, `operation` and `algorithm_key`; check the path"
        )
    recipe = translate(content, path)
    keys = recipe.model_dump(mode="json", exclude_unset=True, include={"io", "rules"})
    keys = {key: value for key, value in keys.items() if value or key == "rules"}
    comments = "".join(f"# {warning}\n" for warning in recipe.warnings)
    return comments + yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=88)


def json_schema(noun: str, keys: type[KeyGroup]) -> str:
    schema = keys.model_json_schema()
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(head | schema | {"title": f"ptq {noun}"}, indent=2) + "\n"
