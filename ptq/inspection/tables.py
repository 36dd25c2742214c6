"""Lays rows out as plain text, which is quick for any number of them and easy to grep."""

from collections.abc import Iterable, Sequence

from ptq.text import printable


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A heading that starts with `>` marks a column that is aligned to the right."""
    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [[_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] *= headings[-1].startswith(">")
    pads = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        for line in lines
    )


def _text(cell: object) -> str:
    text = "-" if cell is None else str(cell)
    return text if text.isprintable() else printable(text)
