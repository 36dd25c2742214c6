"""The result of `ptq validate`."""

from __future__ import annotations

from collections.abc import Iterator

from ptq.errors import CheckError
from ptq.evaluation.evaluator import Comparison
from ptq.evaluation.gate import Gate
from ptq.evaluation.layers.records import Layers
from ptq.text import byte_size, counted, printable, table


class Validation(Comparison):
    backend: str
    float_bytes: int
    quantized_bytes: int
    min_snr_db: float | None
    layers: Layers | None = None

    def check(self) -> None:
        """Raises CheckError if an output, or its small columns, are below `min_snr_db`."""
        gate = Gate(self.min_snr_db)
        worst = min((f for output in self.outputs for f in gate.stated(output)), default=None)
        if worst and worst.margin_db < 0:
            raise CheckError(worst.loss + self._hint())

    def figures(self) -> Iterator[tuple[str, str, str]]:
        """A label, and its figure for the float and the quantized model."""
        yield "size", byte_size(self.float_bytes), byte_size(self.quantized_bytes)
        latency = self.latency_ms
        yield "latency", f"{latency.original:,.2f} ms", f"{latency.quantized:,.2f} ms"
        if accuracy := self.accuracy:
            yield "accuracy", f"{accuracy.original:.2f}%", f"{accuracy.quantized:.2f}%"

    def __str__(self) -> str:
        has_several = len({output.signature for output in self.outputs}) > 1
        lines = [f"{printable(f'{o.signature}/') * has_several}{o}" for o in self.outputs]
        parts = [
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
    kl: float
    """From the float model's prediction to the quantized one's, in nats a token."""
    perplexity: float
    float_perplexity: float
    top1_agreement: float
    """Percent of the tokens at which both find the same one most likely."""

    def figures(self) -> Iterator[tuple[str, str, str]]:
        yield "perplexity", f"{self.float_perplexity:.2f}", f"{self.perplexity:.2f}"
        yield next(super().figures())

    def _extent(self) -> str:
        return f"{counted(self.tokens, 'token')} in {counted(self.samples, 'passage')}"

    def _hint(self) -> str:
        return ""
