"""A bundle's own tokenizer, and the tokens that start and stop its texts."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ptq.bundle import EXTRA, Bundle, Section
from ptq.errors import Error, ModelError
from ptq.extras import extra
from ptq.language.metadata import llm_metadata

_LENGTH_BYTES = 8


class _Vocabulary(NamedTuple):
    size: int
    encode: Callable[[str], list[int]]
    token: Callable[[str], int | None]
    """The token that is spelled so. It finds control tokens, which no text is encoded as."""


def _hugging_face(content: bytes) -> _Vocabulary:
    kind = extra("tokenizers", EXTRA).Tokenizer
    settings = kind.from_str(zlib.decompress(content[_LENGTH_BYTES:]).decode())
    settings.truncation = settings.padding = None
    native = settings.compile()
    return _Vocabulary(
        native.get_vocab_size(),
        lambda text: native.encode(text, add_special_tokens=False).ids,
        native.token_to_id,
    )


def _sentencepiece(content: bytes) -> _Vocabulary:
    native = extra("sentencepiece", EXTRA).SentencePieceProcessor()
    native.load_from_serialized_proto(content)

    def token(piece: str) -> int | None:
        found: int = native.piece_to_id(piece)
        return found if native.id_to_piece(found) == piece else None

    return _Vocabulary(native.vocab_size(), native.encode, token)


_KINDS = {"SP_Tokenizer": _sentencepiece, "HF_Tokenizer_Zlib": _hugging_face}


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self._vocabulary = _vocabulary(bundle)
        self.size, self.encode = self._vocabulary.size, self._vocabulary.encode
        metadata = llm_metadata(bundle)
        self.start = self._tokens(metadata.start_token)
        """What LiteRT-LM puts before every prompt; for some models, nothing."""
        self.stops = [ids[0] for ids in map(self._tokens, metadata.stop_tokens) if len(ids) == 1]

    def _tokens(self, stated: Any) -> list[int]:
        if not stated.token_str:
            return [token for token in stated.token_ids.ids if token >= 0]
        token = self._vocabulary.token(stated.token_str)
        return self.encode(stated.token_str) if token is None else [token]


def tokenizer_of(bundle: Bundle) -> Section | None:
    """The main model's tokenizer, or else one that names no model."""
    found = (bundle.find(kind, name) for name in (bundle.main.name, "") for kind in _KINDS)
    return next(filter(None, found), None)


def _vocabulary(bundle: Bundle) -> _Vocabulary:
    if (section := tokenizer_of(bundle)) is None:
        raise ModelError(
            f"{bundle.label} has no tokenizer for {bundle.main.name}, so it cannot be run on text; "
            "add one to the bundle, or use a recipe like int8-dynamic, without data"
        )
    try:
        return _KINDS[section.kind](bundle.content(section)[:])
    except Error:
        raise
    except Exception as error:  # Hugging Face's library raises nothing narrower.
        raise ModelError(
            f"{bundle.label_of(section)} is damaged ({str(error)[:200]}); "
            "export or download it again"
        ) from None
