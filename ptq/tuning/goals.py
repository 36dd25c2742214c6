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
    """Exactly one field is set."""

    max_bytes: int | None = None
    min_snr_db: float | None = None
    max_drop: float | None = None

    @classmethod
    def checked(
        cls, max_size: int | str | None, min_snr: float | None, max_drop: float | None
    ) -> Goal:
        if [max_size, min_snr, max_drop].count(None) != 2:
            raise Error(
                "give exactly one goal: --max-size, --min-snr or --max-drop "
                "(in Python, max_size, min_snr or max_drop)"
            )
        for flag, value in (("--min-snr", min_snr), ("--max-drop", max_drop)):
            if value is not None and not (isinstance(value, Real) and isfinite(value)):
                raise Error(f"{flag} should be a finite number, not {value!r}")
        if max_drop is not None and max_drop < 0:
            raise Error(
                f"--max-drop is what may be lost, so it cannot be {max_drop}; give 0 or more"
            )
        return cls(None if max_size is None else parse_size(max_size), min_snr, max_drop)

    def __str__(self) -> str:
        if self.max_bytes is not None:
            return f"at most {self.max_bytes:,} bytes"
        if self.min_snr_db is not None:
            return f"an SNR of at least {self.min_snr_db:g} dB"
        return f"a drop of at most {self.max_drop:g}"


def parse_size(size: int | str) -> int:
    found = _SIZE.fullmatch(str(size).strip().lower())
    if found and (count := int(Fraction(found[1]) * _PREFIXES[found[2]])):
        return count
    raise Error(
        f"{size!r} is not a size; give a positive number of bytes, or add one of the units "
        "kB, MB, GB, KiB, MiB and GiB, as in 48KiB"
    )
