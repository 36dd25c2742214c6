"""Turns text into samples of a bundle's main model, and into passages to score it on.

The calls of one passage follow each other and share a number. They lack the caches, which pass
from call to call and start as zeros. No row is padded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ptq.data import Data, Sample, Samples
from ptq.data.text import read_text
from ptq.errors import DataError, ModelError
from ptq.files import Scratch
from ptq.formats.litertlm import Bundle
from ptq.graph import Model
from ptq.isolation import RuntimeFailure, isolated
from ptq.language.calls import Calls, Step
from ptq.language.chat import ChatTemplate
from ptq.language.driver import Driver, write_passages
from ptq.language.text import Tokenizer, cut, spans, tokens_of
from ptq.progress import announce

CALIBRATION_TOKENS = 8192
"""The most tokens that calibration reads. A shorter text is read once."""
WRITTEN_TOKENS = 6144
"""How many tokens the model writes for itself, when there is no text. Each takes a call."""
PREFILLED_TOKENS = 128
"""How many tokens start a calibration passage, rounded down to whole prefill chunks."""
DECODED_SHARE = 0.125
"""For each prefilled token, this many follow through `decode`, which alone has the last layers."""

SCORED_PASSAGE_TOKENS = 128
"""The length of a scored passage. Its first half is the prompt, and the rest is predicted."""
VALIDATED_PASSAGES = 16
CHECKED_PASSAGES = 4
MADE_UP_BYTES = 1.2e9
"""Without the user's text, this divided by the bundle's size gives the passages to check."""


Item = TypeVar("Item")

PROSE = Path(__file__).with_name("prose.txt")
"""Ordinary English, to check a model on where the user has no text to spare."""


class Passage(NamedTuple):
    prompt: list[int]
    scored: list[int]
    """The tokens that follow, each to be predicted from all before it."""


@dataclass
class Corpus:
    """Tokens, and the float model that they are for."""

    bundle: Bundle
    calls: Calls
    start: list[int]
    tokens: list[int]
    written: list[list[int]] | None = None
    """The passages, if the model wrote them."""
    origin: str = ""
    """What a summary says that the text was read from."""

    @classmethod
    def read(cls, bundle: Bundle, model: Model, data: Data) -> Corpus:
        text, origin = read_text(data, ChatTemplate(bundle))
        calls, tokenizer = Calls(bundle, model), Tokenizer(bundle)
        tokens = tokens_of(text, tokenizer)
        if (last := max(tokenizer.start + tokens)) >= calls.vocabulary:
            raise ModelError(
                f"the tokenizer of {bundle.label} gives the token {last}, and its model knows "
                f"only {calls.vocabulary}; export it again"
            )
        return cls(bundle, calls, tokenizer.start, tokens, origin=origin)

    @classmethod
    def write(cls, bundle: Bundle, model: Model, writer: Callable[[], Bundle]) -> Corpus:
        """Text that the model writes itself. `writer` gives this bundle, or a faster copy."""
        calls, start = Calls(bundle, model), Tokenizer(bundle).start
        lengths = [_length(steps) for steps in _schedule(calls, WRITTEN_TOKENS)]
        passages = []
        for passage in _driven(write_passages, writer(), lengths):
            passages.append(passage)
            announce("Writing text", len(passages), len(lengths))
        tokens = [token for passage in passages for token in passage[len(start) :]]
        return cls(bundle, calls, start, tokens, passages)

    def samples(self, schedule: list[list[Step]] | None = None) -> Samples:
        """The calibration's samples, or passages with the calls of another `schedule`."""
        schedule = schedule or self._schedule()
        passages = self.written or cut(self.tokens, self.start, list(map(_length, schedule)))
        entries = [[step.entry for step in steps] for steps in schedule]
        return Samples.spool(_driven(_samples, self.bundle, entries, passages))

    def unused(self) -> Corpus | None:
        """The text that `samples` leaves out, if it is enough to evaluate a model on."""
        used = {
            at for span in spans(len(self.tokens), [*map(_length, self._schedule())]) for at in span
        }
        tokens = [token for at, token in enumerate(self.tokens) if at not in used]
        is_enough = len(tokens) >= CHECKED_PASSAGES * SCORED_PASSAGE_TOKENS
        return replace(self, tokens=tokens) if is_enough and not self.written else None

    def scored(self, most: int, context: int, length: int = SCORED_PASSAGE_TOKENS) -> list[Passage]:
        """The first passages of the text, for this model and one with room for `context` tokens."""
        room = min(context, self.calls.context, len(self.start) + len(self.tokens))
        if (length := min(length, room)) < 2:
            raise DataError("the text is a single token, so nothing can be predicted; give more")
        count = max(1, min(most, len(self.tokens) // length))
        passages = cut(self.tokens[: count * length], self.start, [length] * count)
        given = min(length // 2 + 1, length - 1)
        return [Passage(each[:given], each[given:]) for each in passages]

    def _schedule(self) -> list[list[Step]]:
        budget = min(len(self.tokens), CALIBRATION_TOKENS)
        return _schedule(self.calls, WRITTEN_TOKENS if self.written else budget)


def _schedule(calls: Calls, budget: int) -> list[list[Step]]:
    """The calls of each passage. Every signature gets one, and then an equal share of tokens."""
    kinds = [_steps(calls, step) for step in calls.chunks]
    if all(calls.decode not in steps for steps in kinds):
        kinds.append(_steps(calls, calls.decode))
    schedule, used = list(kinds), [_length(steps) for steps in kinds]
    while sum(used) + _length(kinds[least := used.index(min(used))]) <= budget:
        schedule.append(kinds[least])
        used[least] += _length(kinds[least])
    return schedule


def _steps(calls: Calls, chunk: Step) -> list[Step]:
    wanted = min(PREFILLED_TOKENS, int(calls.context / (1 + DECODED_SHARE)))
    steps = [chunk] * max(1, wanted // chunk.length)
    decoded = max(1, round(_length(steps) * DECODED_SHARE))
    return steps + [calls.decode] * min(decoded, calls.context - _length(steps))


def _length(steps: list[Step]) -> int:
    return sum(step.length for step in steps)


def _samples(
    bundle: Bundle, folder: Path, entries: list[list[int]], passages: list[list[int]]
) -> Iterator[Sample]:
    driver = Driver(bundle, folder)
    steps = {step.entry: step for step in (driver.calls.decode, *driver.calls.chunks)}
    for number, tokens in enumerate(passages):
        at = 0
        for step in map(steps.__getitem__, entries[number]):
            yield Sample(number, step.entry, driver.inputs(step, tokens[at : at + step.length], at))
            at += step.length


def _driven(work: Callable[..., Iterable[Item]], bundle: Bundle, *args: Any) -> Iterator[Item]:
    scratch = Scratch()
    try:
        yield from isolated(work, bundle, scratch.path, *args)
    except RuntimeFailure as failure:
        raise ModelError(
            f"LiteRT cannot run {bundle.label}: {failure}; "
            "recipes such as int8-dynamic, without data, do not run it"
        ) from None
