"""What quantization did, or would do: as data, and as a short summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from pydantic import Field, InstanceOf, SerializerFunctionWrapHandler, model_serializer

from ptq.analysis.folding import is_folded
from ptq.analysis.prequantized import is_conversion
from ptq.analysis.roles import LayerRole, find_roles
from ptq.analysis.structure import computes_in_integers
from ptq.data import Samples
from ptq.evaluation.gate import Basis, Verdict
from ptq.evaluation.labels import Accuracy
from ptq.evaluation.metrics import OutputError
from ptq.evaluation.timing import Timing
from ptq.export.firmware.footprint import Footprint
from ptq.graph import Model, Operator
from ptq.language.corpus import Corpus
from ptq.ops import FLOAT_PRECISION, Precision, precision_of, weights_of
from ptq.planning.choose import Choice
from ptq.record import Record
from ptq.targets import Status, Target
from ptq.text import byte_size, counted, listed, printable

_NO_FLOATS = "no float tensors"
_LISTED = 8
"""How many reasons for repairs the summary gives. The JSON has them all."""
_BASES: dict[Basis | None, str] = {
    "held-out": " held out from calibration",
    "made-up": " that ptq made up; real ones may give other figures",
}
_BUILT_IN_TEXT = " of ptq's own text, as there was none of yours to spare"
_GIVEN = "the file given, which is itself quantized"
_LARGE_BYTES = 4096
_LARGE_SHARE = 0.02
_LONGEST_BLOCK = 512
"""Operators in a repeated block that a plan shows only once."""
_BUNDLE_KEYS = "sections", "kl", "perplexity", "float_perplexity", "checked_tokens"
_BUNDLE_OPERATOR_KEYS = "section", "signature", "role", "weights"
"""These keys, and those above, are left out of the JSON for a .tflite file."""


class OperatorReport(Record):
    index: int
    """In the float model, as `ptq inspect` numbers it."""
    type: str
    name: str
    asked: str
    got: str
    reasons: list[str]
    """Why `got` differs from `asked`."""
    for_speed: bool = False
    """What was asked would run too, but slowly."""
    asked_precision: InstanceOf[Precision] | None = Field(default=None, exclude=True, repr=False)
    precision: InstanceOf[Precision] | None = Field(default=None, exclude=True, repr=False)
    """The values that `asked` and `got` spell out. None if the operator has no float tensors."""

    # Only in a bundle:
    section: str | None = None
    signature: str | None = None
    """None inside a subgraph that operators call."""
    role: LayerRole | None = None
    weights: tuple[int, ...] | None = None
    """The shape of its weights."""

    @property
    def is_quantized(self) -> bool:
        return self.precision not in (None, FLOAT_PRECISION)

    @property
    def key(self) -> tuple[int, str, str]:
        """Identifies it. The index alone does not: operators that a pass adds share theirs."""
        return self.index, self.type, self.name


class Repair(Record):
    """An operator that was widened, because the result failed the check."""

    index: int
    type: str
    name: str
    was: str
    got: str
    reason: str

    @classmethod
    def of(cls, old: Choice, new: Precision, reason: str) -> Repair:
        op, was, got = old.op, str(old.got), str(new)
        return cls(index=op.number, type=op.kind, name=op.name, was=was, got=got, reason=reason)


class SectionReport(Record):
    type: str
    name: str | None
    bytes_before: int
    bytes_after: int | None = None
    checked_samples: int = 0
    checked_on: Basis | None = None
    """Like the report's, for a model of a .task."""


class DataRead(Record):
    """How much data was read, and from what."""

    count: int
    unit: Literal["sample", "token"]
    source: str
    """With whatever was cut, padded or left out."""

    @classmethod
    def of(cls, samples: Samples) -> DataRead:
        return cls(count=len(samples.numbers), unit="sample", source=samples.origin.text)

    @classmethod
    def of_text(cls, text: Corpus) -> DataRead:
        return cls(count=len(text.tokens), unit="token", source=text.origin)

    def __str__(self) -> str:
        return f"{counted(self.count, self.unit)} from {self.source}"


