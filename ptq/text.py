"""Formats figures and tables, and makes users' text safe to print."""

from collections.abc import Iterable, Sequence

_NAME_WIDTH = 48


def printable(text: str) -> str:
    """Escapes control characters, so that a tensor name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    """A tensor's name for a message. A very long one is cut to its end, which tells the most."""
    return f"'{printable(name if len(name) <= 80 else f'...{name[-60:]}')}'"


def shortened(name: str) -> str:
    """A name for a table, with `...` where something is left out.

    Converters join the names of fused operators with `;`. The first of them tells the layers apart,
    and its start is the same for the whole model.
    """
    if len(name) <= _NAME_WIDTH:
        return name
    first, _, others = name.partition(";")
    first = f"{first};..." if others else first
    return first if len(first) <= _NAME_WIDTH else f"...{first[3 - _NAME_WIDTH :]}"


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = 8) -> str:
    """The first few distinct names, joined by commas, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + f" and {len(distinct) - most} more" * (len(distinct) > most)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Rows as aligned columns of plain text. A heading that starts with `>` aligns to the right."""
    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] *= headings[-1].startswith(">")
    pads = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        for line in lines
    )
