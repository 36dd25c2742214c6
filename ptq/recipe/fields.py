"""What recipes and targets share: strict YAML, the types of fields, and their error messages."""

import ast
import inspect
import re
import reprlib
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import core_schema

from ptq import registry
from ptq.errors import RecipeError, suggestion
from ptq.formats import OPERATOR_NAMES
from ptq.text import printable

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""The most values that a YAML file may hold, with every alias expanded."""

Item = TypeVar("Item")

WeightType = Literal["float16", "int8", "int4", "int2"]
ActivationType = Literal["int8", "int16"]
IOType = Literal["float32", "int8", "uint8", "int16"]

_WANTED = {
    "model_type": "should be a mapping of keys to values",
    "dict_type": "should be a mapping of keys to values",
    "tuple_type": "should be a list",
}


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > MAX_BYTES:
        raise RecipeError(
            f"{path} is over the limit of 1 MiB for YAML files; is it the right file?"
        )
    if path.suffix == ".json":  # JSON is YAML, except that it may be indented with tabs.
        content = content.replace(b"\t", b" ")
    try:
        return deepcopy(_parsed(content))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(printable(f"{path}{line}: {error.problem}")) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = printable(str(error).splitlines()[0])
        raise RecipeError(f"{path} is not valid YAML in UTF-8: {cause}") from None


def read_built_in_yaml(path: Path) -> Any:
    """Reads one of ptq's own files. libyaml is ten times as fast, and they need no guards."""
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@lru_cache(16)  # Targets extend each other, and a search reads them again and again.
def _parsed(content: bytes) -> Any:
    return yaml.load(content, _StrictLoader)


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"values are nested more than {MAX_DEPTH} deep; flatten them")
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        # A node has no size yet while an alias inside it refers back to it.
        self._values += self._sizes.get(node, MAX_VALUES) if is_alias else 1
        if self._values > MAX_VALUES:
            raise self._error(f"aliases expand to more than {MAX_VALUES:,} values; use fewer")
        self._sizes[node] = self._values - before
        self._depth -= 1
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _refuse_duplicate_keys(node)
        return node

    def _error(self, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


def _refuse_duplicate_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                problem = f"duplicate key {key.value!r}; keep one, or merge the two"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


def _add_descriptions(schema: dict[str, Any], section: type[BaseModel]) -> None:
    """Describes a schema's fields by their docstrings, which pydantic would read on every start."""
    [definition] = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                schema["properties"][name]["description"] = inspect.cleandoc(text)


class KeyGroup(BaseModel):
    """A mapping in a YAML file. An unknown key is an error."""

    # Building validators on first use keeps the import short.
    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, json_schema_extra=_add_descriptions
    )

    takes_null: ClassVar[tuple[str, ...]] = ()
    """The keys for which null has a meaning. For others it is as if they were left out."""

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        known = cls.model_fields.keys() - cls.takes_null
        return {key: item for key, item in value.items() if item is not None or key not in known}

    def given(self) -> dict[str, Any]:
        """The fields that the file names."""
        return {name: getattr(self, name) for name in self.model_fields_set}


def one_of(value: Any, valid: Iterable[str], noun: str = "value") -> Any:
    if value not in list(valid):
        raise ValueError(f"unknown {noun} {reprlib.repr(value)}; {suggestion(value, valid)}")
    return value


def _operator_name(value: Any) -> Any:
    name = value.upper() if isinstance(value, str) else value
    return one_of(name, OPERATOR_NAMES.values(), "operator")


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error}); escape it with \\") from None
    return pattern


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class _OrJustOne:
    """Lets the JSON schema of a list also accept a single item."""

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        several = handler(core)
        return {"anyOf": [several["items"], several]}


class OrAlso:
    """Adds a short form to a field's JSON schema. Before 2.12, pydantic's own way loses models."""

    def __init__(self, short_form: Any) -> None:
        self._short_form = short_form

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [handler(core), TypeAdapter(self._short_form).json_schema()]}


class _Plugin:
    """A plug-in's name, or `{name: {option: value}}`."""

    def __init__(self, group: registry.PluginGroup) -> None:
        self._group = group

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        spelled = core_schema.plain_serializer_function_ser_schema(spelled_out)
        return core_schema.no_info_plain_validator_function(self._checked, serialization=spelled)

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        names = {"enum": sorted(registry.installed(self._group))}
        with_options = {"type": "object", "propertyNames": names, "maxProperties": 1}
        return {"anyOf": [names, with_options]}

    def _checked(self, value: Any) -> str:
        match list(value.items()) if isinstance(value, dict) else value:
            case str():
                name: str = value
            case [(str(bare), dict() | None as options)] if isinstance(value, dict):
                name = registry.PluginName.of(bare, options or {})
            case _:
                form = "a name, or `{name: {option: value}}`"
                raise ValueError(f"should be {form}, not {reprlib.repr(value)}")
        name = name if isinstance(name, registry.PluginName) else registry.PluginName(name)
        registry.load(self._group, name)
        return name


def spelled_out(name: str) -> Any:
    """A plug-in's name as a recipe writes it."""
    return {str(name): options} if (options := getattr(name, "options", None)) else str(name)


OneOrMore = Annotated[tuple[Item, ...], BeforeValidator(as_list), _OrJustOne()]
Regex = Annotated[str, AfterValidator(_compiles)]
OperatorName = Annotated[
    str, BeforeValidator(_operator_name), WithJsonSchema({"enum": sorted(OPERATOR_NAMES.values())})
]
AlgorithmName = Annotated[str, _Plugin(registry.ALGORITHMS)]
PassName = Annotated[str, _Plugin(registry.PASSES)]
WeightRangeName = Annotated[str, _Plugin(registry.WEIGHT_RANGES)]
ActivationRangeName = Annotated[str, _Plugin(registry.ACTIVATION_RANGES)]
RoundingName = Annotated[str, _Plugin(registry.ROUNDINGS)]


def problems_in(error: ValidationError, root: type[KeyGroup]) -> Iterator[str]:
    """Pydantic's errors, each with its place in the file and, if it can, the nearest valid word."""
    for detail in error.errors():
        kind, place, value = detail["type"], detail["loc"], detail["input"]
        if kind == "extra_forbidden":
            *parents, key = place
            text = f"unknown key {key!r}; {suggestion(key, _keys_at(root, parents))}"
            place = tuple(parents)
        elif kind == "literal_error":
            valid = detail["ctx"]["expected"].split("'")[1::2]
            text = f"unknown value {reprlib.repr(value)}; {suggestion(value, valid)}"
        elif kind == "value_error":
            text = str(detail["ctx"]["error"])
        elif kind == "missing":
            text = "this value is required"
        else:
            wanted = _WANTED.get(kind) or detail["msg"].removeprefix("Input ")
            text = f"{wanted}, not {reprlib.repr(value)}"
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
        yield printable(f"{path[1:]}: {text}" if path else text)


def _keys_at(section: type[KeyGroup], place: Iterable[int | str]) -> list[str]:
    for part in place:
        if isinstance(part, str) and part in section.model_fields:
            section = next(_sections_in(section.model_fields[part].annotation), section)
    return list(section.model_fields)


def _sections_in(annotation: Any) -> Iterator[type[KeyGroup]]:
    if isinstance(annotation, type) and issubclass(annotation, KeyGroup):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
