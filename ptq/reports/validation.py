"""The result of `ptq validate`, with the error of each operator, as JSON and as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from ptq.analysis.roles import LayerRole
from ptq.errors import CheckError
from ptq.evaluation.evaluator import Comparison
from ptq.evaluation.gate import Gate
from ptq.evaluation.metrics import MAX_DB
from ptq.record import Record
from ptq.reports.quantization import DataRead
from ptq.text import byte_size, counted, listed, printable, shortened, table

_LISTED = 10

Side = Literal["input", "output", "weights"]


class LayerError(Record):
    """The error of one operator. An SNR is None where there is nothing to measure."""

    index: int
    """The operator's number in the float model."""
    type: str
    name: str
    precision: str
    own_snr_db: float | None
    """With the float model's inputs. It sums the errors of the weights and of the activations."""
    weights_snr_db: float | None
    activations_snr_db: float | None
    accumulated_snr_db: float
    clipped: float | None
    """Percent of the float model's values that lie outside the output's range."""
    range_used: float | None
    """Percent of the output's integer range."""
    rescaled: bool
    """A pass rescaled the output's channels. They are compared in the float model's units."""
    float_bytes: int
    bytes: int


class TensorHistogram(Record):
    """The float model's values, in equal bins, beside the range that was chosen for them."""

    index: int
    of: Side
    dtype: str
    extent: tuple[float, float]
    range: tuple[float, float]
    counts: list[int]


class Layers(Record):
    samples: int
    operators: list[LayerError]
    """The worst own error first."""
    unmatched: list[int]
    """The numbers, in the quantized model, of operators that the float model lacks."""
    worst: list[int]
    """The operators with a large error of their own."""
    advice: list[str] = Field(default_factory=list)
    """The causes of those errors."""
    rules: list[dict[str, Any]] = Field(default_factory=list)
    """Recipe rules that would lower them on the target."""
    rules_yaml: str = ""
    histograms: list[TensorHistogram]

    def warnings(self) -> list[str]:
        unmeasured = [op.index for op in self.operators if op.own_snr_db is None]
        gaps = {
            "of the quantized model, which the float model lacks": self.unmatched,
            "of the float model, which the numpy reference cannot run alone": unmeasured,
        }
        return [
            f"no own error is known for {counted(len(numbers), 'operator')} {why}: "
            + ", ".join(
                [*(f"#{n}" for n in numbers[:_LISTED]), *["..."] * (len(numbers) > _LISTED)]
            )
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
            for op in self.operators[:_LISTED]
        ]
        which = counted(len(self.operators), "operator")
        if len(self.operators) > _LISTED:
            which = f"The worst {_LISTED} of {which}"
        title = f"{which}, as SNR in dB on {counted(self.samples, 'sample')}:"
        parts = [f"{title}\n{table(headings, rows)}", "\n".join(self.advice)]
        if self.rules:
            parts.append(f"Add this to the end of your recipe's rules:\n{self.rules_yaml}")
        return "\n\n".join(parts)


class MatrixError(Record):
    """What one stored matrix or table of a language model costs."""

    section: str
    index: int
    """In the float model, the number of the last operator of `decode` that reads it."""
    indices: list[int]
    """The numbers of all that do, in every signature, for a rule to select."""
    type: str
    name: str
    role: LayerRole | None
    shape: tuple[int, ...]
    precision: str
    bytes: int
    kl: float
    """What it causes alone in the float model, with the rounding of a dynamic layer's inputs."""


