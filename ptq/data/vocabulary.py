"""Loads a tokenizer: Hugging Face's tokenizer.json, or a SentencePiece model."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ptq.errors import Error, ModelError, extra
from ptq.formats.litertlm import EXTRA

_PAD_TOKENS = ("[PAD]", "<pad>")


class Vocabulary(NamedTuple):
    size: int
    encode: Callable[[str], list[int]]
    token: Callable[[str], int | None]
    """The token that is spelled so. It finds control tokens, which no text is encoded as."""
    special: list[int]
    start: list[int]
    """What the tokenizer itself would put before a text."""
    end: list[int]
    """What it would put after one."""
    pad: int
    pads_left: bool = False
    max_length: int | None = None


def hugging_face(content: bytes) -> Vocabulary:
    library, text = extra("tokenizers", EXTRA), content.decode("utf-8-sig")
    stated = json.loads(text)
    if "model" not in stated:
        raise ValueError("it has no key 'model'")
    try:
        native = library.Tokenizer.from_str(text)
        if hasattr(native, "compile"):  # From tokenizers 1.0 on.
            native.truncation = native.padding = None
            native = native.compile()
        else:
            native.no_truncation()
            native.no_padding()
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(
            f"tokenizers {library.__version__} cannot load the tokenizer ({str(error)[:200]}); "
            "install the version that saved it"
        ) from None

    def encode(text: str, *, is_framed: bool = False) -> list[int]:
        return list(native.encode(text, add_special_tokens=is_framed).ids)

    plain, framed = encode("a"), encode("a", is_framed=True)
    start = list(takewhile(lambda token: token not in plain, framed))
    padding = stated.get("padding") or {}
    usual_pad = next(filter(None, map(native.token_to_id, _PAD_TOKENS)), 0)
    return Vocabulary(
        size=native.get_vocab_size(),
        encode=encode,
        token=native.token_to_id,
        special=[each["id"] for each in stated.get("added_tokens") or () if each.get("special")],
        start=start,
        end=framed[len(start) + len(plain) :],
        pad=padding.get("pad_id", usual_pad),
        pads_left=padding.get("direction") == "Left",
        max_length=(stated.get("truncation") or {}).get("max_length"),
    )


def sentencepiece(content: bytes) -> Vocabulary:
    native = extra("sentencepiece", EXTRA).SentencePieceProcessor()
    native.load_from_serialized_proto(content)

    def token(piece: str) -> int | None:
        found: int = native.piece_to_id(piece)
        return found if native.id_to_piece(found) == piece else None

    start, special = ([each] * (each >= 0) for each in (native.bos_id(), native.eos_id()))
    pad = max(native.pad_id(), 0)
    return Vocabulary(native.vocab_size(), native.encode, token, special, start, [], pad)


def load_vocabulary(path: Path) -> Vocabulary:
    fix = "give Hugging Face's tokenizer.json, or a SentencePiece model"
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the tokenizer {path}: {error.strerror}; {fix}") from None
    is_json = content.removeprefix(BOM_UTF8).lstrip()[:1] in (b"{", b"")
    parse = hugging_face if is_json else sentencepiece
    return parsed(parse, content, f"{path} is no tokenizer", fix)


def parsed(
    parse: Callable[[bytes], Vocabulary], content: bytes, problem: str, fix: str
) -> Vocabulary:
    """`parse(content)`. If that fails, it raises ModelError with the `problem` and the `fix`."""
    try:
        return parse(content)
    except Error:
        raise
    except Exception as error:  # Hugging Face's library raises nothing narrower.
        raise ModelError(f"{problem} ({str(error)[:200]}); {fix}") from None
