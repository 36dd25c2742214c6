"""Cuts recordings into windows of the input's length: sensor logs, Edge Impulse files and sound."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from math import isclose
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptq.data.feeding import ANY_SIZE, Feeder, as_array, shape_text, single_shape, squeezed
from ptq.data.folders import reading_file
from ptq.data.reading import Example, Remarks
from ptq.errors import DataError, extra
from ptq.files import PathLike
from ptq.formats.metadata import ENTRY, descriptions
from ptq.graph import Array, DType
from ptq.text import counted

SOUND_SUFFIXES = (".wav", ".wave")
CBOR_SUFFIX = ".cbor"
_LEAST_STEPS = 8
"""A flat input that would hold fewer time steps is meant for a row of features."""
_MOST_SOUND_CHANNELS = 8
_RATES = range(1, 1_000_001)


@dataclass(frozen=True)
class SoundFolder:
    """A WAV file, or those in and below a folder, for a model that takes `sample_rate` Hz."""

    path: PathLike
    sample_rate: int

    def __post_init__(self) -> None:
        if not isinstance(self.sample_rate, Integral) or int(self.sample_rate) not in _RATES:
            raise DataError(f"the sample rate is {self.sample_rate!r}; give hertz, such as 16000")


class Window(NamedTuple):
    """How the input of one entry holds a stretch of a recording."""

    entry: int
    name: str
    steps: int | None
    """None if the input takes any length."""
    channels: int
    is_channels_first: bool = False
    is_flat: bool = False

    def example(self, values: Array, what: str, label: Any = None) -> Example:
        """`values` is [steps, channels]."""
        values = values.T if self.is_channels_first else values
        values = values.ravel() if self.is_flat else values
        return Example({self.entry: {self.name: values}}, what, label)


class Recordings:
    """Reads the recordings of one set of data, all of which must come to the same rate."""

    def __init__(
        self, feeder: Feeder, remarks: Remarks, *, is_folder: bool, rate: int | None = None
    ) -> None:
        self._feeder, self._remarks, self._is_folder = feeder, remarks, is_folder
        inputs = [tensor for _, tensor in feeder.sole_inputs.values()]
        described = descriptions(feeder.model)
        said = next((described[tensor] for tensor in inputs if tensor in described), None)
        self._rate = rate or (said.sample_rate if said else 0)
        self._stated_channels = said.channels if said else 0
        self._first: tuple[float, Path] | None = None
        """The rate of the first file, while the model's is not known."""

    def window(self, channels: int, *, has_time: bool = True) -> Window | None:
        """The window of the first entry that takes a recording with so many channels."""
        for i, (name, tensor) in self._feeder.sole_inputs.items():
            shape = single_shape(tensor)
            # Without a sign of time, a flat input means that the table is too narrow.
            is_series = has_time or self._is_folder or (channels == 1 and len(shape) > 2)
            match [None if size == ANY_SIZE else size for size in squeezed(shape)]:
                case [steps, last] if last == channels:
                    return Window(i, name, steps, channels)
                case [first, steps] if first == channels:
                    return Window(i, name, steps, channels, is_channels_first=True)
                case [None] if channels == 1:
                    return Window(i, name, None, 1, is_flat=True)
                case [int(size)] if is_series and 0 < channels <= size // _LEAST_STEPS:
                    if size % channels == 0:
                        return Window(i, name, size // channels, channels, is_flat=True)
        return None

    def of_steps(
        self, steps: Iterable[tuple[Array, Any]], window: Window, source: str
    ) -> Iterator[Example]:
        """The windows over time steps with their labels. One whose label changes has none."""
        remaining, start = iter(steps), 0
        while (part := list(islice(remaining, window.steps))) and window.steps in (None, len(part)):
            values, labels = zip(*part, strict=True)
            label = labels[0] if all(each == labels[0] for each in labels) else ""
            yield window.example(np.array(values), f"{source}, from time step {start} on,", label)
            start += len(part)
        if not start:
            raise DataError(
                f"{source} has {counted(len(part), 'time step')}, and the input {window.name!r} "
                f"takes {window.steps or 'some'}; give a longer recording, or remove it"
            )
        self._count_rest(len(part))

    def of_cbor(self, path: Path) -> Iterator[Example]:
        cbor = extra("cbor2", "cbor")
        try:
            with reading_file(path):
                record = cbor.loads(path.read_bytes())
        except cbor.CBORDecodeError as error:
            raise DataError(f"{path} is damaged ({error}); export it again") from None
        return self.of_edge_impulse(record, path)

    def of_edge_impulse(self, record: Any, path: Path) -> Iterator[Example]:
        """The windows of a file in Edge Impulse's data acquisition format."""
        try:
            payload = record["payload"]
            values = as_array(payload["values"], str(path)).astype(float)
            values, rate = values.reshape(len(values), -1), 1000 / payload["interval_ms"]
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            raise DataError(
                f"{path} is not an Edge Impulse recording, whose payload has interval_ms and "
                "numbers as values; export it again, or remove it"
            ) from None
        if (window := self.window(values.shape[1])) is None:
            raise self._misfit(path, f"has {counted(values.shape[1], 'sensor')}")
        steps = ((step, None) for step in self._resampled(values, rate, path))
        return self.of_steps(steps, window, str(path))

    def of_sound(self, path: Path) -> Iterator[Example]:
        """The windows of a WAV file, from -1 to 1. An int16 input gets the 16-bit values."""
        rate, values = _wav(path)
        window = self._sound_window(values.shape[1], path)
        if not self._rate:
            if len(values) != window.steps:
                raise DataError(
                    f"{path} has {len(values):,} values at {rate} Hz, and the input takes "
                    f"{window.steps or 'any number'} at a rate that is never guessed, and that no "
                    f"{ENTRY} states; give it with --sample-rate (in Python, ptq.SoundFolder)"
                )
            self._remarks.note(
                f"The sound has the input's length, and is taken as it is, at {rate} Hz. "
                "If the model takes another rate, give --sample-rate."
            )
        if window.channels < values.shape[1]:
            values = values.mean(1, keepdims=True)
            self._remarks.count(1, "recording", "mixed down to one channel")
        values = self._resampled(values, rate, path)
        if (form := self._feeder.sole_inputs[window.entry][1].form).dtype is DType.INT16:
            values = (
                values if form.is_quantized else np.rint(values * 2**15).clip(*form.dtype.limits)
            )
        steps = window.steps or len(values)
        if len(values) < steps:
            values = np.pad(values, [(0, steps - len(values)), (0, 0)])
            self._remarks.count(1, "short recording", "padded with silence")
        for start in range(0, len(values) - steps + 1, steps):
            yield window.example(values[start : start + steps], str(path))
        self._count_rest(len(values) % steps)

    def _sound_window(self, channels: int, path: Path) -> Window:
        # A flat input interleaves channels only if the metadata says so.
        window = self.window(channels) if channels <= _MOST_SOUND_CHANNELS else None
        if window is None or (window.is_flat and channels != self._stated_channels):
            window = self.window(1) if self._stated_channels < 2 else None
        if window is None:
            raise self._misfit(path, f"is a waveform with {counted(channels, 'channel')}")
        return window

    def _resampled(self, values: Array, rate: float, path: Path) -> Array:
        if not self._rate:
            first, other = self._first = self._first or (rate, path)
            if not isclose(rate, first, rel_tol=0.02):
                raise DataError(
                    f"{path} has a rate of {rate:g} Hz and {other} of {first:g} Hz; "
                    "give the model's with --sample-rate (in Python, ptq.SoundFolder)"
                )
        if not self._rate or isclose(rate, self._rate):
            return values
        from scipy.signal import resample_poly

        ratio = Fraction(self._rate / rate).limit_denominator(10_000)
        self._remarks.count(1, "recording", f"resampled to {self._rate} Hz")
        resampled: Array = resample_poly(values, *ratio.as_integer_ratio(), padtype="edge")
        return resampled

    def _count_rest(self, steps: int) -> None:
        self._remarks.count(steps, "time step", "left out after the last whole window")

    def _misfit(self, path: Path, content: str) -> DataError:
        inputs = next(iter(self._feeder.signatures.values())).inputs.values()
        shapes = ", ".join(shape_text(tensor.open_shape) for tensor in inputs)
        return DataError(
            f"{path} {content}, and the model takes {shapes}; if that is computed from the "
            "recording, as a spectrogram is, compute it in a generator as your application does"
        )


def _wav(path: Path) -> tuple[int, Array]:
    """The rate of a WAV file, and its values from -1 to 1 as [steps, channels]."""
    from scipy.io import wavfile

    try:
        with reading_file(path), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of chunks with titles and the like.
            rate, stored = wavfile.read(path)
        if not stored.size or rate not in _RATES:
            raise ValueError("it holds no sound")
    except (ValueError, TypeError, ZeroDivisionError, UnboundLocalError, struct.error) as error:
        raise DataError(
            f"cannot read the sound {path}: {str(error)[:200]}; save it as PCM or float WAV"
        ) from None
    values = stored.astype(np.float32).reshape(len(stored), -1)
    if stored.dtype.kind != "f":  # Only 8 bits are stored without a sign.
        values = values / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    return rate, values
