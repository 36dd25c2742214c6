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
    mode: OneOrMore[Mode] | None = None
    weights: OneOrMore[Literal[WeightType, "none"]] | None = None
    granularity: OneOrMore[Literal["tensor", "channel", "block"]] | None = None
    activations: OneOrMore[ActivationType] | None = None
    runs: bool = True
    why: str = ""
    """With `runs: false`, the reason that reports give."""

    def covers(self, kind: str, precision: Precision) -> bool:
        granularity = "block" if isinstance(precision.granularity, int) else precision.granularity
        conditions = (
            (kind, self.ops),
            (precision.mode, self.mode),
            (precision.weights or "none", self.weights),
            (granularity, self.granularity),
            (precision.activations, self.activations),
        )
        return all(listed is None or value in listed for value, listed in conditions)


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
    """The type of biases beside int16 activations."""
    same_scale: OneOrMore[OperatorName] = ()
    """Further operators whose input and output must share a scale here."""

    def refusal(self, kind: str, precision: Precision) -> str | None:
        """Why an operator type does not run in a precision, or None if it does."""
        entry = next((k for k in reversed(self.kernels) if k.covers(kind, precision)), None)
        if entry and entry.runs:
            return None
        return (entry and entry.why) or f"{self.name} has no kernel for it in {precision}"

    def default_io(self, activations: Sequence[str]) -> str:
        """float32 if it is allowed, else the type of the nearest static operator, if any."""
        return next(dtype for dtype in ("float32", *activations, *self.io) if dtype in self.io)

    def bias_type(self, activations: DType | None) -> DType:
        if activations is None:
            return DType.FLOAT32
        return DType(self.bias_16x8) if activations is DType.INT16 else DType.INT32
