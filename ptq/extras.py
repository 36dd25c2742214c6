"""Imports the packages that only some commands need."""

from importlib import import_module
from typing import Any

from ptq.errors import Error


def extra(module: str, name: str) -> Any:
    """A module that the extra `name` installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"run pip install 'ptq[{name}]'"
        ) from None
