"""The keys of a recipe."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from ptq.analysis.roles import LayerRole
from ptq.errors import RecipeError, listing
from ptq.ops import Mode
from ptq.recipe.fields import (
    ActivationRangeName,
    ActivationType,
    AlgorithmName,
    IOType,
    KeyGroup,
    OneOrMore,
    OperatorName,
    OrAlso,
    PassName,
    Regex,
    RoundingName,
    WeightRangeName,
    WeightType,
    as_list,
    one_of,
    problems_in,
)

NameOrPath = Annotated[
    str,
    Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$"),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]
Sizes = tuple[Annotated[int, Field(gt=0)], ...]


class Select(KeyGroup):
    """An operator is selected if it meets every condition that is given."""

    ops: OneOrMore[OperatorName] | None = None
    """Operator types, such as CONV_2D."""
    name: Regex | None = None
    """A regular expression, searched in the names of the operator's outputs."""
    index: OneOrMore[StrictInt] | None = None
    """Operator numbers as `ptq inspect` shows them; negative ones count from the end."""
    layer: OneOrMore[StrictInt] | None = None
    """The same, counting only the operators that multiply by weights: 0 is the first of those."""
    weights_under: Annotated[StrictInt, Field(gt=0)] | None = None
    """Operators that have weights, but fewer than this many."""
    role: OneOrMore[LayerRole] | None = None
    """What a layer of a transformer is for, as found from the graph."""
    section: OneOrMore[str] | None = None
    """The models of a bundle, such as `embedder`, as `ptq inspect` names them."""

    @field_validator("role", mode="before")
    @classmethod
    def _with_underscores(cls, value: Any) -> Any:
        return ["feed_forward" if role == "feed-forward" else role for role in as_list(value)]

    @field_validator("ops", "index", "layer", "role", "section")
    @classmethod
    def _is_not_empty(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not values:
            raise ValueError("an empty list selects nothing; fill it or remove it")
        return values


class WeightSettings(KeyGroup):
    dtype: WeightType = "int8"
    granularity: Literal["tensor", "channel"] | int = "channel"
    """What shares one scale; a number is the size of a block."""
    range: WeightRangeName = "minmax"
    """Scales from the extremes, or from a search for the least error."""
    rounding: RoundingName = "nearest"
    bias_correction: bool = False
    """Takes the mean error that quantization adds out of the bias."""
    sequential: bool = False
    """Rounds on the inputs that the quantized layers before give, to make up for their errors."""

    @field_validator("granularity", mode="before")
    @classmethod
    def _is_granularity(cls, value: Any) -> Any:
        if type(value) is not int:
            return one_of(value, ["tensor", "channel"])
        if value < 2:
            raise ValueError("a block holds at least 2 weights; 32 is usual")
        return value

    @model_validator(mode="after")
    def _fits_the_type(self) -> Self:
        if self.dtype == "float16" and (extra := sorted(self.model_fields_set - {"dtype"})):
            raise ValueError(f"float16 weights have no {' or '.join(extra)}; remove it")
        return self


class ActivationSettings(KeyGroup):
    dtype: ActivationType = "int8"
    symmetric: bool = False
    """Gives int8 the zero point 0, which int16 always has."""
    range: ActivationRangeName = "minmax"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99
    """With `range: percentile`, the share of the values that each end of the range covers."""
    headroom: Annotated[float, Field(ge=1, le=256)] = 1
    """Widens the range by this factor, for values beyond those of the samples."""


class Rule(KeyGroup):
    """A later rule overrides only the fields that it names."""

    must_match: ClassVar[bool] = True

    select: Select | None = None
    """Without it, the rule covers every operator."""
    mode: Mode | None = None
    weights: WeightSettings | None = None
    activations: ActivationSettings | None = None
    algorithm: AlgorithmName | None = None
    """The name of a plug-in; by default it follows from the weights' type."""


class IO(KeyGroup):
    inputs: IOType | None = None
    outputs: IOType | None = None


class Images(KeyGroup):
    """A folder of images. The model gets (pixel - mean) / std, with pixels from 0 to 255."""

    images: NameOrPath
    mean: OneOrMore[FiniteFloat] | None = None
    """This and `std` default to those in the model's TFLITE_METADATA."""
    std: OneOrMore[FiniteFloat] | None = None
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    fill: Annotated[int, Field(ge=0, le=255)] = 0
    """The grey of the bars that `letterbox` adds."""
    bgr: bool = False
    """The model takes blue first."""


class RecipeKeys(KeyGroup):
    """How to quantize a model."""

    takes_null = ("min_snr",)

    extends: NameOrPath | None = None
    """A built-in name or a file, whose rules come first."""
    target: NameOrPath | None = None
    """Where the model must run: a built-in name or a file. The default is litert or litert-lm."""
    io: Annotated[IO, OrAlso(IOType)] = Field(default_factory=IO)
    """The type of the model's float inputs and outputs."""
    shape: Annotated[dict[str, Sizes], OrAlso(Sizes)] = Field(default_factory=dict)
    """By the name of an input, the shape that fixes its free sizes."""
    data: Images | NameOrPath | None = None
    """Calibration samples, relative to this file."""
    prepare: OneOrMore[PassName] = ()
    """Rewrites of the float model that keep its function."""
    rules: tuple[Rule, ...] = ()
    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]] = Field(default_factory=dict)
    """By tensor or input name: [min, max], instead of the calibrated range."""
    state: dict[str, str] = Field(default_factory=dict)
    """By the name of an input, the output that the caller hands back to it in the next call."""
    kv_cache: Literal["float32", "float16", "int16", "int8"] = "float32"
    """The type in which a language model keeps its keys and values between calls."""
    strict: bool = False
    """Makes it an error when an operator cannot have what its rule asks."""
    min_snr: Annotated[float, Field(strict=True, ge=-200, le=200)] | None = None
    """In dB. A result below this is repaired or refused; null accepts any result."""
    max_kl: Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)] | None = None
    """In nats. The same for the KL divergence of a language model's or a classifier's answers."""

    @field_validator("io", mode="before")
    @classmethod
    def _for_both_sides(cls, value: Any) -> Any:
        if isinstance(value, dict | IO):
            return value
        dtype = one_of(value, ["float32", "int8", "uint8", "int16"])
        return {"inputs": dtype, "outputs": dtype}

    @field_validator("shape", mode="before")
    @classmethod
    def _of_the_only_input(cls, value: Any) -> Any:
        return {"": value} if isinstance(value, list | tuple) else value

    @field_validator("data", mode="before")
    @classmethod
    def _is_a_path_or_images(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike | dict | Images):
            raise ValueError("should be a path; in Python, pass samples as quantize(data=...)")
        return Images.model_validate(value) if isinstance(value, dict) else value

    @field_validator("ranges")
    @classmethod
    def _are_ordered(cls, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        if wrong := [name for name, (low, high) in ranges.items() if not -3e38 < low < high < 3e38]:
            raise ValueError(f"write [min, max] in float32, with min below max, for {wrong}")
        return ranges


class Recipe(RecipeKeys):
    """A recipe made in Python. It takes the keys of a recipe file as keyword arguments."""

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            problems = problems_in(error, RecipeKeys)
            raise RecipeError(listing("the recipe has errors", problems)) from None
