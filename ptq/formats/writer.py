"""Streams a graph into a .tflite file: the tables first, then each buffer as it is made."""

from __future__ import annotations

import io
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, BinaryIO, ClassVar

import numpy as np

from ptq.files import MODEL_FILE, FileKind, PathLike, atomic_output
from ptq.formats import layouts
from ptq.formats.flat import Builder, Parser
from ptq.formats.metadata import placed_at
from ptq.formats.reader import OPERATOR_NAMES, UNKNOWN_OPERATOR
from ptq.graph.buffers import PIECE_BYTES, Buffer, Piece, Stored, results
from ptq.graph.forms import Array
from ptq.graph.model import Model, Operator, Signature, Subgraph, Tensor
from ptq.graph.options import Options, standalone
from ptq.progress import announce

INLINE_LIMIT = (1 << 31) - 1
"""The most that a flatbuffer can span. The buffers of a larger model lie outside it."""
_OUTSIDE_MARKER = "buffer_location"
_CODES = {name: code for code, name in OPERATOR_NAMES.items()}


class ModelFile:
    """A model as a file. Its size is known before any buffer is made."""

    kind: ClassVar[FileKind] = MODEL_FILE

    def __init__(self, model: Model, *, short_zero_points: bool = False) -> None:
        """Only TFLite Micro reads short zero points: one in place of several that are alike."""
        self._layout = _Layout(model, None, short_zero_points)
        if self._layout.end > INLINE_LIMIT:
            # Outside buffers are found from the start of the file, so measure the tables first.
            self._layout = _Layout(model, len(_Layout(model, Builder.ALIGNMENT).tables))
        self._archive = placed_at(model.archive, self._layout.end)
        self.size = self._layout.end + len(self._archive)

    def write(self, file: BinaryIO) -> None:
        written, due, end = file.write(self._layout.tables), 0, self._layout.end
        for piece in results(self._layout.pieces()):
            if (written := written + file.write(piece.data)) >= due:
                announce("Writing", written, end)
                due = min(written + PIECE_BYTES, end)
        assert written == end, "a buffer is not as long as it claims"
        file.write(self._archive)


def save_model(model: Model, path: PathLike) -> None:
    with atomic_output(path, MODEL_FILE, [model.path]) as file:
        ModelFile(model).write(file)


def model_bytes(model: Model) -> bytes:
    file = io.BytesIO()
    ModelFile(model).write(file)
    return file.getvalue()


def model_size(model: Model) -> int:
    return ModelFile(model).size


def has_outside_buffers(content: bytes) -> bool:
    """Whether a file has the form that large models need, which TFLite Micro misreads."""
    parser = Parser(content)
    buffers = parser.positions(parser.table(parser.root(), layouts.MODEL)["buffers"])
    return any(parser.table(at, layouts.BUFFER)["offset"] > 1 for at in buffers)


@lru_cache(64)
def _header(nbytes: int, length: int) -> Piece[Array]:
    raw = np.frombuffer((length % (1 << 32)).to_bytes(4, "little").rjust(nbytes, b"\0"), np.uint8)
    return Piece(0, lambda: raw)


