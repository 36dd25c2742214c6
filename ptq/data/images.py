"""Turns a folder of images into samples, scaled as the user says."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.data.feeding import Feeder
from ptq.data.folders import listed
from ptq.data.samples import Sample
from ptq.data.values import ANY_SIZE, shape_text
from ptq.errors import DataError
from ptq.files import PathLike
from ptq.graph import Array, Signature
from ptq.progress import tracked
from ptq.text import counted, printable

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
SCALING_HELP = """say how pixels become inputs, as (pixel - mean) / std:
  on the command line   --mean 0 --std 255
  in a recipe           data: {images: FOLDER, mean: 0, std: 255}
  in Python             ptq.ImageFolder(FOLDER, mean=0, std=255)
Mean 0 and std 255 give 0..1; 127.5 and 127.5 give -1..1; 0 and 1 leave 0..255."""
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class ImageFolder:
    """The images in and below a folder, as `(pixel - mean) / std` for pixels from 0 to 255.

    `mean` and `std` are one number each, or one for each channel in RGB order.
    """

    path: PathLike
    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        _numbers(self.mean, "mean")
        if not (_numbers(self.std, "std") > 0).all():
            raise DataError(f"the std of the images is {self.std}; give a positive one")


class _Layout(NamedTuple):
    """How an input holds an image."""

    height: int
    width: int
    channels: int
    axes: tuple[int, ...] = (0, 1, 2)


def image_files(folder: Path) -> list[Path]:
    return listed(folder, IMAGE_SUFFIXES, "**/*")


def image_samples(folder: ImageFolder, feeder: Feeder) -> Iterator[Sample]:
    if not (paths := image_files(Path(folder.path))):
        raise DataError(
            f"{folder.path} is not a folder with images; give one with "
            f"{', '.join(IMAGE_SUFFIXES)} files"
        )
    layouts = {i: layout for i, entry in enumerate(feeder.entries) if (layout := _layout(entry))}
    if not layouts:
        shapes = ", ".join(shape_text(t.open_shape) for t in feeder.entries[0].inputs.values())
        raise DataError(
            f"images need a model with one input of 1 or 3 channels, and this one takes {shapes}; "
            "give its samples as an .npz file"
        )
    mean, std = _numbers(folder.mean, "mean"), _numbers(folder.std, "std")
    for layout in layouts.values():
        if not {mean.size, std.size} <= {1, layout.channels}:
            raise DataError(
                f"the mean and std have {mean.size} and {std.size} values, but the input has "
                f"{counted(layout.channels, 'channel')}; give one value, or one for each channel"
            )
    for number, path in enumerate(tracked("Reading images", paths)):
        for i, layout in layouts.items():
            values = ((_pixels(path, layout) - mean) / std).transpose(layout.axes)
            feeds = {i: dict.fromkeys(feeder.entries[i].inputs, values)}
            yield from feeder.samples(number, feeds, printable(f"sample {number} ({path})"))


def _numbers(given: float | Sequence[float], name: str) -> Array:
    try:
        values = np.array(given, np.float32, ndmin=1)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.shape not in ((1,), (3,)) or not np.isfinite(values).all():
        raise DataError(f"the {name} of the images is {given!r}; give one number, or three for RGB")
    return values


def _layout(entry: Signature) -> _Layout | None:
    channels_first = (2, 0, 1)
    match [tensor.open_shape for tensor in entry.inputs.values()]:
        case [(1 | -1, height, width, 1 | 3 as channels)]:
            return _Layout(height, width, channels)
        case [(1 | -1, 1 | 3 as channels, height, width) | (1 | 3 as channels, height, width)]:
            return _Layout(height, width, channels, channels_first)
        case [(height, width, 1 | 3 as channels)]:
            return _Layout(height, width, channels)
        case [(-1, height, width)]:
            return _Layout(height, width, 1, channels_first)
    return None


def _pixels(path: Path, layout: _Layout) -> Array:
    """The image as [height, width, channels]. A dynamic side keeps the image's own size."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path, formats=_FORMATS) as file:
            if file.mode.startswith(("I", "F")):  # Converting would clip them to 255.
                raise ValueError("it has more than 8 bits per channel")
            upright = ImageOps.exif_transpose(file) or file
            # By way of RGBA, because pillow warns when it drops the transparency of a palette.
            image = upright.convert("RGBA") if upright.mode == "P" else upright
            image = image.convert(_MODES[layout.channels])
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        cause = "it is damaged, or no image" if isinstance(error, UnidentifiedImageError) else error
        message = f"cannot read the image {path}: {cause}; replace or remove it"
        raise DataError(printable(message)) from None
    width = image.width if layout.width == ANY_SIZE else layout.width
    height = image.height if layout.height == ANY_SIZE else layout.height
    return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
