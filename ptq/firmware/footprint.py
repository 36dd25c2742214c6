"""What a model takes of a microcontroller: flash, RAM and work."""

from __future__ import annotations

from collections.abc import Iterator

from ptq.firmware.arena import arena_of
from ptq.firmware.kernels import is_known
from ptq.firmware.lifetimes import OFFLINE_PLAN
from ptq.firmware.work import multiplications
from ptq.graph import DType, Form, Model, Operator, Subgraph, Tensor
from ptq.record import Record
from ptq.text import byte_size, printable, shortened

_WORTH_SAYING = 0.02
"""The share of the arena that integer inputs and outputs have to save."""


class IntegerIO(Record):
    dtype: str
    arena_bytes: int


class Footprint(Record):
    weight_bytes: int
    """Of all constants, without their scales."""
    arena_bytes: int | None
    """Enough for TFLite Micro's reference kernels. None where `compiler` has yet to decide it."""
    arena_peak: str | None
    """The operator at which the most activations live."""
    integer_io: IntegerIO | None
    """What `--io` would give, where float inputs and outputs cost RAM."""
    compiler: str | None
    multiplications: int
    """Of layers, in one call. Those within custom or compiled operators are not seen."""
    uncounted: list[str]
    """Custom operators, whose kernels may want more of the arena."""
    uncalled: list[str]
    """Signatures other than the first subgraph's, which TFLite Micro prepares but cannot call."""

    def lines(self, file_bytes: int) -> Iterator[str]:
        """For a summary."""
        rest = byte_size(max(file_bytes - self.weight_bytes, 0))
        parts = f"{byte_size(self.weight_bytes)} of weights, {rest} of names, scales and tables"
        before = f" before {self.compiler}" if self.compiler else ""
        yield printable(f"Flash      {byte_size(file_bytes)}{before}: {parts}")
        for number, line in enumerate(self._arena()):
            yield printable(f"{'' if number else 'Arena':<11}{line}")
        if self.multiplications:
            yield f"Work       {self.multiplications:,} multiplications"

    def _arena(self) -> Iterator[str]:
        if self.arena_bytes is None:
            yield f"{self.compiler} decides it; `ptq inspect` reads it from the compiled model"
            return
        yield f"{_bytes(self.arena_bytes)}, estimated for TFLite Micro's reference kernels"
        if self.arena_peak:
            yield f"the peak is at {self.arena_peak}"
        if io := self.integer_io:
            saving = byte_size(self.arena_bytes - io.arena_bytes)
            yield f"`--io {io.dtype}` saves {saving}, and leaves {_bytes(io.arena_bytes)}"
        if self.uncounted:
            yield f"without what {', '.join(self.uncounted)} may ask for"
        if self.uncalled:
            keys = ", ".join(map(repr, self.uncalled))
            yield f"with {keys}, which TFLite Micro cannot call and may fail to load"
            yield "`ptq export --strip --target tflite-micro` keeps only the first subgraph"


def footprint_of(model: Model, compiler: str = "") -> Footprint:
    """`compiler` is the target's."""
    tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
    buffers = {tensor.buffer for tensor in tensors if tensor.buffer and not tensor.producer}
    arena = None if compiler and not is_compiled(model) else arena_of(model)
    return Footprint(
        weight_bytes=sum(buffer.nbytes for buffer in buffers),
        arena_bytes=arena.nbytes if arena else None,
        arena_peak=_label(arena.peak) if arena and arena.peak else None,
        integer_io=_integer_io(model, arena.nbytes) if arena else None,
        compiler=None if arena else compiler,
        multiplications=multiplications(model),
        uncalled=uncalled_signatures(model),
        uncounted=sorted({op.custom_code or "" for op in model.operators if not is_known(op)}),
    )


def uncalled_signatures(model: Model) -> list[str]:
    return [
        entry.key or "" for entry in model.signatures if entry.subgraph is not model.subgraphs[0]
    ]


def is_compiled(model: Model) -> bool:
    return OFFLINE_PLAN in dict(model.metadata)


def _bytes(count: int) -> str:
    return f"{count:,} bytes ({byte_size(count)})"


def _label(op: Operator) -> str:
    number = f"#{op.number} " * (op.number >= 0)
    return f"{number}{op.custom_code or op.kind}" + f" '{shortened(op.name)}'" * bool(op.name)


def _integer_io(model: Model, nbytes: int) -> IntegerIO | None:
    main = model.subgraphs[0]
    inner = [*map(_behind_input, main.inputs), *map(_behind_output, main.outputs)]
    if is_compiled(model) or not any(inner):
        return None
    dtype = max(filter(None, inner), key=lambda tensor: tensor.size).dtype
    twin = model.copy()
    for graph in {entry.subgraph for entry in twin.entries}:
        _give_integer_ends(graph, Form.per_tensor(dtype, 1))
    less = arena_of(twin).nbytes
    return IntegerIO(dtype=dtype, arena_bytes=less) if less < (1 - _WORTH_SAYING) * nbytes else None


def _behind_input(tensor: Tensor) -> Tensor | None:
    """The integers that a float input becomes at once."""
    is_converted = tensor.is_float and [op.kind for op in tensor.readers] == ["QUANTIZE"]
    return next(iter(tensor.readers[0].outputs), None) if is_converted else None


def _behind_output(tensor: Tensor) -> Tensor | None:
    op = tensor.producer
    source = op.input(0) if op and op.kind == "DEQUANTIZE" and not tensor.readers else None
    return source if source and source.dtype in (DType.INT8, DType.INT16) else None


def _give_integer_ends(graph: Subgraph, form: Form) -> None:
    """Each float end loses its conversion, or gains one."""
    gone: set[object] = set()
    for place, end in enumerate(graph.inputs):
        if inner := _behind_input(end):
            graph.inputs[place] = inner
            gone |= {end, *end.readers}
        elif end.is_float:
            graph.inputs[place] = outer = end.like("", form)
            graph.operators.insert(0, Operator("DEQUANTIZE", [outer], [end]))
    for place, end in enumerate(graph.outputs):
        if inner := _behind_output(end):
            graph.outputs[place] = inner
            gone |= {end, end.producer}
        elif end.is_float:
            graph.outputs[place] = outer = end.like("", form)
            graph.operators.append(Operator("QUANTIZE", [end], [outer]))
    graph.operators = [op for op in graph.operators if op not in gone]
    graph.tensors = [tensor for tensor in graph.tensors if tensor not in gone]
    graph.link()
