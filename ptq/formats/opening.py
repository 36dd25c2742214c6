"""Opens a file of models in whichever format it has."""

import os

from ptq.errors import ModelError
from ptq.files import PathLike
from ptq.formats.container import Container, SingleModel
from ptq.formats.litertlm import is_bundle, read_bundle
from ptq.formats.task import Task, is_task


def open_container(source: PathLike | bytes, tokenizer: PathLike | None = None) -> Container:
    """Opens a path, or the content of a file. A file that takes text is a `Bundle`."""
    source = path_or_bytes(source)
    takes_text = tokenizer is not None or is_bundle(source)
    if takes_text:
        return read_bundle(source, tokenizer)
    return Task(source) if is_task(source) else SingleModel(source)


def path_or_bytes(source: object) -> PathLike | bytes:
    """Checks the type of what a caller gave as a model."""
    if isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    raise ModelError(f"the model should be a path or bytes, not {type(source).__name__}")
