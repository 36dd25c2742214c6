"""Reads text in any of its forms, and cuts it into passages of tokens."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, cycle, islice
from pathlib import Path

from ptq.data import Data, names_code
from ptq.data.loading import MAX_GENERATED_SAMPLES
from ptq.data.scripts import script_function
from ptq.errors import DataError
from ptq.language.tokenizers import Tokenizer

_HELP = "give a UTF-8 .txt file, or in Python a list of strings"
_MAX_CHARACTERS = 1 << 20
_EXCERPTS = 256
"""Of a longer text, only this many stretches are tokenized."""


def read_text(data: Data) -> str:
    """One text, with an empty line between passages. A `str` is a path, as for other models."""
    if isinstance(data, str) and names_code(data):
        with script_function(data) as function:
            return read_text(function)
    if callable(data) and not isinstance(data, Iterable):
        return read_text(data())
    is_path = isinstance(data, str | os.PathLike)
    text = _file(Path(data)) if isinstance(data, str | os.PathLike) else _joined(data)
    if not text.strip():
        raise DataError(f"{data if is_path else 'the data'} holds no text; {_HELP}")
    return text


def _file(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot read {str(path)[:200]}: {error.strerror}; {_HELP}") from None
    except ValueError:
        raise DataError(f"{path} is not UTF-8 text, which a bundle takes; {_HELP}") from None


def _joined(data: object) -> str:
    is_listed = isinstance(data, Iterable) and not isinstance(data, Mapping | bytes)
    items = data if isinstance(data, Iterable) and is_listed else [data]
    passages = []
    for item in islice(items, MAX_GENERATED_SAMPLES):
        if not isinstance(item, str):
            raise DataError(f"a bundle takes text, not {type(item).__name__}; {_HELP}")
        passages.append(item)
    return "\n\n".join(passages)


def tokens_of(text: str, tokenizer: Tokenizer) -> list[int]:
    if len(text) > _MAX_CHARACTERS:
        starts = (i * len(text) // _EXCERPTS for i in range(_EXCERPTS))
        text = "\n\n".join(text[at : at + _MAX_CHARACTERS // _EXCERPTS] for at in starts)
    if not (tokens := tokenizer.encode(text)):
        raise DataError(f"the tokenizer finds no tokens in the text; {_HELP}")
    return tokens


def cut(tokens: Sequence[int], start: list[int], lengths: Sequence[int]) -> list[list[int]]:
    """Passages that begin with `start`, spread over the text. One that is too short repeats."""
    return [
        [*start, *islice(cycle(tokens), span.start, span.stop)][: len(span)]
        for span in spans(len(tokens), lengths)
    ]


def spans(total: int, lengths: Sequence[int]) -> list[range]:
    """Where `cut` takes its passages from a text of `total` tokens."""
    stretch = max(1, total / sum(lengths))
    starts = (int(place * stretch) for place in accumulate(lengths, initial=0))
    return [range(at, at + length) for at, length in zip(starts, lengths, strict=False)]
