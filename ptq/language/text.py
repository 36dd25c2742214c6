"""A language model's tokenizer, and the passages that its tokens are cut into."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, islice
from typing import Any

from ptq.data.encoders import is_encoder
from ptq.data.text import TEXT_HELP
from ptq.data.vocabulary import Vocabulary, hugging_face, load_vocabulary, parsed, sentencepiece
from ptq.errors import DataError, ModelError
from ptq.files import PathLike
from ptq.formats.container import Container, Section
from ptq.formats.litertlm import BareModel, Bundle
from ptq.formats.opening import open_container
from ptq.language.calls import llm_metadata

_LENGTH_BYTES = 8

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
    return parsed(_KINDS[section.kind], bytes(bundle.content(section).memory()), *problem)


def open_for_text(
    source: PathLike | bytes, tokenizer: PathLike | None
) -> tuple[Container, PathLike | None]:
    """Opens a file of models. Also returns the tokenizer if it is for an encoder.

    A language model keeps its tokenizer, as a `Bundle`. For an encoder, texts are samples.
    """
    file = open_container(source, tokenizer)
    if isinstance(file, BareModel) and is_encoder(file.model(file.main)):
        return open_container(source), file.tokenizer
    return file, None


def tokens_of(text: str, tokenizer: Tokenizer) -> list[int]:
    if not (tokens := tokenizer.encode(text)):
        raise DataError(f"the tokenizer finds no tokens in the text; {TEXT_HELP}")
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