class Matrices(Record):
    tokens: int
    operators: list[MatrixError]
    """The greatest divergence first."""
    unmatched: list[int]
    """The numbers, in the float model, of operators whose weights were not merely rounded."""

    @property
    def kl(self) -> float:
        return sum(matrix.kl for matrix in self.operators)

    def by_role(self) -> list[tuple[str, int, int, float]]:
        """For each role: how many matrices have it, their bytes, and their percent of the error."""
        roles = dict.fromkeys(matrix.role for matrix in self.operators)
        groups = {r or "other": [m for m in self.operators if m.role == r] for r in roles}
        return [
            (role, len(own), sum(m.bytes for m in own), sum(map(self.share, own)))
            for role, own in groups.items()
        ]

    def share(self, matrix: MatrixError) -> float:
        return 100 * matrix.kl / (self.kl or 1)

    def warnings(self) -> list[str]:
        if not self.unmatched:
            return []
        return [
            f"no error is known for {listed(f'#{n}' for n in self.unmatched)}: their weights were "
            "rotated or rescaled, and not as a built-in recipe does it"
        ]

    def __str__(self) -> str:
        if not self.operators:
            return "No quantized matrix could be measured."
        headings = [">#", "role", "shape", ">size", ">KL", ">share", "precision", "name"]
        rows = [
            (
                *(m.index, m.role, "x".join(map(str, m.shape)), byte_size(m.bytes)),
                *(f"{m.kl:.5f}", percent_text(self.share(m)), m.precision, shortened(m.name)),
            )
            for m in self.operators[:_LISTED]
        ]
        roles = ((r, n, byte_size(size), percent_text(s)) for r, n, size, s in self.by_role())
        title = (
            f"The worst {len(rows)} of {len(self.operators)} matrices, each alone in the float "
            f"model, on {counted(self.tokens, 'token')}:"
        )
        return "\n\n".join(
            [
                f"{title}\n{table(headings, rows)}",
                table(["role", ">matrices", ">size", ">share"], roles),
                f"Their KL adds up to {self.kl:.4f}. `ptq tune` spends bits by the same measure.",
            ]
        )


def decibel_text(figure: float | None) -> str:
    return "-" if figure is None else "exact" if figure >= MAX_DB else f"{figure:.1f}"


def percent_text(share: float | None) -> str:
    return "-" if share is None else "<0.1%" if 0 < share < 0.05 else f"{share:.1f}%"


class Validation(Comparison):
    data: DataRead
    backend: str
    float_bytes: int
    quantized_bytes: int
    min_snr_db: float | None
    layers: Layers | Matrices | None = None

    def check(self) -> None:
        """Raises CheckError if an output, or its small columns, are below `min_snr_db`."""
        gate = Gate(self.min_snr_db)
        worst = min((f for output in self.outputs for f in gate.stated(output)), default=None)
        if worst and worst.margin_db < 0:
            raise CheckError(worst.loss + self._hint())

    def figures(self) -> Iterator[tuple[str, str, str]]:
        """Yields rows of a label, the float model's figure, and the quantized model's."""
        yield "size", byte_size(self.float_bytes), byte_size(self.quantized_bytes)
        latency = self.latency_ms
        yield "latency", f"{latency.original:,.2f} ms", f"{latency.quantized:,.2f} ms"
        if accuracy := self.accuracy:
            yield "accuracy", f"{accuracy.original:.2f}%", f"{accuracy.quantized:.2f}%"

    def __str__(self) -> str:
        has_several = len({output.signature for output in self.outputs}) > 1
        lines = [f"{printable(f'{o.signature}/') * has_several}{o}" for o in self.outputs]
        parts = [
            f"Read {self.data}",
            "\n  ".join([f"{self._extent()} on {self.backend}", *lines]),
            table(["", ">float", ">quantized"], self.figures()),
        ]
        return "\n\n".join([*parts, str(self.layers)] if self.layers else parts)

    def _extent(self) -> str:
        return counted(self.samples, "sample")

    def _hint(self) -> str:
        return "" if self.layers else "; --layers shows where the error arises"


class LanguageValidation(Validation):
    """Of two bundles. `samples` counts passages, and `outputs` holds the logits.

    The latency is for one token, and the float model's is without XNNPACK, to save memory.
    """

    tokens: int
    context: int
    """The length of each passage."""
    kl: float
    """From the float model's prediction to the quantized one's, in nats a token."""
    kl_stderr: float
    perplexity: float
    float_perplexity: float
    top1_agreement: float
    """Percent of the tokens at which both find the same one most likely."""

    def figures(self) -> Iterator[tuple[str, str, str]]:
        yield "perplexity", f"{self.float_perplexity:.2f}", f"{self.perplexity:.2f}"
        yield next(super().figures())

    def _extent(self) -> str:
        passages = f"{counted(self.samples, 'passage')} of {self.context}"
        return f"{counted(self.tokens, 'token')} in {passages}"
