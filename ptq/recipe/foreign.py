"""Turns a JSON recipe of litert-quantizer (ai-edge-quantizer) into one of ptq."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from ptq.errors import RecipeError, listing
from ptq.ops import Mode
from ptq.recipe.fields import KeyGroup, Regex, one_of, problems_in, read_yaml
from ptq.recipe.names import named_recipes
from ptq.recipe.schema import IO, RecipeKeys, Rule

_MATRICES = {"CONV_2D", "FULLY_CONNECTED"}
LAYERS = _MATRICES | {"DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}
_WEIGHTED = LAYERS | {"BATCH_MATMUL", "EMBEDDING_LOOKUP"}
_WEIGHTLESS = """ADD AVERAGE_POOL_2D BROADCAST_TO CONCATENATION DIV DYNAMIC_UPDATE_SLICE EQUAL
GATHER GATHER_ND GELU INPUT LOGISTIC MAXIMUM MAX_POOL_2D MEAN MIRROR_PAD MUL NOT_EQUAL OUTPUT PACK
PAD PADV2 REDUCE_MIN RELU RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SELECT SELECT_V2
SLICE SOFTMAX SPLIT SQRT STABLEHLO_COMPOSITE STRIDED_SLICE SUB SUM TANH TRANSPOSE UNPACK"""
_STATIC = {16: set(_WEIGHTLESS.split())}
_STATIC[8] = _STATIC[16] | {"HARD_SWISH", "SPACE_TO_DEPTH", "SQUARED_DIFFERENCE"}
_BY_WEIGHTS: dict[tuple[Mode, int, bool], set[str]] = {
    ("weight_only", 16, False): _WEIGHTED - {"BATCH_MATMUL"},
    ("weight_only", 8, False): _WEIGHTED,
    ("weight_only", 4, False): _MATRICES | {"BATCH_MATMUL", "EMBEDDING_LOOKUP"},
    ("dynamic", 8, False): _WEIGHTED,
    ("dynamic", 4, False): _MATRICES | {"EMBEDDING_LOOKUP"},
    ("dynamic", 2, False): _MATRICES | {"EMBEDDING_LOOKUP"},
    ("dynamic", 4, True): {"FULLY_CONNECTED", "EMBEDDING_LOOKUP"},
    ("dynamic", 2, True): {"FULLY_CONNECTED"},
    ("static", 8, False): _WEIGHTED - {"EMBEDDING_LOOKUP"},
    ("static", 4, False): _MATRICES,
}
"""The operators that litert-quantizer quantizes, by mode, bits, and whether there are blocks."""

_ALL = _WEIGHTED | _STATIC[8]
ALGORITHMS: dict[str, tuple[set[str], dict[str, str]]] = {
    "no_quantize": (_ALL, {}),
    "min_max_uniform_quantize": (_ALL, {}),
    "float_casting": (_ALL, {}),
    "MSE": (_WEIGHTED - {"BATCH_MATMUL"}, {"range": "mse"}),
    # ptq keeps the integers of weights on a grid under any recipe.
    "dequantized_weight_recovery": (_MATRICES | {"EMBEDDING_LOOKUP"}, {}),
    "GPTQ": ({"FULLY_CONNECTED"}, {"rounding": "gptq"}),
}
"""For each of its algorithms, the operators that it knows and ptq's settings for weights."""
_ROTATED = (
    "`prepare: [rotate]`, as in int8-dynamic-accurate or, with `rounding: gptq`, "
    "int4-channel-accurate"
)
_NEAREST = {
    "OCTAV": "`weights: {range: mse}`, which the key MSE gives",
    "HADAMARD_ROTATION": _ROTATED,
    "DECOMPOSED_HADAMARD_ROTATION": _ROTATED,
    "OSCAR": "`prepare: [balance, smooth]` with `weights: {rounding: gptq}`",
}
_GRANULARITIES: dict[str, str | int] = {"TENSORWISE": "tensor", "CHANNELWISE": "channel"} | {
    f"BLOCKWISE_{size}": size for size in (32, 64, 128, 256)
}

_DEFAULT = "default"
_UNLIKE = "unlike in litert-quantizer,"
_SIDES = {"INPUT": "inputs", "OUTPUT": "outputs"}
_EVERYTHING = re.compile(r"\^?(\.[*+]\$?)?")


