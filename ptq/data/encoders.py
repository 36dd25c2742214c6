"""Turns texts into samples of a model that takes token ids and a mask, such as BERT."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ptq.data.feeding import ANY_SIZE, Feeder
from ptq.data.reading import Example, Remarks
from ptq.data.text import documents
from ptq.data.vocabulary import Vocabulary, load_vocabulary
from ptq.errors import DataError, ModelError
from ptq.files import PathLike
from ptq.graph import Array, Model, Signature, Tensor

TextRole = Literal["ids", "mask", "segments", "positions"]

_ROLE_NAMES: dict[TextRole, str] = {
    "mask": "mask",
    "segments": "type|segment",
    "positions": "pos",
    "ids": "ids|token",
}
_LOOKUPS = {"GATHER": (0, 1), "GATHER_ND": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}
"""The operands that are the table and the indices."""
_LAYERS = ("BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED", "SOFTMAX")
_MOST_SEGMENTS = 16
_OPEN_LENGTH = 512
"""The most tokens for an input of any length, unless the tokenizer states a limit."""


@dataclass(frozen=True)
class Texts:
    """Text in any form, and the tokenizer of the encoder that it is for."""

    data: Any
    tokenizer: PathLike


def is_encoder(model: Model) -> bool:
    """Whether a model takes a whole text at once, and gives something else than the next tokens."""
    entries = {entry.key: (entry, roles) for entry in model.entries if (roles := _roles(entry))}
    for entry, roles in entries.values():
        tokens = _table_rows(entry.inputs[roles["ids"]])
        widths = [t.shape[-1] for t in entry.outputs.values() if len(t.shape) > 2]
        # A head may be padded to a rounder size than the table.
        if any(not tokens or abs(width - tokens) <= tokens / 20 for width in widths):
            return False
    return bool(entries) and len(entries) == sum(bool(entry.inputs) for entry in model.entries)


def text_examples(texts: Texts, feeder: Feeder, remarks: Remarks) -> Iterator[Example]:
    """A sample for each text that is not blank, cut or padded to the length of the inputs."""
    roles = {i: found for i, entry in enumerate(feeder.entries) if (found := _roles(entry))}
    if not roles:
        raise ModelError(
            "the model does not take token ids with a mask; leave out --tokenizer, and give the "
            "samples as arrays"
        )
    vocabulary = load_vocabulary(Path(texts.tokenizer))
    inputs = {i: feeder.entries[i].inputs[names["ids"]] for i, names in roles.items()}
    lengths = {i: tensor.open_shape[-1] for i, tensor in inputs.items()}
    known = min(filter(None, map(_table_rows, inputs.values())), default=None)
    if known and vocabulary.size < known / 2:
        raise DataError(_other_tokenizer(texts, f"has {vocabulary.size:,} tokens", known))
    for number, document in enumerate(documents(texts.data, remarks)):
        if not (text := document.text().strip()):
            remarks.count(not document.is_line, "empty text", "left out")
            continue
        tokens = vocabulary.encode(text.encode(errors="replace").decode())
        if known and (last := max(tokens, default=0)) >= known:
            raise DataError(_other_tokenizer(texts, f"gives the token {last}", known))
        feeds, is_cut = {}, False
        for i, names in roles.items():
            values, is_cut = _encoded(tokens, lengths[i], vocabulary)
            feeds[i] = {name: values[role] for role, name in names.items()}
        remarks.count(is_cut, "long text", "cut to the input's length")
        yield Example(feeds, f"text {number}", document.label, document.file)


def _encoded(
    tokens: list[int], length: int, vocabulary: Vocabulary
) -> tuple[dict[TextRole, Array], bool]:
    """The values for each role, and whether the text was too long."""
    most = (vocabulary.max_length or _OPEN_LENGTH) if length == ANY_SIZE else length
    room = max(most - len(vocabulary.start) - len(vocabulary.end), 0)
    ids = [*vocabulary.start, *tokens[:room], *vocabulary.end]
    missing = max(length - len(ids), 0)
    padding = (missing, 0) if vocabulary.pads_left else (0, missing)
    padded = np.pad(np.array(ids, np.int64), padding, constant_values=vocabulary.pad)
    values: dict[TextRole, Array] = {
        "ids": padded,
        "mask": np.pad(np.ones(len(ids), np.int64), padding),
        "segments": np.zeros_like(padded),
        "positions": np.arange(len(padded)),
    }
    return values, len(tokens) > room


def _roles(entry: Signature) -> dict[TextRole, str]:
    """The input for each role. It is empty unless all inputs are rows for the tokens of a text."""
    shapes = {tensor.open_shape for tensor in entry.inputs.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) not in (1, 2) or shape[-1] == 1:
        return {}
    roles = {_role(name, tensor, entry): name for name, tensor in entry.inputs.items()}
    found = {role: name for role, name in roles.items() if role}
    return found if "ids" in found and len(found) == len(entry.inputs) else {}


def _role(name: str, tensor: Tensor, entry: Signature) -> TextRole | None:
    """What an input is for: by its name, or else by the table that it picks rows of."""
    for role, pattern in _ROLE_NAMES.items():
        if re.search(pattern, name, re.IGNORECASE):
            return role
    rows = _table_rows(tensor)
    if rows and rows == max(map(_table_rows, entry.inputs.values())):
        return "ids"
    if rows:
        return "segments" if rows <= _MOST_SEGMENTS else "positions"
    return None if tensor.is_float and len(entry.inputs) == 1 else "mask"


def _table_rows(tensor: Tensor) -> int:
    """The rows of the largest table that an input indexes, or 0."""
    rows, reached = 0, [tensor]
    for each in reached:
        for op in each.readers:
            if op.kind in _LOOKUPS:
                table, indices = (op.operands[at] for at in _LOOKUPS[op.kind])
                if indices is each and table not in reached and len(table.shape) == 2:
                    rows = max(rows, table.shape[0])
            elif op.kind not in _LAYERS:
                reached += [output for output in op.outputs if output not in reached]
    return rows


def _other_tokenizer(texts: Texts, sign: str, known: int) -> str:
    return (
        f"{texts.tokenizer} {sign}, and the model knows {known:,}; give the model's own tokenizer"
    )
