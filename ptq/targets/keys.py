"""The keys of a target file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictInt, model_validator

from ptq.graph import DType, Operator
from ptq.graph.options import option_names
from ptq.ops import Mode, Precision, weights_of
from ptq.ops.geometry import DIMENSIONS
from ptq.ops.traits import TRAITS
from ptq.recipe.fields import (
    ActivationType,
    IOType,
    KeyGroup,
    OneOrMore,
    OperatorName,
    PassName,
    WeightType,
    one_of,
)
from ptq.recipe.schema import NameOrPath
from ptq.targets.recurrent import RecurrentKeys


class OnnxKeys(KeyGroup):
    """What `ptq export` changes for the target."""

    fixed_shapes: bool = False
    """The free sizes of inputs become the ones that the file stores."""
    unsigned_int16: bool = False
    """int16 activations become uint16, with a zero point of 32768."""
    node_units: bool = False
    """Each node of a static layer has a QuantizeLinear of its own, and the bias is int32."""


_Most = Annotated[StrictInt, Field(ge=0)] | None
_Trait = Annotated[str, AfterValidator(lambda name: one_of(name, TRAITS, "trait"))]


class Entry(KeyGroup):
    """Speaks of every combination of the listed values. A key that is left out means any."""

    ops: OneOrMore[OperatorName] | None = None
    except_ops: OneOrMore[OperatorName] = ()
    """Operators that the entry does not speak of."""
    mode: OneOrMore[Literal[Mode, "plain"]] | None = None
    """`plain` is an operator with no real values at all: only indices, sizes or booleans."""
    weights: OneOrMore[Literal[WeightType, "uint8", "int16", "none"]] | None = None
    granularity: OneOrMore[Literal["tensor", "channel", "block"]] | None = None
    activations: OneOrMore[Literal[ActivationType, "uint8"]] | None = None
    why: str = ""
    """The reason that reports give."""

    def covers(self, kind: str, precision: Precision | None) -> bool:
        mode, weights, granularity, activations = precision or ("plain", None, None, None)
        conditions = (
            (kind, self.ops),
            (mode, self.mode),
            (weights or "none", self.weights),
            ("block" if isinstance(granularity, int) else granularity, self.granularity),
            (activations, self.activations),
        )
        return kind not in self.except_ops and all(
            listed is None or value in listed for value, listed in conditions
        )


class Kernels(Entry):
    """Says that kernels exist, or with `runs: false` that they do not."""

    runs: bool = True


class Bounds(Entry):
    """Holds against an operator that has these options and exceeds any of these sizes."""

    except_custom: OneOrMore[str] = ()
    """The codes of custom operators that it does not hold against."""
    options: dict[str, OneOrMore[bool | int | float | str]] = Field(default_factory=dict)
    """By the schema's names, such as `padding: SAME`."""
    traits: OneOrMore[_Trait] = ()
    """It must have all of them, such as `grouped`."""
    max_rank: _Most = None
    max_batch: _Most = None
    """Of images, which have rank 4."""
    max_stride: _Most = None
    max_dilation: _Most = None
    max_kernel_size: _Most = None
    """The longer side of a convolution's or a pool's window."""
    max_kernel_height: _Most = None
    max_axis_length: _Most = None
    """Of an axis that is reduced or normalized; for other operators, of any axis."""
    max_term_count: _Most = None
    """How many values a layer, a pool or a reduction takes into one."""
    max_channel_count: _Most = None
    """The last axis of the input; for a SUM, all that follow the first summed one."""
    max_row_count: _Most = None
    """The product of all axes of the input but the last."""
    max_plane_count: _Most = None
    """The product of all axes of the input but the two shortest."""
    max_scale_factor: _Most = None
    """Of a resize."""
    single_block: bool = False
    """It holds only against weights in blocks that are as long as their rows."""

    @model_validator(mode="after")
    def _names_real_options(self) -> Self:
        for name, values in self.options.items():
            known = option_names()[one_of(name, option_names(), "option")]
            for value in values if known else ():
                one_of(value, known)
        return self

    def breach(self, op: Operator, precision: Precision | None, target: str) -> str | None:
        """What the entry holds against an operator that it covers in `precision`."""
        if self.single_block and not _has_single_block(op, precision):
            return None
        if op.custom_code in self.except_custom:
            return None
        if any(op.option(name) not in values for name, values in self.options.items()):
            return None
        if not all(TRAITS[name](op) for name in self.traits):
            return None
        case = " and ".join(f"{name} {op.option(name)}" for name in self.options)
        case = case and f" with {case}"
        bounds = {
            name: most for name in DIMENSIONS if (most := getattr(self, f"max_{name}")) is not None
        }
        for name, most in bounds.items():
            if (size := max(DIMENSIONS[name](op), default=0)) > most:
                limit = f"its {name.replace('_', ' ')} of {size} is above {most}"
                return f"{limit}: {self.why}" if self.why else f"{limit}, {target}'s limit{case}"
        return None if bounds else self.why or f"{target} does not take it well{case}"


def _has_single_block(op: Operator, precision: Precision | None) -> bool:
    size = precision and precision.granularity
    return any(weights.tensor.shape[-1] == size for weights in weights_of(op))


class TargetKeys(KeyGroup):
    """What a runtime or a chip can run."""

    extends: NameOrPath | None = None
    """A built-in name or a file, whose `kernels` and `limits` come first."""
    name: str = ""
    """By default, the name of the file."""
    kernels: tuple[Kernels, ...] = ()
    """The last entry that covers an operator decides; with none, it does not run."""
    limits: tuple[Bounds, ...] = ()
    """An operator that any entry holds against does not run."""
    slow: tuple[Bounds, ...] = ()
    """An operator that any entry holds against runs, but far slower than in float."""
    caveats: tuple[Bounds, ...] = ()
    """What any entry holds against is wrong in some uses, and avoided unless a rule insists."""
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
    bias_16x8: Literal["int32", "int64"] = "int64"
    """The type of biases beside int16 activations. With int32, no int64 bias runs."""
    needs_int64_bias: OneOrMore[OperatorName] = ()
    """Operators that cannot read an int32 bias beside int16 activations."""
    same_scale: OneOrMore[OperatorName] = ()
    """Further operators whose input and output must share a scale here."""
    int16_tables: OneOrMore[OperatorName] = ()
    """Operators whose int16 kernel interpolates a table, which is too coarse near 0."""
    dynamic_is_weight_only: bool = False
    """Dynamic layers compute in float there, so they stand in for weight-only ones."""
    recurrent: RecurrentKeys = Field(default_factory=RecurrentKeys)
    microcontroller: bool = False
    """TFLite Micro runs the model, so summaries give its flash and its arena."""
    compiler: str = ""
    """A tool that rewrites the file for the chip. It decides the arena, and reads all of it."""
    unread: OneOrMore[Literal["names", "signatures", "metadata", "zero_points"]] = ("names",)
    """What `ptq export --strip` may drop."""

    def bias_type(self, activations: DType | None) -> DType:
        if activations is None:
            return DType.FLOAT32
        return DType(self.bias_16x8) if activations is DType.INT16 else DType.INT32
