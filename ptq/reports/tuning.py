"""What tuning tried and chose: as data, and as a short summary."""

from __future__ import annotations

from collections.abc import Iterator

from ptq.evaluation.gate import Basis
from ptq.record import Record
from ptq.reports.quantization import Report
from ptq.text import counted, printable, table

_TEXT_BASES: dict[Basis | None, str] = {
    "held-out": " held back from calibration",
    "made-up": " of ptq's own text, as there was none of yours to spare",
}


class Point(Record):
    """One model that was tried."""

    bytes: int
    snr_db: float
    """Of the worst output, on samples that were held back."""
    drop: float | None
    """Of top-1 accuracy in points, or of the user's metric."""
    kl: float | None = None
    """Of a language model, in nats a token."""
    arena_bytes: int | None = None
    """Where the target is a microcontroller."""
    meets_goal: bool
    is_start: bool
    is_chosen: bool
    changes: str
    """From the starting recipe."""

    @property
    def remark(self) -> str:
        words = {"chosen": self.is_chosen, "start": self.is_start, "misses": not self.meets_goal}
        return ", ".join(word for word, holds in words.items() if holds)


class Tuning(Record):
    goal: str
    bytes: int
    snr_db: float
    drop: float | None
    kl: float | None = None
    arena_bytes: int | None = None
    samples: int
    """The chosen model is calibrated on all of them. For a language model, both count tokens."""
    held_back_samples: int
    """Each was evaluated on a model of the same recipe that was calibrated without it."""
    points: list[Point]
    """By size."""
    recipe: str
    """As YAML."""
    report: Report

    @property
    def basis(self) -> str:
        if self.kl is not None:
            basis = _TEXT_BASES.get(self.report.checked_on, "")
            return f"on {counted(self.held_back_samples, 'token')}{basis}"
        return (
            f"on {counted(self.held_back_samples, 'sample')} held back from calibration, a fold at "
            f"a time; the model itself is calibrated on all {self.samples}"
        )

    def __str__(self) -> str:
        has_drop, has_arena = self.drop is not None, self.arena_bytes is not None
        has_kl = self.kl is not None
        rows = (
            [f"{p.bytes:,}"]
            + ([f"{p.arena_bytes:,}"] if has_arena else [])
            + [f"{p.snr_db:.1f} dB"]
            + ([f"{p.drop:.3g}"] if has_drop else [])
            + ([f"{p.kl:.4f}"] if has_kl else [])
            + [p.remark, p.changes]
            for p in self.points
        )
        headings = [">bytes", *[">arena"] * has_arena, ">SNR", *[">drop"] * has_drop]
        points = table([*headings, *[">KL"] * has_kl, "", "operators changed"], rows)
        return "\n\n".join([points, "\n".join(map(printable, self._lines()))])

    def _lines(self) -> Iterator[str]:
        yield from self.report.lines_without_error()
        drop = "" if self.drop is None else f", drop {self.drop:.3g}"
        arena = "" if self.arena_bytes is None else f", an arena of {self.arena_bytes:,}"
        error = f"SNR {self.snr_db:.1f} dB" if self.kl is None else f"KL {self.kl:.4f}"
        yield f"Goal       {self.goal}"
        yield f"Reached    {self.bytes:,} bytes{arena}, {error}{drop}"
        yield f"Evaluated  {self.basis}"
