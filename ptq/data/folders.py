"""Lists the files of a folder in the order in which people number them."""

import re
from collections.abc import Collection
from pathlib import Path


def listed(folder: Path, suffixes: Collection[str], pattern: str = "*") -> list[Path]:
    """The visible files with these suffixes; `2.npy` comes before `10.npy`."""
    paths = [
        path
        for path in folder.glob(pattern)
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    ]
    return sorted(paths, key=lambda path: ([_numbered(part) for part in path.parts], path))


def _numbered(name: str) -> list[str | int]:
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", name))]
