"""What a .tflite file holds beside its graph: attached files, custom options and TFLITE_METADATA.

Its makers ship the schema only inside mediapipe, which brings OpenCV along. So the few tables that
matter are read by their layout, and a change leaves all other bytes as they are.
"""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from flatbuffers import flexbuffers

from ptq.errors import ModelError
from ptq.files import ARCHIVE_ERRORS
from ptq.formats.flat import OFFSET, Layout, Parser
from ptq.graph.buffers import Stored
from ptq.graph.forms import Array, DType, Form
from ptq.graph.model import Model, Operator, Tensor

ENTRY = "TFLITE_METADATA"
_IDENTIFIER = b"M001"
_IMAGE, _BOXES, _AUDIO = 2, 3, 4
_NORMALIZATION = 1
_AXIS_LABELS = 2

MAX_ARCHIVE_BYTES = 1 << 30
_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22
_END_RECORD_REACH = _END_RECORD_BYTES + 0xFFFF


def appended_archive(data: memoryview | bytes) -> bytes:
    """The appended files as an archive that starts at offset 0; empty if there is none."""
    if _END_RECORD not in bytes(data[-_END_RECORD_REACH:]):
        return b""
    try:
        source = zipfile.ZipFile(cast(BinaryIO, _MemoryFile(data)))
        if sum(member.file_size for member in source.infolist()) <= MAX_ARCHIVE_BYTES:
            return _rewritten(source, 0)
    except ARCHIVE_ERRORS as error:
        if data[-_END_RECORD_BYTES:][:4] != _END_RECORD:  # The four bytes were part of weights.
            return b""
        raise ModelError(
            f"the files attached to the model are damaged ({error}); export or download it again"
        ) from None
    raise ModelError("the files attached to the model exceed 1 GiB; attach smaller ones")


def placed_at(archive: bytes, offset: int) -> bytes:
    """The archive as it must read at `offset` in a file: its directory holds file positions."""
    return _rewritten(zipfile.ZipFile(io.BytesIO(archive)), offset) if archive else b""


def _rewritten(source: zipfile.ZipFile, offset: int) -> bytes:
    file = _Shifted(offset)
    with zipfile.ZipFile(file, "w") as archive:
        for member in source.infolist():
            # Uncompressed, because runtimes map the members where they lie.
            archive.writestr(
                zipfile.ZipInfo(member.filename, member.date_time), source.read(member)
            )
    return file.getvalue()


class _Shifted(io.BytesIO):
    """The tail of a file whose first `offset` bytes are elsewhere."""

    def __init__(self, offset: int) -> None:
        super().__init__()
        self._offset = offset

    def tell(self) -> int:
        return super().tell() + self._offset

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        return (
            super().seek(position - self._offset * (whence == io.SEEK_SET), whence) + self._offset
        )


class _MemoryFile:
    """What zipfile needs of a file. BytesIO would copy the whole model."""

    def __init__(self, data: memoryview | bytes) -> None:
        self._data, self._position = data, 0

    def read(self, count: int = -1) -> bytes:
        found = bytes(self._data[self._position : None if count < 0 else self._position + count])
        self._position += len(found)
        return found

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        if (position := (0, self._position, len(self._data))[whence] + offset) < 0:
            raise OSError("it points before the file")
        self._position = position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def custom_options(op: Operator) -> dict[str, Any]:
    """A custom operator's options. Empty unless they are a flexbuffer map, as LiteRT's are."""
    try:
        root = flexbuffers.GetRoot(bytes(op.opaque.get("custom_options", b"")))
        return dict(root.AsMap.Value) if root.IsMap else {}
    except (ValueError, TypeError, LookupError, struct.error, RecursionError):
        return {}


def _offsets(table: str, fields: str) -> Layout:
    return Layout(table, **dict.fromkeys(fields.split(), OFFSET))


_MODEL = _offsets("ModelMetadata", "name description version subgraphs")
_SUBGRAPH = _offsets("SubGraphMetadata", "name description inputs outputs")
_TENSOR = _offsets("TensorMetadata", "name description dimensions content units stats files")
_CONTENT = Layout("Content", type="B", properties=OFFSET)
_SOUND = Layout("AudioProperties", sample_rate="I", channels="I")
_UNIT = Layout("ProcessUnit", type="B", options=OFFSET)
_MEAN_AND_STD = _offsets("NormalizationOptions", "mean std")
_STATS = _offsets("Stats", "max min")
_FILE = Layout("AssociatedFile", name=OFFSET, description=OFFSET, type="b")