class Report(Record):
    """What a recipe did to a model or a bundle, or in a plan, what it would do."""

    recipe: str
    target: str
    inputs: str
    outputs: str
    bytes_before: int
    bytes_after: int | None = None
    """None in a plan."""
    needs_runtime: str | None = None
    """The oldest TensorFlow Lite that computes the result correctly. None in a plan."""
    path: str | None = None
    """Where `ptq apply` wrote the model."""
    data: DataRead | None = None
    footprint: Footprint | None = None
    """Flash, arena and multiplications, if the target is a microcontroller."""
    operators: list[OperatorReport]
    repairs: list[Repair] = Field(default_factory=list)
    """The most sensitive operator first."""
    repaired_from_db: float | None = None
    repaired_because: str | None = None
    has_better_methods: bool = False
    """A repair gave it the methods of the accurate recipes."""
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    was_quantized: bool = False
    """The given model computed in integers, so all figures leave out its own error."""
    checked_samples: int = 0
    checked_on: Basis | None = None
    error: list[OutputError] = Field(default_factory=list)
    """For each output, against the float model on those samples."""
    accuracy: Accuracy | None = None
    """With labels."""
    timing: Timing | None = None
    """Of a checked result, if its target is LiteRT on a CPU."""

    # Only for a bundle:
    sections: list[SectionReport] = Field(default_factory=list)
    kl: float | None = None
    perplexity: float | None = None
    float_perplexity: float | None = None
    checked_tokens: int = 0

    @model_serializer(mode="wrap")
    def _serialized(self, serialize: SerializerFunctionWrapHandler) -> Any:
        fields = serialize(self)
        if not self.sections and self.kl is None:
            for key in _BUNDLE_KEYS:
                fields.pop(key, None)
            for op in fields.get("operators", ()):
                for key in _BUNDLE_OPERATOR_KEYS:
                    op.pop(key, None)
        return fields

    @property
    def quantizes_anything(self) -> bool:
        return any(op.is_quantized for op in self.operators)

    def emptied(self) -> Report:
        """A report on the same recipe, to which models have yet to be added."""
        kept = {key: getattr(self, key) for key in ("recipe", "target", "inputs", "outputs")}
        return Report(**kept, bytes_before=0, operators=[])

    def add_section(self, name: str, other: Report) -> None:
        """Adds the report on another model of the same file."""

        def prefixed(lines: list[str]) -> list[str]:
            return [f"{name}: {line}" for line in lines]

        self.operators += [
            op.model_copy(update={"reasons": prefixed(op.reasons)}) for op in other.operators
        ]
        self.notes += prefixed(other.notes)
        self.warnings += prefixed(other.warnings)
        self.data = self.data or other.data
        self.error += [each.within(name) for each in other.error]
        self.repairs += [
            r.model_copy(update={"reason": f"{name}: {r.reason}"}) for r in other.repairs
        ]
        if other.repaired_because and not self.repaired_because:
            self.repaired_because = f"in {name} {other.repaired_because}"
            self.repaired_from_db = other.repaired_from_db
        if other.checked_on and self.checked_on in (None, "made-up"):
            self.checked_samples, self.checked_on = other.checked_samples, other.checked_on
        runtimes = filter(None, (self.needs_runtime, other.needs_runtime))
        self.needs_runtime = max(runtimes, key=lambda v: [*map(int, v.split("."))], default=None)

    def record(self, verdict: Verdict) -> None:
        """Takes the figures of the check. Losses that the user has accepted become warnings."""
        found = verdict.comparison
        self.checked_samples, self.checked_on = found.samples, verdict.basis
        self.error, self.accuracy = found.outputs, found.accuracy
        self.warnings += [*found.warnings, *verdict.losses]

    def record_text(self, verdict: Verdict, passages: int) -> None:
        """Takes the figures of a check on text, in which each token was a sample."""
        self.record(verdict)
        assert self.accuracy and self.accuracy.perplexity
        perplexity = self.accuracy.perplexity
        self.checked_tokens, self.checked_samples = self.checked_samples, passages
        self.kl, self.accuracy = self.error[0].kl, None
        self.float_perplexity, self.perplexity = perplexity.original, perplexity.quantized

    def follow_repair(self, before: Report, verdict: Verdict, repairs: list[Repair]) -> None:
        """Relates this report, on a repaired model, to the one that failed with `verdict`."""
        self.recipe, self.repairs, self.was_quantized = before.recipe, repairs, before.was_quantized
        self.has_better_methods = before.has_better_methods
        self.repaired_from_db = before.repaired_from_db or verdict.comparison.least_snr_db
        self.repaired_because = before.repaired_because or (
            verdict.findings[0].loss
            if verdict.margin_db < 0
            else f"the result passes by only {verdict.margin_db:.1f} dB"
        )
        asked = {op.key: op for op in before.operators}
        reasons = {(each.index, each.name): [each.reason] for each in repairs}
        for op in self.operators:
            if old := asked.get(op.key):
                own = reasons.get((op.index, op.name)) or op.reasons or old.reasons
                op.asked, op.asked_precision = old.asked, old.asked_precision
                op.reasons = [] if op.precision == old.asked_precision else own

    def __str__(self) -> str:
        lines = [*self.lines_without_error(), *_titled("Error", self._errors())]
        return "\n".join(map(printable, lines))

    def lines_without_error(self) -> Iterator[str]:
        """The summary up to its last part, which gives the error against the float model."""
        if self.path:
            yield f"Wrote      {self.path}"
        yield f"Recipe     {self.recipe}, for {self.target}; {self.inputs} in, {self.outputs} out"
        if self.data:
            yield f"Data       {self.data}"
        if self.bytes_after is None:
            yield from self._folded_table() if self.sections else self._table()
        else:
            yield from _titled("Size", self._sizes())
            yield from self.footprint.lines(self.bytes_after) if self.footprint else ()
        if self.needs_runtime:
            yield f"Runtime    TensorFlow Lite {self.needs_runtime} or later"
        counts = Counter(op.got for op in self.operators).most_common()
        width = len(str(counts[0][1])) if counts else 0
        yield from _titled("Operators", [f"{count:>{width}}  {got}" for got, count in counts])
        yield from _titled("Fallbacks", self._fallbacks(for_speed=False))
        yield from _titled("For speed", self._fallbacks(for_speed=True))
        yield from _titled("Repairs", self._repairs())
        yield from _titled("Notes", self.notes)
        yield from _titled("Time", self.timing.lines() if self.timing else [])

    def _sizes(self) -> Iterator[str]:
        before, after = self.bytes_before, self.bytes_after or 0
        yield f"{byte_size(before)} -> {byte_size(after)} ({after / before:.0%})"
        models = [each for each in self.sections if each.name]
        for each in models if len(models) > 1 else ():
            old, new = byte_size(each.bytes_before), byte_size(each.bytes_after or 0)
            yield f"{each.name}: {old} -> {new}"

    def _errors(self) -> Iterator[str]:
        original = _GIVEN if self.was_quantized else "the float model"
        if not self.error:
            if self.bytes_after is not None:
                yield f"not measured; `ptq validate` compares the result with {original}"
            return
        if checked := [each for each in self.sections if each.checked_on]:
            for each in checked:
                extent = counted(each.checked_samples, "sample") + _BASES.get(each.checked_on, "")
                yield f"{each.name}, against {original}, on {extent}"
                yield from (str(e) for e in self.error if e.name.startswith(f"{each.name}: "))
            return
        extent = counted(self.checked_samples, "passage" if self.checked_tokens else "sample")
        basis = _BASES.get(self.checked_on, "")
        if self.checked_tokens:
            extent = f"{counted(self.checked_tokens, 'token')} in {extent}"
            basis = _BUILT_IN_TEXT if self.checked_on == "made-up" else basis
        yield f"against {original}, on {extent}{basis}"
        yield from map(str, self.error)
        if found := self.accuracy:
            yield f"accuracy {found.original:.1f}% -> {found.quantized:.1f}%"
        if self.perplexity is not None:
            yield f"perplexity {self.float_perplexity:.2f} -> {self.perplexity:.2f}"

    def _table(self) -> Iterator[str]:
        rows = [(f"#{op.index}", op.type, op.got, op.name) for op in self.operators]
        widths = [max((len(row[column]) for row in rows), default=0) for column in range(3)]
        yield ""
        for index, kind, got, name in rows:
            short = name if len(name) <= 40 else f"...{name[-37:]}"
            yield f"{index:>{widths[0]}}  {kind:<{widths[1]}}  {got:<{widths[2]}}  {short}"
        yield ""

    def _folded_table(self) -> Iterator[str]:
        """A table for each signature of a bundle, in which repeated blocks appear once."""
        shown = [op for op in self.operators if op.weights or op.reasons or op.is_quantized]
        widths = [max(map(len, column)) for column in zip(*map(_cells, shown), strict=True)]
        for (section, signature), group in groupby(shown, lambda op: (op.section, op.signature)):
            yield ""
            yield f"{section}, {f'signature {signature}' if signature else 'called subgraphs'}"
            ops = list(group)
            for start, length, times in _repeats([_cells(op) for op in ops]):
                for op in ops[start : start + length]:
                    cells = "  ".join(map(str.ljust, _cells(op), widths)).rstrip()
                    yield f"{f'#{op.index}':>7} {'|' if times > 1 else ' '} {cells}"
                if times > 1:
                    last = ops[start + length * times - 1].index
                    yield f"{'':>7} + {counted(times - 1, 'more time')}, up to #{last}"
        yield ""

    def _fallbacks(self, *, for_speed: bool) -> Iterator[str]:
        groups: dict[tuple[str, str, str], list[OperatorReport]] = {}
        repaired = {each.index for each in self.repairs}
        for op in self.operators:
            if op.reasons and op.for_speed == for_speed and op.index not in repaired:
                groups.setdefault((op.asked, op.got, "; ".join(op.reasons)), []).append(op)
        for (asked, got, reason), ops in groups.items():
            yield f"{_listed(ops)}: {got} instead of {asked}"
            yield f"  {reason}"

    def _repairs(self) -> Iterator[str]:
        groups: dict[tuple[str, str], list[Repair]] = {}
        for each in self.repairs:
            groups.setdefault((each.got, each.reason), []).append(each)
        if self.repaired_because:
            yield f"with the recipe alone, {self.repaired_because}"
        if self.has_better_methods:
            yield "so ptq took the methods of the accurate recipes, at the same precision"
        if groups:
            opening = "and then" if self.has_better_methods else "so ptq"
            yield f"{opening} widened {counted(len(self.repairs), 'operator')}"
        for (got, reason), ops in list(groups.items())[:_LISTED]:
            yield f"{_listed(ops)}: {got}"
            yield f"  {reason}"
        if rest := [op for ops in list(groups.values())[_LISTED:] for op in ops]:
            yield f"{_listed(rest)} were less sensitive; --json has their reasons"