class _Layout(Builder):
    """The tables of a model, and the place of each buffer after them."""

    def __init__(self, model: Model, outside_from: int | None, short: bool = False) -> None:
        super().__init__()
        self._outside_from, self._short_zero_points = outside_from, short
        self._buffers: dict[Buffer, int] = {}
        self._codes: dict[tuple[str, str | None, int], int] = {}
        self._shared: dict[Hashable, int] = {}
        self._starts: dict[Buffer, int] = {}
        self._data_bytes = 0
        self.tables = self.finish(self._model(model), layouts.IDENTIFIER)
        self.end = len(self.tables) + self._data_bytes

    def pieces(self) -> Iterator[Piece[Array]]:
        """What follows the tables: for each buffer, padding, its length and its bytes."""
        position = 0
        for buffer, start in self._starts.items():
            yield _header(start - position, buffer.nbytes)
            yield from buffer.pieces()
            position = start + buffer.nbytes

    def _once(self, key: Hashable, build: Callable[[Any], int]) -> int:
        if (found := self._shared.get(key)) is None:
            found = self._shared[key] = build(key)
        return found

    def _list(self, tables: Iterable[int]) -> int:
        return self.references(list(tables))

    def _model(self, model: Model) -> int:
        indices = {g: {tensor: i for i, tensor in enumerate(g.tensors)} for g in model.subgraphs}
        subgraphs = self._list(self._subgraph(graph, indices[graph]) for graph in model.subgraphs)
        signatures = [
            self._signature(entry, model.subgraphs.index(entry.subgraph), indices[entry.subgraph])
            for entry in model.signatures
        ]
        entries = [(name, buffer) for name, buffer in model.metadata if name != _OUTSIDE_MARKER]
        if self._outside_from is not None:
            entries.append((_OUTSIDE_MARKER, Stored(b"outside flatbuffers")))
        metadata = [
            self.table(layouts.METADATA, name=self.text(name), buffer=self._index(buffer))
            for name, buffer in entries
            if name is not None
        ]
        nameless = [self._index(buffer) for name, buffer in entries if name is None]
        return self.table(
            layouts.MODEL,
            version=layouts.VERSION,
            operator_codes=self._list(self._code(*key) for key in self._codes),
            subgraphs=subgraphs,
            description=self.text(model.description),
            buffers=self._list([self.table(layouts.BUFFER), *map(self._buffer, self._buffers)]),
            metadata_buffer=self.ints(nameless) if nameless else 0,
            metadata=self._list(metadata) if metadata else 0,
            signature_defs=self._list(signatures) if signatures else 0,
        )

    def _index(self, buffer: Buffer | None) -> int:
        """Even an empty constant needs a buffer, or delegates take it for a run-time input."""
        if buffer is None:
            return 0
        return self._buffers.setdefault(buffer, len(self._buffers) + 1)

    def _buffer(self, buffer: Buffer) -> int:
        start = self._data_bytes + 4 + -(self._data_bytes + 4) % self.ALIGNMENT
        self._starts[buffer], self._data_bytes = start, start + buffer.nbytes
        if self._outside_from is not None and not buffer.nbytes:
            return self.table(layouts.BUFFER, data=self.raw(b""))
        if self._outside_from is not None:
            return self.table(layouts.BUFFER, offset=self._outside_from + start, size=buffer.nbytes)
        # While measuring a model that is too large for this form, the reference must still fit.
        return self.table(layouts.BUFFER, data=4 - min(start, INLINE_LIMIT))

    def _code(self, kind: str, custom_code: str | None, version: int) -> int:
        code = _CODES[kind] if kind in _CODES else int(kind.removeprefix(UNKNOWN_OPERATOR))
        return self.table(
            layouts.OPERATOR_CODE,
            deprecated_builtin_code=max(min(code, 127), 0),
            custom_code=self.text(custom_code) if custom_code else 0,
            version=version,
            builtin_code=code,
        )

    def _subgraph(self, graph: Subgraph, index: dict[Tensor, int]) -> int:
        return self.table(
            layouts.SUBGRAPH,
            tensors=self._list(self._tensor(tensor, index) for tensor in graph.tensors),
            inputs=self.ints([index[tensor] for tensor in graph.inputs]),
            outputs=self.ints([index[tensor] for tensor in graph.outputs]),
            operators=self._list(self._operator(op, index) for op in graph.operators),
            name=self.text(graph.name),
            debug_metadata_index=graph.debug_metadata_index,
        )

    def _tensor(self, tensor: Tensor, index: dict[Tensor, int]) -> int:
        variants = list(map(self._generated, tensor.variant_tensors))
        shape, signature, form = tensor.shape, tensor.shape_signature, tensor.form
        is_stored = tensor.buffer and not tensor.producer
        return self.table(
            layouts.TENSOR,
            # Some runtimes change the shapes of activations in place, so only constants share.
            shape=self._once(shape, self.ints) if is_stored else self.ints(shape),
            type=form.dtype.code,
            buffer=self._index(tensor.buffer) if is_stored else 0,
            name=self.text(tensor.name) if tensor.name else self._once("", self.text),
            quantization=self._quantization(tensor, index) if form.is_quantized else 0,
            is_variable=tensor.is_variable,
            sparsity=self._generated(tensor.sparsity) if tensor.sparsity else 0,
            shape_signature=0 if signature is None else self.ints(signature),
            has_rank=tensor.has_rank,
            variant_tensors=self._list(variants) if variants else 0,
        )

    def _quantization(self, tensor: Tensor, index: dict[Tensor, int]) -> int:
        form = tensor.form
        if tensor.block_scales:
            scales = index[tensor.block_scales]
            return self.table(
                layouts.QUANTIZATION,
                details_type=layouts.BLOCKWISE_DETAILS,
                details=self.table(
                    layouts.BLOCKWISE,
                    scales=scales,
                    zero_points=-1,
                    block_size=form.block_size or 0,
                ),
            )
        # Zero points take twice the room of scales and are mostly alike, so tensors share them.
        zero_points = form.zero_point.tobytes() * (form.scale.size // form.zero_point.size)
        if self._short_zero_points and np.ptp(form.zero_point) == 0:
            zero_points = form.zero_point[:1].tobytes()
        return self.table(
            layouts.QUANTIZATION,
            scale=self.array(form.scale),
            zero_point=self._once(zero_points, self._zero_points),
            quantized_dimension=form.axis or 0,
        )

    def _generated(self, native: object) -> int:
        return self.embedded(standalone(native))

    def _zero_points(self, raw: bytes) -> int:
        return self.array(np.frombuffer(raw, np.int64))

    def _options(self, options: Options) -> int:
        return self.embedded(options.pack())

    def _operator(self, op: Operator, index: dict[Tensor, int]) -> int:
        fields = {
            key: self.raw(value, alignment=self.ALIGNMENT) if isinstance(value, bytes) else value
            for key, value in op.opaque.items()
        }
        if (options := op.options) is not None:
            union, code = options.union
            key = layouts.OPTIONS_FIELDS[union]
            fields[key] = self._once(options, self._options)
            fields[f"{key}_type"] = code
        if op.intermediates:
            fields["intermediates"] = self.ints([index[tensor] for tensor in op.intermediates])
        opcode = op.kind, op.custom_code, op.version
        return self.table(
            layouts.OPERATOR,
            opcode_index=self._codes.setdefault(opcode, len(self._codes)),
            inputs=self.ints([-1 if tensor is None else index[tensor] for tensor in op.inputs]),
            outputs=self.ints([index[tensor] for tensor in op.outputs]),
            **fields,
        )

    def _signature(self, signature: Signature, subgraph: int, index: dict[Tensor, int]) -> int:
        inputs, outputs = (
            self._list(
                self.table(layouts.TENSOR_MAP, name=self.text(name), tensor_index=index[tensor])
                for name, tensor in side.items()
            )
            for side in (signature.inputs, signature.outputs)
        )
        return self.table(
            layouts.SIGNATURE,
            inputs=inputs,
            outputs=outputs,
            signature_key=self.text(signature.key or ""),
            subgraph_index=subgraph,
        )