class PixelNormalization(NamedTuple):
    """The model takes (pixel - mean) / std. Each has one value, or one for each channel."""

    mean: Array
    std: Array

    @property
    def is_uniform(self) -> bool:
        """Whether all channels are alike, in as many means as stds. MediaPipe takes no other."""
        return self.mean.size == self.std.size and not any(map(np.ptp, self))

    @property
    def is_raw(self) -> bool:
        """Whether it leaves the pixels as they are."""
        return not self.mean.any() and bool((self.std == 1).all())

    @property
    def form(self) -> Form | None:
        """The form whose stored values are the raw pixels, if there is one."""
        zero = round(float(np.clip(self.mean.mean(), 0, 255)))
        form = Form.per_tensor(DType.UINT8, 1 / float(self.std.mean()), zero)
        return form if self.stores_pixels(form) else None

    def stores_pixels(self, form: Form) -> bool:
        """Whether the form stores raw pixels, to within a level: no zero point is 127.5."""
        if form.dtype is not DType.UINT8 or form.scale.size != 1:
            return False
        pixels = np.outer(form.span, self.std) + self.mean
        return bool(np.abs(pixels - [[0], [255]]).max() <= 1.001)

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in self)
        return f"mean {mean} and std {std}"


@dataclass(frozen=True)
class Description:
    """What the metadata says about one input or output."""

    name: str
    is_image: bool
    is_boxes: bool
    label_file: str | None
    """The attached file that names the classes along one of the axes."""
    normalization: PixelNormalization | None
    places: Mapping[str, int]
    """For each that it states of `min`, `max`, `mean` and `std`: where its offset stands."""
    sample_rate: int = 0
    """Of sound. This and `channels` are 0 if they are not stated."""
    channels: int = 0


def descriptions(model: Model) -> dict[Tensor, Description]:
    """What the metadata says of the first subgraph's inputs and outputs, if it can be read."""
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


def folded_normalizations(original: Model, result: Model) -> dict[Tensor, PixelNormalization]:
    """For each input of a result that has come to take raw pixels, the original's normalization."""
    old, new, found = descriptions(original), descriptions(result), {}
    for was, now in zip(original.subgraphs[0].inputs, result.subgraphs[0].inputs, strict=False):
        if was.is_float and was in old and now in new:
            before, after = old[was].normalization, new[now].normalization
            if before and after and after.is_raw and not before.is_raw:
                found[now] = before
    return found


def class_names(model: Model, said: Description) -> list[str]:
    """The lines of the tensor's label file, if that is attached."""
    if not (said.label_file and model.archive):
        return []
    archive = zipfile.ZipFile(io.BytesIO(model.archive))
    content = archive.read(said.label_file) if said.label_file in archive.namelist() else b""
    return [line.decode("utf-8-sig", "replace") for line in content.splitlines()]


def restate(model: Model, figures: Mapping[Tensor, Mapping[str, float]]) -> None:
    """Replaces a described tensor's `min`, `max`, `mean` or `std`, where it states them."""
    described = descriptions(model)
    data = bytearray(dict(model.metadata)[ENTRY].read())
    for tensor, values in figures.items():
        for key, at in described[tensor].places.items():
            if key in values:
                # A new vector at the end, as other tables may share the old one.
                data += bytes(-len(data) % 4)
                struct.pack_into("<I", data, at, len(data) - at)
                data += struct.pack("<If", 1, values[key])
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
    stated = parser.table(table["content"], _CONTENT) if table["content"] else _CONTENT.defaults
    content, properties = stated["type"], stated["properties"]
    units = _tables(parser, table["units"], _UNIT)
    files = _tables(parser, table["files"], _FILE)
    options = next((unit["options"] for unit in units if unit["type"] == _NORMALIZATION), 0)
    return Description(
        name=parser.text(table["name"]),
        is_image=content == _IMAGE or bool(not content and options and len(tensor.shape) == 4),
        is_boxes=content == _BOXES,
        label_file=next((parser.text(f["name"]) for f in files if f["type"] == _AXIS_LABELS), None),
        normalization=_normalization(parser, options) if options else None,
        places=_places(parser, table["stats"], _STATS) | _places(parser, options, _MEAN_AND_STD),
        **(parser.table(properties, _SOUND) if content == _AUDIO and properties else {}),
    )


def _places(parser: Parser, position: int, layout: Layout) -> dict[str, int]:
    """The position of each field that a table has. Position 0 stands for a missing table."""
    if not position:
        return {}
    parser.table(position, layout)  # Raises unless the offsets lie inside the data.
    slots = parser.slots(position, layout.table, len(layout.codes))
    return {key: position + slot for key, slot in zip(layout.codes, slots, strict=False) if slot}


def _normalization(parser: Parser, position: int) -> PixelNormalization | None:
    fields = parser.table(position, _MEAN_AND_STD)
    mean, std = (parser.array(fields[key], np.float32).astype(float) for key in ("mean", "std"))
    fits = mean.size and std.size and (mean.size == std.size or 1 in (mean.size, std.size))
    is_sound = fits and np.isfinite([*mean, *std]).all() and (std > 1e-30).all()
    return PixelNormalization(mean, std) if is_sound else None


def _tables(parser: Parser, vector: int, layout: Layout) -> list[dict[str, Any]]:
    return [parser.table(position, layout) for position in parser.positions(vector)]
