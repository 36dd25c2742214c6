"""What the user asks for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from math import isfinite
from numbers import Real

from ptq.errors import Error

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *((?:[kmg]i?)?)b?", re.ASCII)


@dataclass(frozen=True)
class Goal:
    """One of the first three fields is set, or `max_ram`, or both."""

    max_bytes: int | None = None
    min_snr_db: float | None = None
    max_drop: float | None = None
    max_ram: int | None = None

    @classmethod
    def checked(
        cls,
        max_size: int | str | None,
        min_snr: float | None,
        max_drop: float | None,
        max_ram: int | str | None = None,
    ) -> Goal:
        given = sum(value is not None for value in (max_size, min_snr, max_drop))
        if given > 1 or (not given and max_ram is None):
            raise Error(
                "give exactly one goal of --max-size, --min-snr and --max-drop, or --max-ram alone "
                "or beside it (in Python, max_size, min_snr, max_drop and max_ram)"
            )
        for flag, value in (("--min-snr", min_snr), ("--max-drop", max_drop)):
            if value is not None and not (isinstance(value, Real) and isfinite(value)):
                raise Error(f"{flag} should be a finite number, not {value!r}")
        if max_drop is not None and max_drop < 0:
            raise Error(
                f"--max-drop is what may be lost, so it cannot be {max_drop}; give 0 or more"
            )
        max_bytes, ram = (
            None if size is None else parse_size(size) for size in (max_size, max_ram)
        )
        return cls(max_bytes, min_snr, max_drop, ram)

    @property
    def is_accuracy(self) -> bool:
        """Then the smallest model is wanted; else the most exact."""
        return self.min_snr_db is not None or self.max_drop is not None

    def __str__(self) -> str:
        parts = (
            ("at most {:,} bytes", self.max_bytes),
            ("an SNR of at least {:g} dB", self.min_snr_db),
            ("a drop of at most {:g}", self.max_drop),
            ("an arena of at most {:,} bytes", self.max_ram),
        )
        return " and ".join(text.format(value) for text, value in parts if value is not None)


def parse_size(size: int | str) -> int:
    found = _SIZE.fullmatch(str(size).strip().lower())
    if found and (count := int(Fraction(found[1]) * _PREFIXES[found[2]])):
        return count
    raise Error(
        f"{size!r} is not a size; give a positive number of bytes, or add one of the units "
        "kB, MB, GB, KiB, MiB and GiB, as in 48KiB"
    )
