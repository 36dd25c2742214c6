"""Models, subgraphs, operators and tensors, as objects that point at each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ptq.graph.buffers import (
    PIECE_BYTES,
    SMALL_BYTES,
    Buffer,
    Computed,
    Piece,
    Result,
    results,
    spilled,
)
from ptq.graph.forms import FLOAT, PLAIN, Array, DType, Form
from ptq.graph.options import Options
from ptq.text import printable, quoted


@dataclass(eq=False, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    form: Form = FLOAT
    buffer: Buffer | None = None
    """A constant's bytes. If it also has a producer it is folded, and a file holds the producer."""
    shape_signature: tuple[int, ...] | None = None
    has_rank: bool = True
    is_variable: bool = False
    sparsity: Any = None
    variant_tensors: tuple[Any, ...] = ()
    block_scales: Tensor | None = None
    """The tensor in which a file keeps the scales of a blockwise form."""
    producer: Operator | None = field(default=None, repr=False)
    readers: list[Operator] = field(default_factory=list, repr=False)
    formula: Operator | None = field(default=None, repr=False)
    """The operator that computes a folded constant. It is remembered after it leaves the graph."""
    given_dtype: DType | None = None
    """The 16-bit type that an activation has in the given file, if it was widened to float32."""

    @classmethod
    def constant(cls, name: str, stored: Array, form: Form | None = None) -> Tensor:
        form = form or PLAIN[DType(stored.dtype.name)]
        return cls(name, stored.shape, form, spilled(form.dtype.pack(stored)))

    @property
    def dtype(self) -> DType:
        return self.form.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def open_shape(self) -> tuple[int, ...]:
        """The shape, with -1 where a size is known only at run time."""
        signature = self.shape_signature or ()
        return signature if len(signature) == len(self.shape) else self.shape

    @property
    def is_constant(self) -> bool:
        return self.buffer is not None

    @property
    def is_float(self) -> bool:
        return self.form.dtype is FLOAT.dtype

    def stored(self) -> Array:
        """A dense constant's values as the file holds them, one to an element."""
        assert self.buffer is not None and self.sparsity is None
        return self.form.dtype.unpack(self.buffer.read(), prod(self.shape)).reshape(self.shape)

    def real(self) -> Array:
        return self.form.decode(self.stored())

    def pieces(
        self, work: Callable[[Array, slice], Result], nbytes: int = PIECE_BYTES
    ) -> Iterator[Piece[Result]]:
        """Splits `work(values, rows)` over runs of a constant's rows, in bounded memory."""
        values, buffer = self.stored().reshape(self.shape or (1,)), self.buffer
        assert buffer is not None
        if values.nbytes < SMALL_BYTES:
            yield Piece(0, partial(work, values, slice(None)))
            return
        row_bytes = max(1, values[:1].nbytes)
        # A multiple of four rows ends on a byte at any width.
        count = max(1, nbytes // (4 * row_bytes)) * 4

        def on_rows(rows: slice) -> Result:
            buffer.will_read(rows.start * row_bytes, values[rows].nbytes)
            return work(values[rows], rows)

        for start in range(0, len(values), count):
            rows = slice(start, min(start + count, len(values)))
            yield Piece((rows.stop - start) * row_bytes, partial(on_rows, rows))

    def by_rows(self, work: Callable[[Array, slice], Array], nbytes: int = PIECE_BYTES) -> Array:
        """Does `work(values, rows)` on all cores, and joins its results."""
        return np.concatenate(list(results(self.pieces(work, nbytes))))

    def with_rows(self, how: Callable[[Array], Array]) -> Tensor:
        """A constant like this one, made in bounded memory. `how` changes a few rows at a time."""
        assert self.buffer is not None
        pieces = partial(self.pieces, lambda rows, _: self.dtype.pack(how(rows)))
        return self.like(self.name, self.form, spilled(Computed(self.buffer.nbytes, pieces)))

    def encoded(self, form: Form) -> Buffer:
        """A float constant's nearest values in `form`, made when they are read."""

        def encode(values: Array, rows: slice) -> Array:
            return form.dtype.pack(form.rows(rows, self.shape).encode(values))

        return Computed(form.dtype.nbytes(self.size), partial(self.pieces, encode))

    def like(self, name: str, form: Form, buffer: Buffer | None = None) -> Tensor:
        """A new tensor of the same shape."""
        return Tensor(name, self.shape, form, buffer, self.shape_signature, self.has_rank)

    def __str__(self) -> str:
        return quoted(self.name)


@dataclass(eq=False, slots=True)
class Operator:
    kind: str
    """A built-in operator's name, such as CONV_2D, or CUSTOM."""
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Options | None = None
    version: int = 1
    number: int = -1
    """Its place in the file that it came from, counted through all subgraphs."""
    custom_code: str | None = None
    intermediates: tuple[Tensor, ...] = ()
    opaque: Mapping[str, Any] = field(default_factory=dict)
    """Fields that are only carried through, such as custom options."""

    def input(self, position: int | None) -> Tensor | None:
        """The operand at a position, or None if it is left out."""
        return None if position is None or position >= len(self.inputs) else self.inputs[position]

    def option(self, name: str, default: Any = None) -> Any:
        return default if self.options is None else self.options.get(name, default)

    def rewired(
        self,
        inputs: list[Tensor | None],
        outputs: list[Tensor],
        intermediates: Iterable[Tensor] = (),
    ) -> Operator:
        """The same operator on other tensors."""
        identity = self.options, self.version, self.number, self.custom_code
        return Operator(self.kind, inputs, outputs, *identity, tuple(intermediates), self.opaque)

    def mapped(self, twins: Mapping[Tensor, Tensor]) -> Operator:
        """The same operator, with each tensor replaced by its twin."""
        inputs = [tensor and twins[tensor] for tensor in self.inputs]
        outputs = [twins[tensor] for tensor in self.outputs]
        return self.rewired(inputs, outputs, [twins[tensor] for tensor in self.intermediates])

    @property
    def operands(self) -> list[Tensor]:
        return list(filter(None, self.inputs))

    @property
    def callees(self) -> list[int]:
        """The positions of the subgraphs that it runs."""
        return [] if self.options is None else self.options.callees

    @property
    def has_floats(self) -> bool:
        return any(tensor.is_float for tensor in self.operands + self.outputs)

    @property
    def fused(self) -> str:
        """The name of its fused activation, or "NONE"."""
        return str(self.option("fused_activation_function", "NONE"))

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else ""

    def __str__(self) -> str:
        return f"#{self.number} {printable(self.custom_code or self.kind)} {quoted(self.name)}"


@dataclass(eq=False)
class Subgraph:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    tensors: list[Tensor] = field(default_factory=list)
    debug_metadata_index: int = -1

    def __post_init__(self) -> None:
        self.link()

    def link(self) -> None:
        """Brings `tensors`, producers and readers up to date; call it after changing operators."""
        used = [t for op in self.operators for t in (*op.inputs, *op.outputs, *op.intermediates)]
        found = list(filter(None, [*self.tensors, *self.inputs, *used, *self.outputs]))
        found += [tensor.block_scales for tensor in found if tensor.block_scales]
        self.tensors = list(dict.fromkeys(found))
        for tensor in self.tensors:
            tensor.producer, tensor.readers = None, []
        for op in self.operators:
            for tensor in filter(None, dict.fromkeys(op.inputs)):
                tensor.readers.append(op)
            for tensor in op.outputs:
                tensor.producer = op


@dataclass(eq=False)
class Signature:
    key: str | None
    """None stands for the first subgraph of a model without signatures."""
    subgraph: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    def encoded(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The stored values for real inputs."""
        return {name: tensor.form.encode(inputs[name]) for name, tensor in self.inputs.items()}


@dataclass(eq=False)
class Model:
    subgraphs: list[Subgraph]
    signatures: list[Signature] = field(default_factory=list)
    description: str = ""
    metadata: list[tuple[str | None, Buffer]] = field(default_factory=list)
    """Entries of the old, nameless list of metadata buffers have None for a name."""
    archive: bytes = b""
    """The zip archive that is appended to the file."""
    source: Buffer | None = None
    """The whole file that the model was read from, and its path if it had one."""
    path: Path | None = None
    unknown_tables: tuple[str, ...] = ()
    """Tables of that file which hold fields from a newer schema, and so cannot be written again."""

    @property
    def operators(self) -> list[Operator]:
        return [op for subgraph in self.subgraphs for op in subgraph.operators]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for subgraph in self.subgraphs for tensor in subgraph.tensors]

    @property
    def entries(self) -> list[Signature]:
        """The ways to call the model: its signatures, or its first subgraph by tensor names."""
        main = self.subgraphs[0]
        return self.signatures or [Signature(None, main, named(main.inputs), named(main.outputs))]

    def copy(self) -> Model:
        """A graph that can be changed without changing this one. Buffers are shared."""
        twins = {old: replace(old) for old in self.tensors}
        for tensor in twins.values():
            tensor.block_scales = tensor.block_scales and twins[tensor.block_scales]

        def copied(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [twins[tensor] for tensor in tensors]

        graphs = {
            graph: replace(
                graph,
                inputs=copied(graph.inputs),
                outputs=copied(graph.outputs),
                tensors=copied(graph.tensors),
                operators=[op.mapped(twins) for op in graph.operators],
            )
            for graph in self.subgraphs
        }
        signatures = [
            Signature(
                old.key,
                graphs[old.subgraph],
                {name: twins[tensor] for name, tensor in old.inputs.items()},
                {name: twins[tensor] for name, tensor in old.outputs.items()},
            )
            for old in self.signatures
        ]
        return replace(self, subgraphs=list(graphs.values()), signatures=signatures)


def named(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """Tensors by name. An empty or repeated name gets `#position` appended."""
    found: dict[str, Tensor] = {}
    for position, tensor in enumerate(tensors):
        name = tensor.name
        while not name or name in found:
            name += f"#{position}"
        found[name] = tensor
    return found
