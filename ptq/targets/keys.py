"""The keys of a target file."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from ptq.graph import DType
from ptq.recipe.fields import IOType, KeyGroup, OneOrMore, OperatorName, PassName
from ptq.recipe.schema import NameOrPath
from ptq.targets.limits import KernelEntry, Limit
from ptq.targets.migration import migrate_limit, migrate_recurrent


class OnnxKeys(KeyGroup):
    """What `ptq export` changes for the target."""

    fixed_shapes: bool = False
    """The free sizes of inputs become the ones that the file stores."""
    unsigned_int16: bool = False
    """int16 activations become uint16, with a zero point of 32768."""
    node_units: bool = False
    """Each node of a static layer has a QuantizeLinear of its own, and the bias is int32."""


class TargetKeys(KeyGroup):
    """What a runtime or a chip can run."""

    extends: NameOrPath | None = None
    """A built-in name or a file, whose `kernels`, `limits`, `risks` and `caveats` come first."""
    name: str = ""
    """By default, the name of the file."""
    kernels: tuple[KernelEntry, ...] = ()
    """The last entry that covers an operator decides; with none, it does not run."""
    limits: tuple[Limit, ...] = ()
    """An operator that any entry applies to does not run."""
    risks: tuple[Limit, ...] = ()
    """An operator that any entry applies to is wrong, or aborts, for some values."""
    slow: tuple[Limit, ...] = ()
    """An operator that any entry applies to runs, but far slower than with wider types."""
    caveats: tuple[Limit, ...] = ()
    """An operator that any entry applies to is wrong in some uses; only a rule can force it."""
    waive: OneOrMore[str] = ()
    """The `id`s of inherited entries that do not hold on this target."""
    runtime: Annotated[str, Field(pattern=r"^\d{1,4}(\.\d{1,4}){1,2}$")] | None = None
    """LiteRT's version, in quotes, such as "2.14". What needs a later one does not run."""
    variants: OneOrMore[NameOrPath] = ()
    """Targets that users of this one often really have. Summaries note what they would refuse."""
    onnx: OnnxKeys = Field(default_factory=OnnxKeys)
    prepare: OneOrMore[PassName] = (
        "lower_masks",
        "lower_arithmetic",
        "group_depthwise",
        "gather_as_lookup",
        "rescale_normalizations",
    )
    """Rewrites of the float model into what the target runs. They follow those of the recipe."""
    io: OneOrMore[IOType] = Field(default=("float32", "int8", "uint8", "int16"), min_length=1)
    """The types that inputs and outputs may have."""
    other_io: OneOrMore[DType] = ()
    """The types of other inputs and outputs: ids, flags and half floats. By default, any."""
    fixed_shapes: bool = False
    """Inputs and outputs may have no free size. A free batch becomes 1."""
    reads_metadata: bool = False
    """MediaPipe Tasks feed the model and read its outputs, as its TFLITE_METADATA says."""
    bias_16x8: Literal["int32", "int64"] = "int64"
    """The type of biases beside int16 activations. With int32, no int64 bias runs."""
    needs_int64_bias: OneOrMore[OperatorName] = ()
    """Operators that cannot read an int32 bias beside int16 activations."""
    same_scale: OneOrMore[OperatorName] = ()
    """Further operators whose input and output must share a scale here."""
    int16_tables: OneOrMore[OperatorName] = ()
    """Operators whose int16 kernel interpolates a table, which is too coarse near 0."""
    dynamic_is_weight_only: bool = False
    """Dynamic layers compute in float there, so they can replace weight-only ones."""
    lstm_intermediates: bool = True
    """The integer LSTM needs its five intermediates, and takes scales from them."""
    svdf_int8_state: bool = False
    """The integer SVDF also takes int8 time weights with an int8 state."""
    microcontroller: bool = False
    """TFLite Micro runs the model, so summaries give its flash and its arena."""
    kernel_library: Literal["reference", "cmsis-nn"] = "reference"
    """The kernels whose buffers the arena has to hold."""
    compiler: str = ""
    """A tool that rewrites the file for the chip, and decides the size of the arena."""
    unread: OneOrMore[Literal["names", "signatures", "metadata", "zero_points"]] = ("names",)
    """What `ptq export --strip` may drop."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_recurrent(cls, keys: Any) -> Any:
        return migrate_recurrent(keys) if isinstance(keys, dict) else keys

    @field_validator("limits", "slow", "caveats", mode="wrap")
    @classmethod
    def _migrate_limits(cls, entries: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(entries, list):
            return validate(entries)
        migrated = [migrate_limit(entry) for entry in entries]
        if any(len(parts) > 1 for parts in migrated):
            validate([parts[0] for parts in migrated])  # So errors name the place in the file.
        return validate([part for parts in migrated for part in parts])

    def bias_type(self, activations: DType | None) -> DType:
        """The type that biases get beside these activations; None means float ones."""
        if activations is None:
            return DType.FLOAT32
        return DType(self.bias_16x8) if activations is DType.INT16 else DType.INT32