def _operation(name: Any) -> Any:
    name = "TRANSPOSE_CONV" if name == "CONV_2D_TRANSPOSE" else name
    return one_of(name, ["*", *sorted(_ALL)], "operation")


class TensorConfig(KeyGroup):
    num_bits: Annotated[int, BeforeValidator(lambda n: int(one_of(str(n), ["2", "4", "8", "16"])))]
    symmetric: bool = True
    granularity: str = "TENSORWISE"
    dtype: Literal["INT", "UINT", "FLOAT"] = "INT"
    block_size: NonNegativeInt = 0
    algorithm_params: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_a_granularity(self) -> "TensorConfig":
        if not self.block_size:
            one_of(self.granularity, _GRANULARITIES, "granularity")
        return self

    @property
    def our_granularity(self) -> str | int:
        return self.block_size or _GRANULARITIES[self.granularity]


class OpConfig(KeyGroup):
    weight_tensor_config: TensorConfig | None = None
    activation_tensor_config: TensorConfig | None = None
    compute_precision: Literal["FLOAT", "INTEGER"] = "FLOAT"
    explicit_dequantize: bool = False
    skip_checks: bool = False
    min_weight_elements: NonNegativeInt = 0


class ForeignRule(KeyGroup):
    regex: Regex
    operation: Annotated[str, BeforeValidator(_operation)]
    algorithm_key: str
    op_config: OpConfig = Field(default_factory=OpConfig)

    @field_validator("algorithm_key")
    @classmethod
    def _is_ours_too(cls, key: str) -> str:
        if key in _NEAREST:
            raise ValueError(f"ptq does not have {key}; its nearest is {_NEAREST[key]}")
        return str(one_of(key, ALGORITHMS, "algorithm"))

    @model_validator(mode="after")
    def _applies_to_something(self) -> "ForeignRule":
        if self.mode != "float" and not self.operations:
            raise ValueError(
                f"litert-quantizer does not apply this op_config with {self.algorithm_key} to "
                f"{self.operation!r}; correct the entry, or write it as a rule of ptq's"
            )
        return self

    @property
    def mode(self) -> Mode:
        if self.algorithm_key == "no_quantize":
            return "float"
        if self.op_config.compute_precision == "FLOAT":
            return "weight_only"
        return "static" if self.op_config.activation_tensor_config else "dynamic"

    @property
    def operations(self) -> set[str]:
        """The operators that the entry covers. Others keep what earlier entries gave them."""
        config, is_any = self.op_config, self.operation == "*"
        weights, activations = config.weight_tensor_config, config.activation_tensor_config
        known = ALGORITHMS[self.algorithm_key][0] & (_ALL if is_any else {self.operation})
        if self.mode == "float":
            return known
        is_cast = self.algorithm_key == "float_casting"
        if not weights or weights.dtype == "UINT":
            return set()
        if not is_cast == (weights.dtype == "FLOAT") == (weights.num_bits == 16):
            return set()
        if activations and (self.mode != "static" or activations.num_bits not in _STATIC):
            return set()
        if activations and activations.dtype == "FLOAT":
            return set()
        if activations and activations.dtype == "UINT":
            return known & _SIDES.keys() if activations.num_bits == 8 else set()
        if config.skip_checks:
            return known if activations else known & _WEIGHTED
        has_blocks = isinstance(weights.our_granularity, int) and not is_cast
        weighted = _BY_WEIGHTS.get((self.mode, weights.num_bits, has_blocks), set())
        return known & (weighted | _STATIC[activations.num_bits] if activations else weighted)


class Entries(KeyGroup):
    rules: tuple[ForeignRule, ...]


class _TranslatedRule(Rule):
    """A rule that only warns if it matches nothing."""

    must_match: ClassVar[bool] = False


class Translation(RecipeKeys):
    places: tuple[int, ...] = ()
    """For each rule, the entry that it came from."""
    warnings: tuple[str, ...] = ()
    """A sentence for each place where ptq's meaning is not quite the same."""


