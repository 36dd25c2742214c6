"""Reads text, encodes it with a model's tokenizer, and cuts it into passages."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any

from ptq.data import Data, names_code
from ptq.data.loading import MAX_GENERATED_SAMPLES, script_function
from ptq.data.vocabulary import Vocabulary, hugging_face, load_vocabulary, parsed, sentencepiece
from ptq.errors import DataError, ModelError
from ptq.formats.container import Section
from ptq.formats.litertlm import Bundle
from ptq.language.calls import llm_metadata

_LENGTH_BYTES = 8

_HELP = "give a UTF-8 .txt file, or in Python a list of strings"
_MAX_CHARACTERS = 1 << 20
_EXCERPTS = 256
"""A text above `_MAX_CHARACTERS` is sampled in this many excerpts."""

_KINDS: dict[str, Callable[[bytes], Vocabulary]] = {
    "SP_Tokenizer": sentencepiece,
    "HF_Tokenizer_Zlib": lambda content: hugging_face(zlib.decompress(content[_LENGTH_BYTES:])),
}


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self._vocabulary = load_vocabulary(bundle.tokenizer) if bundle.tokenizer else _own(bundle)
        self.size, self.encode = self._vocabulary.size, self._vocabulary.encode
        self.start, self.stops = self._vocabulary.start, self._vocabulary.special
        """What comes before every prompt, which may be nothing, and the tokens that end a text."""
        if bundle.is_archive:  # LiteRT-LM goes by the metadata alone.
            metadata = llm_metadata(bundle)
            stops = map(self._tokens, metadata.stop_tokens)
            self.start = self._tokens(metadata.start_token)
            self.stops = [ids[0] for ids in stops if len(ids) == 1]

    def _tokens(self, stated: Any) -> list[int]:
        if not stated.token_str:
            return [token for token in stated.token_ids.ids if token >= 0]
        token = self._vocabulary.token(stated.token_str)
        return self.encode(stated.token_str) if token is None else [token]


def tokenizer_of(bundle: Bundle) -> Section | None:
    """The main model's tokenizer in the file, or else one that names no model."""
    found = (bundle.find(kind, name) for name in (bundle.main.name, "") for kind in _KINDS)
    return next(filter(None, found), None)


def _own(bundle: Bundle) -> Vocabulary:
    if (section := tokenizer_of(bundle)) is None:
        whose = f" for {bundle.main.name}" * bundle.is_archive
        raise ModelError(
            f"{bundle.label} has no tokenizer{whose}, so it cannot be run on text; "
            "give one with --tokenizer, or use a recipe like int8-dynamic, without data"
        )
    problem = f"{bundle.label_of(section)} is damaged", "export or download it again"
    return parsed(_KINDS[section.kind], bundle.content(section)[:], *problem)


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
        raise DataError(
            f"{path} is not UTF-8 text, which a model with a tokenizer takes; {_HELP}"
        ) from None


def _joined(data: object) -> str:
    is_listed = isinstance(data, Iterable) and not isinstance(data, Mapping | bytes)
    items = data if isinstance(data, Iterable) and is_listed else [data]
    passages = []
    for item in islice(items, MAX_GENERATED_SAMPLES):
        if not isinstance(item, str):
            raise DataError(
                f"a model with a tokenizer takes text, not {type(item).__name__}; {_HELP}"
            )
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
