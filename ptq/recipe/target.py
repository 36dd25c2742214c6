"""The keys of a target: what a runtime or a chip can run."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from ptq.graph import DType
from ptq.ops import Mode, Precision
from ptq.recipe.fields import ActivationType, IOType, OneOrMore, OperatorName, Section, WeightType
from ptq.recipe.schema import NameOrPath


class Kernels(Section):
    """Speaks of every combination of the listed values. A key that is left out means any."""

    ops: OneOrMore[OperatorName] | None = None
    except_ops: OneOrMore[OperatorName] = ()
    """Operators that the entry does not speak of."""
    mode: OneOrMore[Literal[Mode, "plain"]] | None = None
    """`plain` is an operator with no real values at all: only indices, sizes or booleans."""
    weights: OneOrMore[Literal[WeightType, "uint8", "int16", "none"]] | None = None
    granularity: OneOrMore[Literal["tensor", "channel", "block"]] | None = None
    activations: OneOrMore[Literal[ActivationType, "uint8"]] | None = None
    runs: bool = True
    why: str = ""
    """With `runs: false`, the reason that reports give."""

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


class Target(Section):
    """What a runtime or a chip can run."""

    extends: NameOrPath | None = None
    """A built-in name or a file, whose kernels come first."""
    name: str = ""
    """By default, the name of the file."""
    kernels: tuple[Kernels, ...] = ()
    """The last entry that covers an operator decides; with none, it does not run."""
    io: OneOrMore[IOType] = Field(default=("float32", "int8", "uint8", "int16"), min_length=1)
    """The types that inputs and outputs may have."""
    bias_16x8: Literal["int32", "int64"] = "int64"
    """The type of biases beside int16 activations. With int32, no int64 bias runs."""
    needs_int64_bias: OneOrMore[OperatorName] = ()
    """Operators that cannot read an int32 bias beside int16 activations."""
    same_scale: OneOrMore[OperatorName] = ()
    """Further operators whose input and output must share a scale here."""

    def refusal(self, kind: str, precision: Precision | None) -> str | None:
        """Why an operator type does not run in a precision, or None if it does.

        An operator without real values has no precision.
        """
        entry = next((k for k in reversed(self.kernels) if k.covers(kind, precision)), None)
        if entry and entry.runs:
            return None
        case = f"in {precision}" if precision else "on plain integers or booleans"
        return (entry and entry.why) or f"{self.name} has no kernel for it {case}"

    def default_io(self, activations: Sequence[str]) -> str:
        """float32 if the nearest static operator, if any, can be reached from it; else its type."""
        is_cut_off = any(
            self.refusal("DEQUANTIZE", Precision("static", activations=DType(dtype)))
            for dtype in activations
        )
        wishes = activations if is_cut_off else ("float32", *activations)
        return next(dtype for dtype in (*wishes, *self.io) if dtype in self.io)

    def bias_type(self, activations: DType | None) -> DType:
        if activations is None:
            return DType.FLOAT32
        return DType(self.bias_16x8) if activations is DType.INT16 else DType.INT32
