"""The keys of litert-quantizer's JSON recipes, and the operators that it applies each one to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from ptq.ops import Mode
from ptq.recipe.fields import Section, one_of
from ptq.recipe.schema import Select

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
"""By mode, bits, and whether there are blocks."""

_ALL = _WEIGHTED | _STATIC[8]
ALGORITHMS: dict[str, tuple[set[str], dict[str, str]]] = {
    "no_quantize": (_ALL, {}),
    "min_max_uniform_quantize": (_ALL, {}),
    "float_casting": (_ALL, {}),
    "MSE": (_WEIGHTED - {"BATCH_MATMUL"}, {"range": "mse"}),
    "GPTQ": ({"FULLY_CONNECTED"}, {"rounding": "gptq"}),
}
"""The operators that each one knows, and our settings for its weights."""
_FOR_OUTLIERS = "`prepare: [balance, smooth]` with `weights: {rounding: gptq}`"
_NEAREST = {
    "OCTAV": "`weights: {range: mse}`, which the key MSE gives",
    "dequantized_weight_recovery": "`weights: {range: minmax}` (min_max_uniform_quantize)",
    "HADAMARD_ROTATION": _FOR_OUTLIERS,
    "DECOMPOSED_HADAMARD_ROTATION": _FOR_OUTLIERS,
    "OSCAR": _FOR_OUTLIERS,
}
_GRANULARITIES: dict[str, str | int] = {"TENSORWISE": "tensor", "CHANNELWISE": "channel"} | {
    f"BLOCKWISE_{size}": size for size in (32, 64, 128, 256)
}


def _operation(name: Any) -> Any:
    name = "TRANSPOSE_CONV" if name == "CONV_2D_TRANSPOSE" else name
    return one_of(name, ["*", *sorted(_ALL)], "operation")


class TensorConfig(Section):
    num_bits: Annotated[int, BeforeValidator(lambda n: int(one_of(str(n), ["2", "4", "8", "16"])))]
    symmetric: bool = True
    granularity: str = "TENSORWISE"
    dtype: Literal["INT", "FLOAT"] = "INT"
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


class OpConfig(Section):
    weight_tensor_config: TensorConfig | None = None
    activation_tensor_config: TensorConfig | None = None
    compute_precision: Literal["FLOAT", "INTEGER"] = "FLOAT"
    explicit_dequantize: bool = False
    skip_checks: bool = False
    min_weight_elements: NonNegativeInt = 0


class Entry(Section):
    regex: str
    operation: Annotated[str, BeforeValidator(_operation)]
    algorithm_key: str
    op_config: OpConfig = Field(default_factory=OpConfig)

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        return Select._compiles(pattern)

    @field_validator("algorithm_key")
    @classmethod
    def _is_ours_too(cls, key: str) -> str:
        if key in _NEAREST:
            raise ValueError(f"ptq does not have {key}; its nearest is {_NEAREST[key]}")
        return str(one_of(key, ALGORITHMS, "algorithm"))

    @model_validator(mode="after")
    def _applies_to_something(self) -> "Entry":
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
        if not weights or not is_cast == (weights.dtype == "FLOAT") == (weights.num_bits == 16):
            return set()
        if activations and (self.mode != "static" or activations.num_bits not in _STATIC):
            return set()
        if config.skip_checks:
            return known if activations else known & _WEIGHTED
        has_blocks = isinstance(weights.our_granularity, int) and not is_cast
        weighted = _BY_WEIGHTS.get((self.mode, weights.num_bits, has_blocks), set())
        return known & (weighted | _STATIC[activations.num_bits] if activations else weighted)


class Entries(Section):
    rules: tuple[Entry, ...]
