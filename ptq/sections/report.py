"""The report on a bundle: all its models together, with repeated blocks folded."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ptq.analysis.folding import is_folded
from ptq.analysis.roles import LayerRole, find_roles
from ptq.evaluation.gate import Verdict
from ptq.formats.litertlm import Bundle, Section
from ptq.graph import Model
from ptq.ops import weights_of
from ptq.record import Record
from ptq.reports.quantization import BASES, OperatorReport, Report
from ptq.text import byte_size, counted

_LONGEST_BLOCK = 512


class Part(NamedTuple):
    """One model of a bundle, after its passes, and the report on it."""

    prepared: Model
    report: Report


class SectionOperator(OperatorReport):
    section: str
    signature: str | None
    """None inside a subgraph that operators call."""
    role: LayerRole | None
    weights: tuple[int, ...] | None
    """Their shape."""

    @property
    def cells(self) -> tuple[str, ...]:
        return self.type, self.role or "", "x".join(map(str, self.weights or ())), self.got


class SectionReport(Record):
    type: str
    name: str | None
    bytes_before: int
    bytes_after: int | None = None


class BundleReport(Report):
    operators: list[SectionOperator]  # type: ignore[assignment]
    sections: list[SectionReport]
    kl: float | None = None
    perplexity: float | None = None
    float_perplexity: float | None = None
    checked_tokens: int = 0

    @classmethod
    def of(
        cls, bundle: Bundle, models: Mapping[Section, Model], parts: Mapping[Section, Part]
    ) -> BundleReport:
        main = parts[bundle.main].report
        fields: dict[str, Any] = {"operators": [], "notes": [], "warnings": []}
        joined = cls(
            **dict(main) | fields,
            sections=[
                SectionReport(type=each.kind, name=each.name or None, bytes_before=each.nbytes)
                for each in bundle.sections
            ],
        )
        joined.bytes_before = bundle.size
        runtimes = filter(None, (part.report.needs_runtime for part in parts.values()))
        joined.needs_runtime = max(runtimes, key=lambda v: [*map(int, v.split("."))], default=None)
        for section, part in parts.items():
            report = part.report
            prefix = "" if report is main else f"{section.name}: "
            joined.operators += _located(part, section.name, models[section], prefix)
            joined.notes += [prefix + note for note in report.notes]
            joined.warnings += [prefix + warning for warning in report.warnings]
        return joined

    def record_text(self, verdict: Verdict, passages: int) -> None:
        """Takes the figures of a check on text."""
        self.record(verdict)
        assert self.accuracy and self.accuracy.perplexity
        perplexity = self.accuracy.perplexity
        self.checked_tokens, self.checked_samples = self.checked_samples, passages
        self.kl, self.accuracy = self.error[0].kl, None
        self.float_perplexity, self.perplexity = perplexity.original, perplexity.quantized

    def _sizes(self) -> Iterator[str]:
        yield from super()._sizes()
        models = [each for each in self.sections if each.name]
        for each in models if len(models) > 1 else ():
            before, after = byte_size(each.bytes_before), byte_size(each.bytes_after or 0)
            yield f"{each.name}: {before} -> {after}"

    def _errors(self) -> list[str]:
        extent = (
            f"{counted(self.checked_tokens, 'token')} in {counted(self.checked_samples, 'passage')}"
        )
        return [
            f"against the float model, on {extent}{BASES.get(self.checked_on, '')}",
            *map(str, self.error),
            f"perplexity {self.float_perplexity:.2f} -> {self.perplexity:.2f}",
        ]

    def _table(self) -> Iterator[str]:
        shown = [op for op in self.operators if op.weights or op.reasons or is_changed(op)]
        widths = [max(map(len, column)) for column in zip(*(op.cells for op in shown), strict=True)]
        for (section, signature), group in groupby(shown, lambda op: (op.section, op.signature)):
            yield ""
            yield f"{section}, {f'signature {signature}' if signature else 'called subgraphs'}"
            ops = list(group)
            for start, length, times in _runs([op.cells for op in ops]):
                for op in ops[start : start + length]:
                    cells = "  ".join(map(str.ljust, op.cells, widths)).rstrip()
                    yield f"{f'#{op.index}':>7} {'|' if times > 1 else ' '} {cells}"
                if times > 1:
                    last = ops[start + length * times - 1].index
                    yield f"{'':>7} + {counted(times - 1, 'more time')}, up to #{last}"
        yield ""


def is_changed(op: OperatorReport) -> bool:
    return op.is_quantized


def _located(part: Part, section: str, original: Model, prefix: str) -> Iterator[SectionOperator]:
    """What a pass adds has the number, and so the rules and the role, of what it serves."""
    roles, model = {op.number: role for op, role in find_roles(original).items()}, part.prepared
    keys = {op: entry.key or "main" for entry in model.entries for op in entry.subgraph.operators}
    ops = [op for op in model.operators if not is_folded(op)]
    for op, each in zip(ops, part.report.operators, strict=True):
        each.reasons = [prefix + reason for reason in each.reasons]
        yield SectionOperator(
            **dict(each),
            section=section,
            signature=keys.get(op),
            role=roles.get(op.number),
            weights=next((weights.tensor.shape for weights in weights_of(op)), None),
        )


def _runs(rows: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Splits rows into blocks: where each starts, its length, and how often it occurs in a row."""
    start = 0
    while start < len(rows):
        best = 1, 1
        for length in range(2, min(_LONGEST_BLOCK, (len(rows) - start) // 2) + 1):
            end = start + length
            while end < len(rows) and rows[end] == rows[end - length]:
                end += 1
            if (times := (end - start) // length) > 1 and times * length > best[0] * best[1]:
                best = length, times
        yield start, *best
        start += best[0] * best[1]
