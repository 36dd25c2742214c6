"""The error of each operator, as JSON and as text."""

from __future__ import annotations

from typing import Any, Literal

from ptq.evaluation.metrics import MAX_DB
from ptq.record import Record
from ptq.text import counted, shortened, table

LISTED = 10


class Layer(Record):
    """SNRs are None where there is nothing to measure."""

    index: int
    """The operator's number in the float model."""
    type: str
    name: str
    precision: str
    own_snr_db: float | None
    """Fed exact inputs. It is the sum of the errors of the weights and of the activations."""
    weights_snr_db: float | None
    activations_snr_db: float | None
    accumulated_snr_db: float
    clipped: float | None
    """Percent of the float model's values that lie outside the output's range."""
    range_used: float | None
    """Percent of the output's integer range."""
    rescaled: bool
    """The output's channels have another size than in the float model, which is taken out."""
    float_bytes: int
    bytes: int


class Histogram(Record):
    """The float model's values, in equal bins, beside the range that was chosen for them."""

    index: int
    of: Literal["input", "output", "weights"]
    dtype: str
    extent: tuple[float, float]
    range: tuple[float, float]
    counts: list[int]


class Layers(Record):
    samples: int
    operators: list[Layer]
    """The worst own error first."""
    unmatched: list[int]
    """The numbers, in the quantized model, of operators that the float model lacks."""
    worst: list[int]
    """The operators that are worth mending."""
    advice: list[str]
    rules: list[dict[str, Any]]
    rules_yaml: str
    histograms: list[Histogram]

    def warnings(self) -> list[str]:
        unmeasured = [op.index for op in self.operators if op.own_snr_db is None]
        gaps = {
            "of the quantized model, which the float model lacks": self.unmatched,
            "of the float model, which the numpy reference cannot run alone": unmeasured,
        }
        return [
            f"no own error is known for {counted(len(numbers), 'operator')} {why}: "
            + ", ".join([*(f"#{n}" for n in numbers[:LISTED]), *["..."] * (len(numbers) > LISTED)])
            for why, numbers in gaps.items()
            if numbers
        ]

    def __str__(self) -> str:
        headings = [">#", "type", ">own", ">weights", ">activations", ">accumulated"]
        headings += [">clipped", ">range used", "name"]
        rows = [
            (
                *(op.index, op.type, decibel_text(op.own_snr_db), decibel_text(op.weights_snr_db)),
                *(decibel_text(op.activations_snr_db), decibel_text(op.accumulated_snr_db)),
                *(percent_text(op.clipped), percent_text(op.range_used), shortened(op.name)),
            )
            for op in self.operators[:LISTED]
        ]
        which = counted(len(self.operators), "operator")
        if len(self.operators) > LISTED:
            which = f"The worst {LISTED} of {which}"
        title = f"{which}, as SNR in dB on {counted(self.samples, 'sample')}:"
        parts = [f"{title}\n{table(headings, rows)}", "\n".join(self.advice)]
        if self.rules:
            parts.append(f"Add this to the end of your recipe's rules:\n{self.rules_yaml}")
        return "\n\n".join(parts)


def decibel_text(figure: float | None) -> str:
    return "-" if figure is None else "exact" if figure >= MAX_DB else f"{figure:.1f}"


def percent_text(share: float | None) -> str:
    return "-" if share is None else "<0.1%" if 0 < share < 0.05 else f"{share:.1f}%"
