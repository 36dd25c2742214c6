"""Opens a file of models in whichever format it has."""

import os

from ptq.errors import ModelError
from ptq.files import PathLike
from ptq.formats.container import Container, SingleModel
from ptq.formats.litertlm import is_bundle, read_bundle


def open_container(source: PathLike | bytes) -> Container:
    """Opens a path, or the content of a file. The first bytes decide the format."""
    source = path_or_bytes(source)
    return read_bundle(source) if is_bundle(source) else SingleModel(source)


def path_or_bytes(source: object) -> PathLike | bytes:
    """Checks the type of what a caller gave as a model."""
    if isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    raise ModelError(f"the model should be a path or bytes, not {type(source).__name__}")
