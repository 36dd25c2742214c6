"""Turns a JSON recipe of litert-quantizer (ai-edge-quantizer) into ours."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError

from ptq.errors import RecipeError, listing
from ptq.recipe.fields import problems_in
from ptq.recipe.foreign_keys import ALGORITHMS, LAYERS, Entries, Entry
from ptq.recipe.schema import IO, RecipeKeys, Rule
from ptq.recipe.yaml_files import read_yaml

_DEFAULT = "default"
_UNLIKE = "unlike in litert-quantizer,"
_SIDES = {"INPUT": "inputs", "OUTPUT": "outputs"}
_EVERYTHING = re.compile(r"\^?(\.[*+]\$?)?")


class _ForeignRule(Rule):
    must_match: ClassVar[bool] = False


class Translation(RecipeKeys):
    places: tuple[int, ...] = ()
    """For each rule, the entry that it came from."""
    warnings: tuple[str, ...] = ()
    """Where the meaning is not quite the same."""


def is_foreign(content: object) -> bool:
    """A list of its entries, or its mapping from the model types of a bundle to such lists."""
    if isinstance(content, Mapping):
        return any(key == _DEFAULT or str(key).lower().startswith("tf_lite_") for key in content)
    return isinstance(content, list) and any(
        isinstance(entry, Mapping) and entry.keys() & {"regex", "algorithm_key"}
        for entry in content
    )


def translate(content: Any, path: Path | None) -> Translation:
    """A section that has a recipe of its own gets nothing of the default."""
    parts = dict(content) if isinstance(content, Mapping) else {_DEFAULT: content}
    whole = _translated(_entries(parts.pop(_DEFAULT, []), path, None), None)
    rules, places, warnings = [*whole.rules], [*whole.places], [*whole.warnings]
    for section, recipe in parts.items():
        own = _translated(_entries(recipe, path, section), str(section))
        rules += [_rule({"select": {}, "mode": "float"}, str(section)), *own.rules]
        places += [0, *own.places]
        warnings += [f"{section}: {warning}" for warning in own.warnings]
        if own.io.inputs or own.io.outputs:
            warnings.append(f"{section}: {_UNLIKE} its inputs and outputs stay float32")
    return Translation(
        io=whole.io, rules=tuple(rules), places=tuple(places), warnings=tuple(warnings)
    )


def _entries(recipe: Any, path: Path | None, section: object) -> tuple[Entry, ...]:
    """Those of a list, or of the file that `recipe` names, beside the one at `path`."""
    label = f"{path or 'the recipe'}" + (f", under {section}" if section else "")
    if isinstance(recipe, str):
        label = str(file := (path.parent if path else Path()) / recipe)
        recipe = read_yaml(file)
    try:
        return Entries.model_validate({"rules": recipe}).rules
    except ValidationError as error:
        heading = f"{label}, in litert-quantizer's format, has errors"
        raise RecipeError(listing(heading, problems_in(error, Entries))) from None


def _translated(entries: tuple[Entry, ...], section: str | None) -> Translation:
    """One list of entries, as rules for a section or else for all."""
    rules, places, warnings, io = [], [], [], dict[str, Any]()
    for place, entry in _by_priority(entries):
        for rule in _rules(entry):
            rules.append(_rule(rule, section))
            places.append(place)
        differences = list(_asymmetries(entry))
        for side in (side for name, side in _SIDES.items() if name in entry.operations):
            dtype = _settings(entry).get("activations", {}).get("dtype")
            if _EVERYTHING.fullmatch(entry.regex):
                io[side] = dtype
            elif dtype != io.get(side):
                differences.append("a regex does not choose the model's input and output types")
        warnings += [f"rules[{place}]: {_UNLIKE} {each}" for each in differences]
    return Translation(
        io=IO(**io),
        rules=tuple(rules),
        places=tuple(places),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _rule(keys: dict[str, Any], section: str | None) -> Rule:
    select = keys["select"] | ({"section": section} if section else {})
    return _ForeignRule.model_validate(keys | {"select": select})


def _by_priority(entries: tuple[Entry, ...]) -> list[tuple[int, Entry]]:
    """Entries rank by where their regex first stands, and `*` clears those of the same regex."""
    scopes: dict[str, dict[str, tuple[int, Entry]]] = {}
    for place, entry in enumerate(entries):
        if entry.operation == "*":
            scopes[entry.regex] = {}
        scopes.setdefault(entry.regex, {})[entry.operation] = place, entry
    return [each for scope in scopes.values() for each in scope.values()]


def _rules(entry: Entry) -> Iterator[dict[str, Any]]:
    # There, each name ends in a semicolon, which patterns use to mark its end.
    pattern = re.sub(r"\[(?:\\.|[^]\\])*]|\\?;|\\.", _with_end, entry.regex)
    name = {} if _EVERYTHING.fullmatch(entry.regex) else {"name": pattern}
    if ops := sorted(entry.operations - _SIDES.keys()):
        yield {"select": {"ops": ops, **name}, **_settings(entry)}
    least, layers = entry.op_config.min_weight_elements, sorted(entry.operations & LAYERS)
    if least and layers and entry.mode != "float":
        yield {"select": {"ops": layers, **name, "weights_under": least}, "mode": "float"}


def _with_end(token: re.Match[str]) -> str:
    return "(?:;|$)" if token[0] in (";", r"\;") else token[0]


def _settings(entry: Entry) -> dict[str, Any]:
    """Every field, since an entry there replaces the earlier ones whole."""
    weights = entry.op_config.weight_tensor_config
    if entry.mode == "float" or weights is None:
        return {"mode": "float"}
    if weights.dtype == "FLOAT":
        return {"mode": entry.mode, "weights": {"dtype": "float16"}}
    form = {"dtype": f"int{weights.num_bits}", "granularity": weights.our_granularity}
    method = {"range": "minmax", "rounding": "nearest"} | ALGORITHMS[entry.algorithm_key][1]
    settings = {"mode": entry.mode, "weights": form | method}
    if activations := entry.op_config.activation_tensor_config:
        settings["activations"] = {"dtype": f"int{activations.num_bits}"}
    return settings


def _asymmetries(entry: Entry) -> Iterator[str]:
    config = entry.op_config
    weights, activations = config.weight_tensor_config, config.activation_tensor_config
    if entry.mode != "float" and weights and weights.dtype == "INT" and not weights.symmetric:
        yield "weights are symmetric"
    if activations and entry.mode == "static":
        is_symmetric = activations.num_bits == 16
        if activations.symmetric != is_symmetric:
            yield f"activations are {'symmetric' if is_symmetric else 'asymmetric'}"
