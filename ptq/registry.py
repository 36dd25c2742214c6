"""Finds plug-ins through entry points, and checks their options. Built-in ones are no different."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import iter_modules, resolve_name
from typing import Any, NamedTuple

from ptq.errors import suggestion


class PluginGroup(NamedTuple):
    """A group of entry points."""

    name: str
    noun: str
    """What messages call one of its plug-ins."""


ALGORITHMS = PluginGroup("ptq.algorithms", "algorithm")
PASSES = PluginGroup("ptq.prepare", "prepare step")
WEIGHT_RANGES = PluginGroup("ptq.weight_ranges", "value")
ACTIVATION_RANGES = PluginGroup("ptq.activation_ranges", "value")
ROUNDINGS = PluginGroup("ptq.roundings", "value")

_points = cache(entry_points)


class PluginName(str):
    """A plug-in's name with the options that a recipe gives it. It also equals the bare name."""

    options: Mapping[str, Any] = {}

    @classmethod
    def of(cls, name: str, options: Mapping[str, Any]) -> PluginName:
        made = cls(name)
        made.options = dict(options)
        return made

    def __eq__(self, other: object) -> bool:
        return str(self) == other and self.options == getattr(other, "options", self.options)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def load(group: PluginGroup, name: str) -> Any:
    """Returns the one instance for a name and its options. Raises ValueError if either is bad."""
    options = getattr(name, "options", None)
    return _instance(group, str(name), json.dumps(options, default=str) if options else "{}")


@cache
def installed(group: PluginGroup) -> dict[str, str]:
    """Returns the "module:Class" of each plug-in of the group, by name."""
    return dict(item for point in _points().select(group=group.name) for item in _classes(point))


def _classes(point: EntryPoint) -> Iterator[tuple[str, str]]:
    """Yields the name and "module:Class" of each plug-in that an entry point provides.

    It names a class, a module with a `PLUGINS` table, or a package with a module for each plug-in.
    The table's values are relative to its module: ":Class" or ".submodule:Class".
    """
    if point.attr:
        yield point.name, f"{point.module}:{point.attr}"
        return
    module = resolve_name(point.module)
    if hasattr(module, "PLUGINS"):
        yield from ((name, point.module + place) for name, place in module.PLUGINS.items())
        return
    for _, name, _ in iter_modules(module.__path__):
        if not name.startswith("_"):
            yield name, f"{point.module}.{name}:{name.title().replace('_', '')}"


@cache
def _instance(group: PluginGroup, name: str, options_text: str) -> Any:
    if name not in (places := installed(group)):
        raise ValueError(f"unknown {group.noun} {name!r}; {suggestion(name, places)}")
    try:
        kind = resolve_name(places[name])
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"the plug-in {name!r} does not load ({error}); reinstall it") from error
    options = json.loads(options_text)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    known = [field.name for field in fields if field.init]
    for key in options.keys() - known:
        hint = suggestion(key, known) if known else "it takes none"
        raise ValueError(f"{name} has no option {key!r}; {hint}")
    needed = [f for f in fields if f.init and f.default is f.default_factory is dataclasses.MISSING]
    if not options and not needed:
        return kind()
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(options)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, [name, *d['loc']]))}: {d['msg']}" for d in error.errors())
        raise ValueError("; ".join(problems)) from None