def is_foreign(content: object) -> bool:
    """Whether it is litert-quantizer's: a list of entries, or such lists by model type."""
    if isinstance(content, Mapping):
        return any(key == _DEFAULT or str(key).lower().startswith("tf_lite_") for key in content)
    return isinstance(content, list) and any(
        isinstance(entry, Mapping) and entry.keys() & {"regex", "algorithm_key"}
        for entry in content
    )


def read_recipe(path: Path) -> Any:
    """The content of a file or, if there is none, of litert-quantizer's recipe of that name."""
    named = None if os.path.isfile(path) else named_recipes().get(path.name)  # noqa: PTH113
    return named or read_yaml(path)


def translate(content: Any, path: Path | None) -> Translation:
    """The recipe in ptq's keys. A section with a recipe of its own gets nothing of the default."""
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


def _entries(recipe: Any, path: Path | None, section: object) -> tuple[ForeignRule, ...]:
    """The entries of a list, or of the recipe or the file beside `path` that `recipe` names."""
    label = f"{path or 'the recipe'}" + (f", under {section}" if section else "")
    if isinstance(recipe, str):
        label = str(file := (path.parent if path else Path()) / recipe)
        recipe = read_recipe(file)
    try:
        return Entries.model_validate({"rules": recipe}).rules
    except ValidationError as error:
        heading = f"{label}, in litert-quantizer's format, has errors"
        raise RecipeError(listing(heading, problems_in(error, Entries))) from None


def _translated(entries: tuple[ForeignRule, ...], section: str | None) -> Translation:
    """One list of entries, as rules for a section or else for all."""
    rules, places, warnings, io = [], [], [], dict[str, Any]()
    for place, entry in _by_priority(entries):
        for rule in _rules(entry):
            rules.append(_rule(rule, section))
            places.append(place)
        differences = list(_asymmetries(entry))
        for side in (side for name, side in _SIDES.items() if name in entry.operations):
            dtype = _io_type(entry)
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
    return _TranslatedRule.model_validate(keys | {"select": select})


def _by_priority(entries: tuple[ForeignRule, ...]) -> list[tuple[int, ForeignRule]]:
    """The entries in the order in which they apply: by regex, where `*` clears the earlier ones."""
    scopes: dict[str, dict[str, tuple[int, ForeignRule]]] = {}
    for place, entry in enumerate(entries):
        if entry.operation == "*":
            scopes[entry.regex] = {}
        scopes.setdefault(entry.regex, {})[entry.operation] = place, entry
    return [each for scope in scopes.values() for each in scope.values()]


def _rules(entry: ForeignRule) -> Iterator[dict[str, Any]]:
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


def _settings(entry: ForeignRule) -> dict[str, Any]:
    """An entry as a rule with every field, since it replaces earlier entries whole."""
    weights = entry.op_config.weight_tensor_config
    if entry.mode == "float" or weights is None:
        return {"mode": "float"}
    if weights.dtype == "FLOAT":
        return {"mode": entry.mode, "weights": {"dtype": "float16"}}
    form = {"dtype": f"int{weights.num_bits}", "granularity": weights.our_granularity}
    method = {"range": "minmax", "rounding": "nearest"} | ALGORITHMS[entry.algorithm_key][1]
    settings: dict[str, Any] = {"mode": entry.mode, "weights": form | method}
    if activations := entry.op_config.activation_tensor_config:
        settings["activations"] = {"dtype": f"int{activations.num_bits}"}
        if activations.num_bits == 8:
            settings["activations"]["symmetric"] = activations.symmetric
    return settings


def _io_type(entry: ForeignRule) -> str | None:
    """The type that an entry gives the inputs or outputs that it covers; None for float."""
    activations = entry.op_config.activation_tensor_config
    if entry.mode != "static" or activations is None:
        return None
    return f"{activations.dtype.lower()}{activations.num_bits}"


def _asymmetries(entry: ForeignRule) -> Iterator[str]:
    config = entry.op_config
    weights, activations = config.weight_tensor_config, config.activation_tensor_config
    if entry.mode != "float" and weights and weights.dtype == "INT" and not weights.symmetric:
        yield "weights are symmetric"
    if _io_type(entry) == "int16" and activations and not activations.symmetric:
        yield "int16 activations are symmetric"
