"""Formats figures, and makes users' text safe to print."""


def printable(text: str) -> str:
    """Escapes control characters, so that a tensor name cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    """A tensor's name for a message. Converters make very long ones, whose ends tell the most."""
    return f"'{printable(name if len(name) <= 80 else f'...{name[-60:]}')}'"


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