def _cells(op: OperatorReport) -> tuple[str, ...]:
    return op.type, op.role or "", "x".join(map(str, op.weights or ())), op.got


def _repeats(rows: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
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


def _listed(ops: Sequence[OperatorReport | Repair]) -> str:
    return listed(f"#{op.index} {op.type}" for op in ops)


def _titled(title: str, lines: Iterable[str]) -> Iterator[str]:
    return (f"{'' if number else title:<11}{line}" for number, line in enumerate(lines))


def operator_reports(model: Model, choices: dict[Operator, Choice]) -> list[OperatorReport]:
    def described(op: Operator) -> OperatorReport:
        choice = choices.get(op)
        existing = precision_of(op) if computes_in_integers(op) else None
        asked, got = (choice.asked, choice.got) if choice else (existing, existing)
        return OperatorReport(
            index=op.number,
            type=op.custom_code or op.kind,
            name=op.name,
            asked=str(asked or _NO_FLOATS),
            got=str(got or _NO_FLOATS),
            asked_precision=asked,
            precision=got,
            reasons=choice.reasons if choice and choice.got != choice.asked else [],
            for_speed=bool(choice and choice.is_for_speed),
        )

    return list(map(described, _reported(model)))


def locate_operators(report: Report, section: str, original: Model, prepared: Model) -> None:
    """Fills in the fields that operators have only in a bundle. `prepared` is after the passes."""
    # An operator that a pass adds has the number, and so the role, of the one that it serves.
    roles = {op.number: role for op, role in find_roles(original).items()}
    keys = {op: e.key or "main" for e in prepared.entries for op in e.subgraph.operators}
    for op, record in zip(_reported(prepared), report.operators, strict=True):
        record.section, record.signature, record.role = section, keys.get(op), roles.get(op.number)
        record.weights = next((weights.tensor.shape for weights in weights_of(op)), None)


def _reported(model: Model) -> list[Operator]:
    return [op for op in model.operators if not (is_folded(op) or is_conversion(op))]


def slow_operators(choices: dict[Operator, Choice], target: Target) -> list[str]:
    """A note for each reason for which the target runs operators slowly."""
    verdicts = (target.check(op, choice.got) for op, choice in choices.items() if target.slow)
    counts = Counter(why for status, why in verdicts if status is Status.SLOW)
    return [f"Slow on {target.name}, for {counted(n, 'operator')}: {w}." for w, n in counts.items()]


def large_float_constants(result: Model, choices: dict[Operator, Choice]) -> list[str]:
    """Notes on large constants that stay float32, where no rule or fallback explains it."""
    explained = {c.op.number for c in choices.values() if c.reasons or c.settings.mode == "float"}
    stored = {t.buffer: t for graph in result.subgraphs for t in graph.tensors if t.buffer}
    least = max(_LARGE_BYTES, _LARGE_SHARE * sum(buffer.nbytes for buffer in stored))
    return [
        f"{tensor} ({byte_size(buffer.nbytes)}) stays float32: {reader} reads it, and no narrower "
        "type is both exact enough and of use on the target."
        for buffer, tensor in stored.items()
        if tensor.is_float and buffer.nbytes >= least
        for reader in tensor.readers[:1]
        if reader.number not in explained
    ]
