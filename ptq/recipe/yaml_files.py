"""Reads YAML strictly, and within limits."""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from ptq.errors import RecipeError
from ptq.text import printable

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with every alias expanded."""


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > MAX_BYTES:
        raise RecipeError(
            f"{path} is over the limit of 1 MiB for YAML files; is it the right file?"
        )
    if path.suffix == ".json":  # JSON is YAML, except that it may be indented with tabs.
        content = content.replace(b"\t", b" ")
    try:
        return deepcopy(_parsed(content))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(printable(f"{path}{line}: {error.problem}")) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = printable(str(error).splitlines()[0])
        raise RecipeError(f"{path} is not valid YAML in UTF-8: {cause}") from None


@lru_cache(16)  # Targets extend each other, and a search reads them again and again.
def _parsed(content: bytes) -> Any:
    return yaml.load(content, _StrictLoader)


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"values are nested more than {MAX_DEPTH} deep; flatten them")
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        # A node has no size yet while an alias inside it refers back to it.
        self._values += self._sizes.get(node, MAX_VALUES) if is_alias else 1
        if self._values > MAX_VALUES:
            raise self._error(f"aliases expand to more than {MAX_VALUES:,} values; use fewer")
        self._sizes[node] = self._values - before
        self._depth -= 1
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _refuse_duplicate_keys(node)
        return node

    def _error(self, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


def _refuse_duplicate_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                problem = f"duplicate key {key.value!r}; keep one, or merge the two"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
