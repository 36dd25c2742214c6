"""Everything that ptq raises on purpose, and the messages for missing packages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class Error(Exception):
    """Bad input. The message names the cause and the fix."""


class ModelError(Error):
    """The model cannot be read, or cannot be quantized."""


class DataError(Error):
    """The samples or statistics do not fit the model."""


class RecipeError(Error):
    """The recipe or target is wrong, or cannot be met."""


class CheckError(Error):
    """The input was fine, but the result failed a check."""


def listing(heading: str, problems: Iterable[str]) -> str:
    """One message that holds each distinct problem on a line of its own."""
    return "\n  - ".join([f"{heading}:", *dict.fromkeys(problems)])


def suggestion(word: object, valid: Iterable[str]) -> str:
    """Names the valid word that is nearest to a wrong one."""
    choices = list(valid)
    if near := get_close_matches(str(word)[:100], choices, n=1, cutoff=0.5):
        return f"did you mean {near[0]!r}?"
    return f"choose from {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}"


def extra(module: str, name: str) -> Any:
    """Imports a module that the extra `name` installs, or says how to install that."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"run pip install '.[{name}]' in ptq's folder, or pip install 'ptq[{name}] @ git+URL' "
            "with the URL of its repository"
        ) from None


@contextmanager
def about(name: str) -> Iterator[None]:
    """Puts a name before the message of any error, such as that of one model among several."""
    try:
        yield
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise
