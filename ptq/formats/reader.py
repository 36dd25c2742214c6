"""Turns a .tflite file into a graph, refuses one that is damaged, and expands sparse constants."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ptq.errors import ModelError
from ptq.files import PathLike
from ptq.formats import layouts
from ptq.formats.flat import Layout, Parser
from ptq.formats.metadata import appended_archive
from ptq.graph.buffers import Buffer, Stored
from ptq.graph.forms import PLAIN, Array, DType, Form
from ptq.graph.model import Model, Operator, Signature, Subgraph, Tensor
from ptq.graph.options import UNIONS, Options, enum_names, slot_count

Item = TypeVar("Item")

OPERATOR_NAMES = enum_names(schema.BuiltinOperator)
UNKNOWN_OPERATOR = "BUILTIN_"
"""With its code appended, the kind of an operator that is newer than the installed schema."""
BUNDLE_MAGIC = b"LITERTLM"
MAX_TABLES = 2_000_000
MAX_RANK = 16
MAX_ELEMENTS = 1 << 36
MAX_DENSE_VALUES = 1 << 30
MAX_OPERANDS = 100_000
MAX_NAME_BYTES = 1 << 16
_DTYPES = list(DType)
_DENSE = 0


def read_model(source: PathLike | bytes, label: str | None = None) -> Model:
    """Reads a path or a file's content. Constants stay in the file until they are used."""
    if isinstance(source, bytes):
        return parse_model(Stored(source), label or "the model")
    model = parse_model(_mapped(path := Path(source)), label or str(path))
    model.path = path
    return model


def parse_model(content: Stored, label: str) -> Model:
    """Parses the content of a .tflite file. Error messages call it `label`."""
    data = content.memory()
    if not len(data):
        raise ModelError(f"{label} is empty; export or download it again")
    if data[:8] == BUNDLE_MAGIC:
        raise ModelError(
            f"{label} is a LiteRT-LM bundle; this command takes a .tflite, "
            "so unpack its model with litert-lm-peek"
        )
    if data[4:8] != layouts.IDENTIFIER and label.endswith(".task"):
        raise ModelError(f"{label} is an archive; this command takes a .tflite, so unzip it")
    if data[4:8] != layouts.IDENTIFIER:
        raise ModelError(f"{label} is not a TFLite file; convert the model to .tflite first")
    try:
        return _Reader(content).model()
    except _Unsupported as error:
        raise ModelError(f"{label} cannot be read: {error}") from None
    # The generated classes raise TypeError and ValueError on offsets that are out of bounds.
    except (_Damaged, struct.error, TypeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, _Damaged) else "it points outside the file"
        raise ModelError(
            f"{label} is truncated or damaged: {cause}; export or download it again"
        ) from None


