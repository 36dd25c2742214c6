"""Reads texts: plain files, JSON Lines and tables of texts or chats, and strings from Python."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ptq.data.batches import MAX_GENERATED_SAMPLES
from ptq.data.feeding import LABEL_NAME
from ptq.data.folders import files_below, is_folder, sample_files
from ptq.data.reading import Remarks
from ptq.data.scripts import names_code, script_function
from ptq.data.tables import CSV_SUFFIXES, JSON_SUFFIXES, json_values, named_table, open_text
from ptq.errors import DataError
from ptq.files import using_temporary_room
from ptq.text import counted, listed

TEXT_SUFFIXES = (".txt", ".md", *CSV_SUFFIXES, *JSON_SUFFIXES)
TEXT_HELP = "give a UTF-8 .txt or .jsonl file, or in Python a list of strings"
MOST_BYTES = 1 << 20
_EXCERPTS = 256
"""A text above `MOST_BYTES` is sampled in this many excerpts."""

_TEXT_KEYS = ("text", "sentence", "content", "document", "body", "review", "tweet")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_TURN_KEYS = {
    "system": ("system",),
    "user": ("instruction", "context", "input", "prompt", "question", "query"),
    "assistant": ("output", "response", "completion", "answer"),
}
"""The keys of a record of one exchange, by the role that speaks them."""
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_ALL_KEYS = {*_TEXT_KEYS, *(key for keys in _TURN_KEYS.values() for key in keys)}


class Message(NamedTuple):
    role: str
    """Mostly `system`, `user` or `assistant`."""
    content: str


Template = Callable[[Sequence[Message]], str]
"""Makes one text of a chat."""


class Document(NamedTuple):
    content: str | list[Message]
    label: Any = None
    file: Path | None = None
    is_line: bool = False
    """It is one line of a plain file, with its line end."""

    def text(self, template: Template | None = None) -> str:
        return self.content if isinstance(self.content, str) else (template or spoken)(self.content)


def spoken(messages: Sequence[Message]) -> str:
    """What is said in a chat, without any marks of who says it."""
    return "\n\n".join(message.content for message in messages)


def source_of(data: object) -> str:
    """What a summary calls the data."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def read_text(data: Any, template: Template | None = None) -> tuple[str, str]:
    """One text with an empty line between documents, and what a summary says of its origin.

    The text waits on disk, and of a long one only excerpts are returned.
    """
    remarks, count, is_plain = Remarks(source_of(data)), 0, False
    with tempfile.TemporaryFile() as file:
        for document in documents(data, remarks):
            gap = "\n\n" * (count > 0 and not document.is_line)
            with using_temporary_room():
                file.write((gap + document.text(template)).encode(errors="replace"))
            count, is_plain = count + 1, document.is_line
        size = file.tell()
        parts = _EXCERPTS if size > MOST_BYTES else 1
        excerpts = []
        for part in range(parts):
            file.seek(part * size // parts)
            excerpts.append(file.read(MOST_BYTES // parts).decode(errors="ignore"))
    if not (text := "\n\n".join(excerpts)).strip():
        raise DataError(f"{remarks.source} holds no text; {TEXT_HELP}")
    extent = counted(count, "line" if is_plain else "text")
    remarks.source = f"{'excerpts of ' * (parts > 1)}{extent} in {remarks.source}"
    return text, str(remarks)


def documents(data: Any, remarks: Remarks) -> Iterator[Document]:
    """The texts in any form of data. A `str` is a path, as for other models."""
    if isinstance(data, str) and names_code(data):
        with script_function(data) as function:
            yield from documents(function, remarks)
    elif callable(data) and not isinstance(data, Iterable):
        yield from documents(data(), remarks)
    elif not isinstance(data, str | os.PathLike):
        yield from _listed(data, remarks)
    elif is_folder(data):
        paths = sample_files(found := files_below(Path(data)), TEXT_SUFFIXES)
        remarks.leave_out(sorted(set(found) - set(paths)))
        for path in paths:
            yield from (each._replace(file=path) for each in _file(path, is_whole=True))
    elif os.path.lexists(data):
        yield from _file(Path(data), is_whole=False)
    else:
        raise DataError(f"cannot read {os.fspath(data)[:200]}: there is no such file; {TEXT_HELP}")


def _file(path: Path, *, is_whole: bool) -> Iterator[Document]:
    if path.suffix.lower() in JSON_SUFFIXES:
        for line, value in json_values(path):
            yield _document(value, f"line {line} of {path}")
    elif path.suffix.lower() in CSV_SUFFIXES:
        table = named_table(path, lambda name: name.casefold() in _ALL_KEYS or _is_label(name))
        for row in table.rows():
            record = {name: row.cell(at) for at, name in enumerate(table.header)}
            if not (record or table.width == 1):
                raise DataError(f"{path} has no header; name its column of texts 'text'")
            yield _document(record or row.cell(0), table.place(row))
    else:
        with open_text(path) as file:
            if is_whole:
                yield Document(file.read())
            else:
                yield from (Document(line, is_line=True) for line in file)


def _listed(data: Any, remarks: Remarks) -> Iterator[Document]:
    if hasattr(data, "itertuples"):  # A pandas DataFrame.
        data = (row._asdict() for row in data.itertuples(index=False))
    is_listed = isinstance(data, Iterable) and not isinstance(data, Mapping | bytes)
    items = iter(data if is_listed else [data])
    for number, item in enumerate(islice(items, MAX_GENERATED_SAMPLES)):
        for each in _unbatched(item):
            yield _document(each, f"item {number} of the data")
    if next(items, None) is not None:
        remarks.count(MAX_GENERATED_SAMPLES, "item", "read, and the others left out")


def _unbatched(item: Any) -> Iterable[Any]:
    """The items of a batch of texts, of `(texts, labels)`, or of such columns by key."""

    def are_texts(values: Any) -> bool:
        return isinstance(values, list | tuple) and all(isinstance(v, str) for v in values)

    def is_column(values: Any, texts: Sized) -> bool:
        is_listed = isinstance(values, list | tuple) or bool(getattr(values, "shape", ()))
        return is_listed and len(values) == len(texts)

    match item:
        case (texts, labels) if are_texts(texts) and is_column(labels, texts):
            return zip(texts, labels, strict=True)
        case list() if are_texts(item):
            return item
        case Mapping() if texts := next(filter(are_texts, map(item.get, _TEXT_KEYS)), None):
            columns = {key: values for key, values in item.items() if is_column(values, texts)}
            rows = zip(*columns.values(), strict=True)
            return (dict(zip(columns, row, strict=True)) for row in rows)
    return [item]


def _document(item: Any, what: str) -> Document:
    match item:
        case str():
            return Document(item)
        case (str() as text, label):
            return Document(text, label)
        case (Mapping(), *_):
            return Document([_message(each, what) for each in item])
        case Mapping():
            record = {str(key).strip().casefold(): value for key, value in item.items()}
            label = next((value for key, value in record.items() if _is_label(key)), None)
            return Document(_content(record, what), label)
    raise DataError(
        f"a model with a tokenizer takes text, not {type(item).__name__}, which {what} is; "
        f"{TEXT_HELP}"
    )


def _content(record: Mapping[str, Any], what: str) -> str | list[Message]:
    """The chat of a record, its text, its one exchange, or else its only string."""
    for key in (*_CHAT_KEYS, "prompt"):
        if isinstance(chat := record.get(key), list):
            answer = record.get("completion")
            turns = chat + answer if isinstance(answer, list) else chat
            return [_message(each, what) for each in turns]
    texts = {key: value for key, value in record.items() if isinstance(value, str)}
    if key := next((key for key in _TEXT_KEYS if key in texts), ""):
        return texts[key]
    turns = [
        Message(role, "\n\n".join(parts))
        for role, keys in _TURN_KEYS.items()
        if (parts := [texts[key] for key in keys if texts.get(key)])
    ]
    if turns:
        return turns if len(turns) > 1 else turns[0].content
    others = [text for key, text in texts.items() if not _is_label(key) and key != "id"]
    if len(others) == 1 and not record.keys() & {*_TEXT_KEYS, *_CHAT_KEYS}:
        return others[0]
    raise DataError(
        f"a model with a tokenizer takes text, and {what} has "
        f"{f'the keys {listed(map(repr, record))}' if record else 'no keys'}; "
        "give a string under 'text', or a chat under 'messages'"
    )


def _message(turn: Any, what: str) -> Message:
    """A turn as OpenAI or ShareGPT write it. Of its parts, those with text count."""
    if isinstance(turn, Mapping) and isinstance(role := turn.get("role", turn.get("from")), str):
        content = turn.get("content", turn.get("value")) or ""
        if isinstance(content, list):
            parts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
            content = "".join(part for part in parts if isinstance(part, str))
        if isinstance(content, str) and turn.keys() & {"content", "value", "tool_calls"}:
            role = role.strip().casefold()
            return Message(_ROLES.get(role, role), content)
    raise DataError(f"{what} has the message {turn!r:.60}; give each a role and a content")


def _is_label(key: str) -> bool:
    return LABEL_NAME.fullmatch(key) is not None
