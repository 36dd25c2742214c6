"""What a model's TFLITE_METADATA says of its inputs and outputs.

Its makers ship the schema only inside mediapipe, which brings OpenCV along. So the few tables that
matter are read by their layout, and a change leaves all other bytes as they are.
"""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ptq.graph.buffers import Stored
from ptq.graph.dtypes import Array, DType
from ptq.graph.flat import OFFSET, Layout, Parser
from ptq.graph.forms import Form
from ptq.graph.model import Model, Tensor

ENTRY = "TFLITE_METADATA"
_IDENTIFIER = b"M001"
_IMAGE, _BOXES = 2, 3
_NORMALIZATION = 1
_AXIS_LABELS = 2


def _offsets(table: str, fields: str) -> Layout:
    return Layout(table, **dict.fromkeys(fields.split(), OFFSET))


_MODEL = _offsets("ModelMetadata", "name description version subgraphs")
_SUBGRAPH = _offsets("SubGraphMetadata", "name description inputs outputs")
_TENSOR = _offsets("TensorMetadata", "name description dimensions content units stats files")
_CONTENT = Layout("Content", type="B")
_UNIT = Layout("ProcessUnit", type="B", options=OFFSET)
_MEAN_AND_STD = _offsets("NormalizationOptions", "mean std")
_STATS = _offsets("Stats", "max min")
_FILE = Layout("AssociatedFile", name=OFFSET, description=OFFSET, type="b")


class Normalization(NamedTuple):
    """The model takes (pixel - mean) / std. Each has one value, or one for each channel."""

    mean: Array
    std: Array

    @property
    def form(self) -> Form | None:
        """The one whose stored values are the pixels, if there is one."""
        zero = round(float(np.clip(self.mean.mean(), 0, 255)))
        form = Form.per_tensor(DType.UINT8, 1 / float(self.std.mean()), zero)
        return form if self.stores_pixels(form) else None

    def stores_pixels(self, form: Form) -> bool:
        """To within one level, since a zero point cannot be 127.5."""
        if form.dtype is not DType.UINT8 or form.scale.size != 1:
            return False
        pixels = np.outer(form.span, self.std) + self.mean
        return bool(np.abs(pixels - [[0], [255]]).max() <= 1.001)

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in self)
        return f"mean {mean} and std {std}"


@dataclass(frozen=True)
class Description:
    name: str
    is_image: bool
    is_boxes: bool
    label_file: str | None
    """It names the classes along one of the axes."""
    normalization: Normalization | None
    stats: Mapping[str, int]
    """For `min` and `max`, where the metadata keeps its offset to them."""


def descriptions(model: Model) -> dict[Tensor, Description]:
    """For inputs and outputs of the first subgraph. Empty if the metadata is absent or damaged."""
    if (entry := dict(model.metadata).get(ENTRY)) is None:
        return {}
    try:
        return dict(_described(model, Parser(entry.read().tobytes())))
    except (struct.error, ValueError):
        return {}


def image_ranges(model: Model) -> dict[Tensor, tuple[float, float]]:
    """For float image inputs with a normalization, the values that pixels can give."""
    ranges = {}
    for tensor, said in descriptions(model).items():
        is_image = said.is_image and tensor.is_float and tensor in model.subgraphs[0].inputs
        if is_image and said.normalization:
            values = (np.array([[0], [255]]) - said.normalization.mean) / said.normalization.std
            ranges[tensor] = float(values.min()), float(values.max())
    return ranges


def label_count(model: Model, said: Description) -> int:
    """The lines of its label file, if that is attached."""
    if not (said.label_file and model.archive):
        return 0
    archive = zipfile.ZipFile(io.BytesIO(model.archive))
    is_attached = said.label_file in archive.namelist()
    return len(archive.read(said.label_file).splitlines()) if is_attached else 0


def restate_limits(model: Model, limits: Mapping[Tensor, tuple[float, float]]) -> None:
    """Replaces the least and greatest value of those described tensors that state them."""
    described = descriptions(model)
    data = bytearray(dict(model.metadata)[ENTRY].read())
    for tensor, (least, greatest) in limits.items():
        for key, at in described[tensor].stats.items():
            # A new vector at the end, as other tables may share the old one.
            data += bytes(-len(data) % 4)
            struct.pack_into("<I", data, at, len(data) - at)
            data += struct.pack("<If", 1, least if key == "min" else greatest)
    model.metadata = [
        (name, Stored(bytes(data)) if name == ENTRY else buffer) for name, buffer in model.metadata
    ]


def _described(model: Model, parser: Parser) -> Iterator[tuple[Tensor, Description]]:
    if parser.data[4:8] != _IDENTIFIER:
        return
    main = model.subgraphs[0]
    subgraphs = parser.table(parser.root(), _MODEL)["subgraphs"]
    for subgraph in _tables(parser, subgraphs, _SUBGRAPH)[:1]:
        for side, tensors in (("outputs", main.outputs), ("inputs", main.inputs)):
            if tables := _tables(parser, subgraph[side], _TENSOR):
                for tensor, table in zip(tensors, tables, strict=True):
                    yield tensor, _description(parser, table, tensor)


def _description(parser: Parser, table: dict[str, Any], tensor: Tensor) -> Description:
    content = table["content"] and parser.table(table["content"], _CONTENT)["type"]
    units = _tables(parser, table["units"], _UNIT)
    files = _tables(parser, table["files"], _FILE)
    options = next((unit["options"] for unit in units if unit["type"] == _NORMALIZATION), 0)
    slots = parser.slots(at, _STATS.table, 2) if (at := table["stats"]) else ()
    if at:
        parser.table(at, _STATS)  # Raises unless the offsets lie inside the data.
    return Description(
        name=parser.text(table["name"]),
        is_image=content == _IMAGE or bool(not content and options and len(tensor.shape) == 4),
        is_boxes=content == _BOXES,
        label_file=next((parser.text(f["name"]) for f in files if f["type"] == _AXIS_LABELS), None),
        normalization=_normalization(parser, options) if options else None,
        stats={key: at + slot for key, slot in zip(_STATS.codes, slots, strict=False) if slot},
    )


def _normalization(parser: Parser, position: int) -> Normalization | None:
    fields = parser.table(position, _MEAN_AND_STD)
    mean, std = (parser.array(fields[key], np.float32).astype(float) for key in ("mean", "std"))
    fits = mean.size and std.size and (mean.size == std.size or 1 in (mean.size, std.size))
    is_sound = fits and np.isfinite([*mean, *std]).all() and (std > 1e-30).all()
    return Normalization(mean, std) if is_sound else None


def _tables(parser: Parser, vector: int, layout: Layout) -> list[dict[str, Any]]:
    return [parser.table(position, layout) for position in parser.positions(vector)]
