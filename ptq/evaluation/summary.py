"""The result of `ptq validate`."""

from __future__ import annotations

from collections.abc import Iterator

from ptq.errors import CheckError
from ptq.evaluation.comparison import Comparison
from ptq.evaluation.layers.records import Layers
from ptq.text import byte_size, counted, printable, table


class Validation(Comparison):
    backend: str
    float_bytes: int
    quantized_bytes: int
    min_snr_db: float | None
    layers: Layers | None

    def check(self) -> None:
        """Raises CheckError if an output is below `min_snr_db`."""
        worst = min(self.outputs, key=lambda output: output.snr_db)
        if self.min_snr_db is not None and worst.snr_db < self.min_snr_db:
            hint = "" if self.layers else "; --layers shows where the error arises"
            raise CheckError(
                f"the output {worst.name!r} has an SNR of {worst.snr_db:.2f} dB, "
                f"below the required {self.min_snr_db:g} dB{hint}"
            )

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
            "\n  ".join([f"{counted(self.samples, 'sample')} on {self.backend}", *lines]),
            table(["", ">float", ">quantized"], self.figures()),
        ]
        return "\n\n".join([*parts, str(self.layers)] if self.layers else parts)
