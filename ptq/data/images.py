"""Turns a folder of images into samples, scaled as the user or the model's metadata says."""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np

from ptq.data.feeding import ANY_SIZE, Feeder, shape_text
from ptq.data.reading import Example
from ptq.errors import DataError, suggestion
from ptq.files import PathLike
from ptq.formats.metadata import ENTRY, PixelNormalization, descriptions
from ptq.graph import Array, DType, Signature, Tensor
from ptq.progress import tracked
from ptq.text import counted, printable

if TYPE_CHECKING:
    from PIL.Image import Image

Resize = Literal["stretch", "crop", "letterbox"]

IMAGE_SUFFIXES = (
    *(".jfif", ".jpe", ".jpeg", ".jpg", ".pjpeg", ".apng", ".png", ".tif", ".tiff"),
    *(".bmp", ".gif", ".pbm", ".pgm", ".pnm", ".ppm", ".webp"),
)
_SCALING_HELP = """say how pixels become inputs, as (pixel - mean) / std:
  on the command line   --mean 0 --std 255
  in a recipe           data: {images: FOLDER, mean: 0, std: 255}
  in Python             ptq.ImageFolder(FOLDER, mean=0, std=255)
Mean 0 and std 255 give 0..1; 127.5 and 127.5 give -1..1; 0 and 1 leave 0..255."""
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_DAMAGE = (OSError, ValueError, TypeError, EOFError, SyntaxError, struct.error)
_MODES = {1: "L", 3: "RGB"}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFolder:
    """The images in and below a folder, as `(pixel - mean) / std` for pixels from 0 to 255.

    `mean` and `std` are one number each, or one for each of the model's channels. What is left out
    comes from the model's TFLITE_METADATA.
    """

    path: PathLike
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    _: KW_ONLY
    resize: Resize = "stretch"
    """`crop` keeps the centre, and `letterbox` puts the whole image between bars."""
    fill: int = 0
    """The grey of those bars, from 0 to 255."""
    bgr: bool = False
    """The model takes blue first."""

    def __post_init__(self) -> None:
        if self.mean is not None:
            _numbers(self.mean, "mean")
        if self.std is not None and not (_numbers(self.std, "std") > 0).all():
            raise DataError(f"the std of the images is {self.std}; give a positive one")
        if self.resize not in (ways := get_args(Resize)):
            raise DataError(f"unknown resize {self.resize!r}; {suggestion(self.resize, ways)}")
        if self.fill not in range(256):
            raise DataError(f"the fill is {self.fill!r}; give a pixel value from 0 to 255")
        if self.fill and self.resize != "letterbox":
            raise DataError("only letterboxing has bars to fill; set resize to letterbox too")


class _ImageLayout(NamedTuple):
    """How an input holds an image."""

    height: int
    width: int
    channels: int
    axes: tuple[int, ...] = (0, 1, 2)


def image_examples(paths: Sequence[Path], folder: ImageFolder, feeder: Feeder) -> Iterator[Example]:
    """An example for each image, and for each page or frame of a file that has several."""
    layouts = {i: layout for i, entry in enumerate(feeder.entries) if (layout := _layout(entry))}
    if not layouts:
        shapes = ", ".join(shape_text(t.open_shape) for t in feeder.entries[0].inputs.values())
        raise DataError(
            f"images need a model with one input of 1 or 3 channels, and this one takes {shapes}; "
            "give its samples as an .npz file"
        )
    scalings = {i: _scaling(folder, feeder, feeder.entries[i]) for i in layouts}
    for i, layout in layouts.items():
        mean, std = scalings[i]
        if not {mean.size, std.size} <= {1, layout.channels}:
            raise DataError(
                f"the mean and std have {mean.size} and {std.size} values, but the input has "
                f"{counted(layout.channels, 'channel')}; give one value, or one for each channel"
            )
    for path in tracked("Reading images", paths):
        for image in _pages(path):
            feeds = {}
            for i, layout in layouts.items():
                mean, std = scalings[i]
                values = ((_pixels(image, layout, folder) - mean) / std).transpose(layout.axes)
                feeds[i] = dict.fromkeys(feeder.entries[i].inputs, values)
            yield Example(feeds, str(path), file=path)