def _mapped(path: Path) -> Stored:
    try:
        return Stored.mapped(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path") from None


class _Damaged(Exception):
    pass


class _Unsupported(Exception):
    pass


def _pick(items: Sequence[Item], index: int, noun: str) -> Item:
    if not 0 <= index < len(items):
        raise _Damaged(f"{noun} index {index} is out of bounds (there are {len(items)})")
    return items[index]


def _limit(amount: int, limit: int, noun: str) -> None:
    if amount > limit:
        raise _Damaged(f"it has {amount:,} {noun}, and the limit is {limit:,}")


class _Reader(Parser):
    def __init__(self, content: Stored) -> None:
        super().__init__(content.memory())
        self._whole = content
        self._seen: Counter[str] = Counter()
        self._numbers = count()
        self._buffers: list[Buffer | None] = []
        self._codes: list[tuple[str, str | None, int]] = []
        self._options: dict[Options, Options] = {}
        self._flat_options: dict[object, Options] = {}

    def tables(self, position: int, layout: Layout) -> Iterator[dict[str, Any]]:
        self._seen[layout.table] += self.length(position, 4)
        _limit(self._seen[layout.table], MAX_TABLES, f"{layout.table} tables")
        return (self.table(at, layout) for at in self.positions(position))

    def name(self, position: int) -> str:
        _limit(self.length(position), MAX_NAME_BYTES, "bytes in a name")
        return self.text(position)

    def model(self) -> Model:
        root = self.table(self.root(), layouts.MODEL)
        if root["version"] != layouts.VERSION:
            raise _Damaged(f"its format version is {root['version']}, not {layouts.VERSION}")
        self._buffers = [self.buffer(f) for f in self.tables(root["buffers"], layouts.BUFFER)]
        self._buffers[:1] = [None]  # Buffer 0 means "no data", whatever it holds.
        codes = self.tables(root["operator_codes"], layouts.OPERATOR_CODE)
        self._codes = [self.code(fields) for fields in codes]
        graphs = [self.subgraph(f) for f in self.tables(root["subgraphs"], layouts.SUBGRAPH)]
        if not graphs:
            raise _Damaged("it has no subgraph")
        for options in self._options:
            for index in options.callees:
                _pick(graphs, index, "subgraph")
        signatures = self.tables(root["signature_defs"], layouts.SIGNATURE)
        entries = self.tables(root["metadata"], layouts.METADATA)
        places: list[tuple[str | None, int]] = [
            (self.name(f["name"]), f["buffer"]) for f in entries
        ]
        places += [(None, index) for index in self.ints(root["metadata_buffer"])]
        return Model(
            graphs,
            [self.signature(fields, graphs) for fields in signatures],
            self.text(root["description"]),
            [(name, _pick(self._buffers, i, "buffer") or Stored(b"")) for name, i in places],
            appended_archive(self.data),
            self._whole,
            unknown_tables=tuple(sorted(self.unknown_tables)),
        )

    def buffer(self, fields: dict[str, Any]) -> Buffer | None:
        if fields["offset"] > 1:
            return self.outside(fields["offset"], fields["size"])
        self._whole.will_read(fields["data"], 0)
        if not fields["data"]:
            return None
        return self._whole.part(fields["data"] + 4, self.length(fields["data"]))

    def outside(self, offset: int, nbytes: int) -> Buffer:
        if offset + nbytes > len(self.data):
            raise _Damaged("a buffer ends after the file")
        return self._whole.part(offset, nbytes)

    def code(self, fields: dict[str, Any]) -> tuple[str, str | None, int]:
        code = max(fields["builtin_code"], fields["deprecated_builtin_code"])
        custom_code = self.name(fields["custom_code"]) or None
        return OPERATOR_NAMES.get(code, f"{UNKNOWN_OPERATOR}{code}"), custom_code, fields["version"]

    def subgraph(self, fields: dict[str, Any]) -> Subgraph:
        tables = list(self.tables(fields["tensors"], layouts.TENSOR))
        tensors = [self.tensor(table) for table in tables]
        for tensor, table in zip(tensors, tables, strict=True):
            if table["quantization"]:
                self.quantization(tensor, table["quantization"], tensors)
        graph = Subgraph(
            self.name(fields["name"]),
            self.picked(fields["inputs"], tensors),
            self.picked(fields["outputs"], tensors),
            [self.operator(f, tensors) for f in self.tables(fields["operators"], layouts.OPERATOR)],
            tensors,
            fields["debug_metadata_index"],
        )
        for tensor in tensors:
            if tensor.producer:
                tensor.buffer = None  # Bytes that an operator overwrites are no constant.
        return graph

    def indices(self, position: int) -> tuple[int, ...]:
        _limit(self.length(position, 4), MAX_OPERANDS, "operands in one list")
        return self.ints(position)

    def picked(self, position: int, tensors: list[Tensor]) -> list[Tensor]:
        return [_pick(tensors, i, "tensor") for i in self.indices(position)] if position else []

    def shape(self, position: int) -> tuple[int, ...]:
        _limit(self.length(position, 4), MAX_RANK, "dimensions in a tensor")
        return self.ints(position)

    def tensor(self, fields: dict[str, Any]) -> Tensor:
        tensor = Tensor(
            self.name(fields["name"]),
            self.shape(fields["shape"]),
            PLAIN[_pick(_DTYPES, fields["type"], "tensor type")],
            _pick(self._buffers, fields["buffer"], "buffer"),
            self.shape(fields["shape_signature"]) if fields["shape_signature"] else None,
            bool(fields["has_rank"]),
            bool(fields["is_variable"]),
        )
        if fields["external_buffer"]:
            raise _Unsupported(f"{tensor} lies in an external file; export it with weights inside")
        if fields["sparsity"]:
            tensor.sparsity = schema.SparsityParametersT.InitFromBuf(self.data, fields["sparsity"])
        if fields["variant_tensors"]:
            tensor.variant_tensors = tuple(
                schema.VariantSubTypeT.InitFromBuf(self.data, at)
                for at in self.positions(fields["variant_tensors"])
            )
        if tensor.shape and min(tensor.shape) < 0:
            raise _Damaged(f"tensor {tensor} has a negative size, {list(tensor.shape)}")
        _limit(size := tensor.size, MAX_ELEMENTS, "values in a tensor")
        if tensor.buffer and size and not (tensor.buffer.nbytes or tensor.sparsity):
            tensor.buffer = None  # Old converters give activations an empty vector.
        stored = None if tensor.sparsity else tensor.buffer
        if stored and stored.nbytes < (needed := tensor.dtype.nbytes(size)):
            raise _Damaged(f"tensor {tensor} needs {needed} bytes and has {stored.nbytes}")
        return tensor

    def quantization(self, tensor: Tensor, position: int, tensors: list[Tensor]) -> None:
        fields = self.table(position, layouts.QUANTIZATION)
        if fields["details_type"] == layouts.BLOCKWISE_DETAILS:
            self.blockwise(tensor, self.table(fields["details"], layouts.BLOCKWISE), tensors)
        elif fields["details_type"]:
            raise _Unsupported(
                f"{tensor} is already quantized, in a custom or multi-axis form; "
                "start from the float model"
            )
        elif tensor.dtype.is_integer and (scale := self.array(fields["scale"], np.float32)).size:
            zero_point = self.array(fields["zero_point"], np.int64)
            # Old converters give a bias the axis of its weights.
            axis = fields["quantized_dimension"] if len(tensor.shape) > 1 else 0
            fits = scale.size in (1, *tensor.shape[max(axis, 0) : axis + 1])
            if not fits or zero_point.size not in (1, scale.size):
                raise _Damaged(f"the scales and zero points of {tensor} do not fit its shape")
            tensor.form = Form(tensor.dtype, scale, zero_point, axis if scale.size > 1 else None)

    def blockwise(self, tensor: Tensor, fields: dict[str, Any], tensors: list[Tensor]) -> None:
        scales, size = _pick(tensors, fields["scales"], "tensor"), fields["block_size"]
        # Writers that leave the zero points out name tensor 0 by default, which is no constant.
        zeros = (
            fields["zero_points"] >= 0 and _pick(tensors, fields["zero_points"], "tensor").buffer
        )
        if (zeros and zeros.read().any()) or {*self.shape(fields["block_shape"])[:-1]} - {1}:
            raise _Unsupported(
                f"{tensor} is already quantized, in blocks with zero points or of several rows; "
                "start from the float model"
            )
        is_readable = scales.is_constant and not scales.sparsity and scales.dtype.numpy.kind == "f"
        divides = size > 0 and tensor.shape and tensor.shape[-1] % size == 0
        if not is_readable or not divides or scales.size * size != tensor.size:
            raise _Damaged(f"the block scales of {tensor} do not fit its shape")
        scale = scales.stored().astype(np.float32).reshape(-1)
        tensor.form, tensor.block_scales = Form(tensor.dtype, scale, block_size=size), scales

    def operator(self, fields: dict[str, Any], tensors: list[Tensor]) -> Operator:
        kind, custom_code, version = _pick(self._codes, fields["opcode_index"], "operator code")
        opaque = {key: fields[key] for key in ("custom_options_format", "debug_metadata_index")}
        for key in ("custom_options", "mutating_variable_inputs"):
            if fields[key]:
                opaque[key] = self.raw(fields[key])
        if (offset := fields["large_custom_options_offset"]) > 1:
            large = self.outside(offset, fields["large_custom_options_size"])
            opaque["custom_options"] = large.read().tobytes()
        indices = self.indices(fields["inputs"])
        return Operator(
            kind,
            [None if index == -1 else _pick(tensors, index, "tensor") for index in indices],
            self.picked(fields["outputs"], tensors),
            self.options(fields, kind),
            version,
            next(self._numbers),
            custom_code,
            tuple(self.picked(fields["intermediates"], tensors)),
            opaque,
        )

    def options(self, fields: dict[str, Any], kind: str) -> Options | None:
        for key, tables in zip(layouts.OPTIONS_FIELDS, UNIONS, strict=True):
            if (code := fields[f"{key}_type"]) and fields[key]:
                if code not in tables:
                    raise _Unsupported(
                        f"{kind} has options of a newer kind; upgrade ai-edge-litert"
                    )
                return self.options_at(fields[key], tables[code])
        return None

    def options_at(self, position: int, table: str) -> Options:
        key = table, self.inline_bytes(position)
        if (options := self._flat_options.get(key)) is None:
            self.slots(position, table, slot_count(table))
            options = Options.unpack(table, self.data, position)
            options = self._options.setdefault(options, options)
            if options.is_flat:
                self._flat_options[key] = options
        return options

    def signature(self, fields: dict[str, Any], graphs: list[Subgraph]) -> Signature:
        graph = _pick(graphs, fields["subgraph_index"], "subgraph")
        inputs, outputs = (
            {
                self.name(entry["name"]): _pick(graph.tensors, entry["tensor_index"], "tensor")
                for entry in self.tables(fields[side], layouts.TENSOR_MAP)
            }
            for side in ("inputs", "outputs")
        )
        if not {*inputs.values()} <= {*graph.inputs} or not {*outputs.values()} <= {*graph.outputs}:
            raise _Damaged("a signature names a tensor that is no input or output")
        return Signature(self.name(fields["signature_key"]), graph, inputs, outputs)


def densified(tensor: Tensor) -> Array:
    """The stored values of a sparse constant, with zeros in the gaps."""
    assert tensor.buffer is not None
    try:
        if tensor.size > MAX_DENSE_VALUES:
            raise ValueError
        places = kept_places(tensor)
        dense = np.zeros(tensor.size, tensor.dtype.numpy)
        dense[places] = tensor.dtype.unpack(tensor.buffer.read(), places.size)
    except (ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError):
        raise ModelError(f"the sparse tensor {tensor} is damaged; export the model again") from None
    return dense.reshape(tensor.shape)


def kept_places(tensor: Tensor) -> Array:
    """The flat position of each stored value."""
    sparsity, shape = tensor.sparsity, tensor.shape
    levels = dict(zip(sparsity.traversalOrder.tolist(), sparsity.dimMetadata, strict=True))
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # A blocked axis is walked twice: from block to block, and later within one.
    for inner, axis in enumerate(
        [] if sparsity.blockMap is None else sparsity.blockMap, len(shape)
    ):
        strides.append(strides[axis])
        strides[axis] *= levels[inner].denseSize
    places = np.zeros(1, np.int64)
    for axis, level in levels.items():
        is_dense = level.format == _DENSE
        counts = level.denseSize if is_dense else np.diff(level.arraySegments.values.astype(int))
        if np.sum(counts) * (places.size if is_dense else 1) > tensor.size:
            raise ValueError
        steps = np.tile(np.arange(counts), places.size) if is_dense else level.arrayIndices.values
        places = np.repeat(places, counts) + steps.astype(np.int64) * strides[axis]
    return places


def index_bytes(tensor: Tensor) -> int:
    """The bytes that the indices of a sparse constant take; 0 for a dense one."""
    levels = (tensor.sparsity and tensor.sparsity.dimMetadata) or ()
    vectors = [vector for level in levels for vector in (level.arraySegments, level.arrayIndices)]
    return sum(np.asarray(vector.values).nbytes for vector in vectors if vector)