def _scaling(folder: ImageFolder, feeder: Feeder, entry: Signature) -> tuple[Array, Array]:
    """The mean and the std: the user's, or else the metadata's."""
    given = {"mean": folder.mean, "std": folder.std}
    found = {name: _numbers(each, name) for name, each in given.items() if each is not None}
    if missing := [name for name in given if name not in found]:
        # The metadata speaks of the first subgraph, and the same images feed all signatures.
        described, [tensor] = descriptions(feeder.model), entry.inputs.values()
        inputs = [t for t in (tensor, *feeder.model.subgraphs[0].inputs) if t in described]
        if not inputs or (said := described[inputs[0]].normalization) is None:
            raise DataError(
                f"{folder.path} holds images, whose scaling is never guessed, and the model has no "
                f"{ENTRY} with a usable {' and '.join(missing)}; {_SCALING_HELP}"
            )
        if not found and (raw := _as_raw_pixels(tensor, said)):
            _log.info(f"The input takes the images' raw pixels, as the model's {ENTRY} says.")
            return raw
        taken = {name: getattr(said, name).astype(np.float32) for name in missing}
        figures = (f"{name} {','.join(f'{v:g}' for v in values)}" for name, values in taken.items())
        _log.info(f"The images get {' and '.join(figures)}, from the model's {ENTRY}.")
        found |= taken
    return found["mean"], found["std"]


def _as_raw_pixels(tensor: Tensor, said: PixelNormalization) -> tuple[Array, Array] | None:
    """The scaling with which a uint8 input stores each pixel as it is, as it does in an app."""
    form = tensor.form
    if form.dtype is DType.UINT8 and not form.is_quantized:
        return _numbers(0, "mean"), _numbers(1, "std")
    if said.stores_pixels(form):
        return _numbers(form.zero, "mean"), _numbers(1 / form.step, "std")
    return None


def _numbers(given: float | Sequence[float], name: str) -> Array:
    try:
        values = np.array(given, np.float32, ndmin=1)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.shape not in ((1,), (3,)) or not np.isfinite(values).all():
        raise DataError(f"the {name} of the images is {given!r}; give one number, or three for RGB")
    return values


def _layout(entry: Signature) -> _ImageLayout | None:
    channels_first = (2, 0, 1)
    match [tensor.open_shape for tensor in entry.inputs.values()]:
        case [(1 | -1, height, width, 1 | 3 as channels)]:
            return _ImageLayout(height, width, channels)
        case [(1 | -1, 1 | 3 as channels, height, width) | (1 | 3 as channels, height, width)]:
            return _ImageLayout(height, width, channels, channels_first)
        case [(height, width, 1 | 3 as channels)]:
            return _ImageLayout(height, width, channels)
        case [(-1, height, width)]:
            return _ImageLayout(height, width, 1, channels_first)
    return None


def _pages(path: Path) -> Iterator[Image]:
    """The images in a file, upright. Those after the first of a JPEG are only previews."""
    from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

    try:
        with Image.open(path, formats=_FORMATS) as file:
            for page in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
                if page.mode.startswith(("I", "F")):  # Converting would clip them to 255.
                    raise ValueError("it has more than 8 bits per channel")
                upright = ImageOps.exif_transpose(page) or page
                # By way of RGBA, because pillow warns when it drops the transparency of a palette.
                yield (upright.convert("RGBA") if upright.mode == "P" else upright).convert("RGB")
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        cause = "it is damaged, or no image" if isinstance(error, UnidentifiedImageError) else error
        message = f"cannot read the image {path}: {cause}; replace or remove it"
        raise DataError(printable(message)) from None


def _pixels(image: Image, layout: _ImageLayout, folder: ImageFolder) -> Array:
    """The image as [height, width, channels]. A dynamic side keeps the image's own size."""
    image = image.convert(_MODES[layout.channels])
    width = image.width if layout.width == ANY_SIZE else layout.width
    height = image.height if layout.height == ANY_SIZE else layout.height
    pixels = np.atleast_3d(np.asarray(_resized(image, width, height, folder)))
    return pixels[..., ::-1] if folder.bgr else pixels


def _resized(image: Image, width: int, height: int, folder: ImageFolder) -> Image:
    from PIL import Image, ImageOps

    bilinear = Image.Resampling.BILINEAR
    if folder.resize == "crop":
        return ImageOps.fit(image, (width, height), bilinear)
    if folder.resize == "stretch":
        return image.resize((width, height), bilinear)
    # ImageOps.pad fails where a side would shrink to nothing.
    factor = min(width / image.width, height / image.height)
    inner = max(1, round(factor * image.width)), max(1, round(factor * image.height))
    boxed = Image.new("L", (width, height), int(folder.fill)).convert(image.mode)
    boxed.paste(image.resize(inner, bilinear), ((width - inner[0]) // 2, (height - inner[1]) // 2))
    return boxed
