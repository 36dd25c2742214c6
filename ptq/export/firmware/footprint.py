"""What a model takes of a microcontroller: flash, RAM and multiplications."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ptq.export.firmware.arena import OFFLINE_PLAN, arena_of
from ptq.export.firmware.builds import KERNEL_LIBRARIES, REFERENCE
from ptq.export.firmware.kernels import by_kind, is_known, length, operand, result
from ptq.graph import DType, Form, Model, Operator, Subgraph, Tensor
from ptq.record import Record
from ptq.targets import Target, load_target
from ptq.text import byte_size, printable, shortened

_MOST_DEPTH = 8
"""The deepest nesting of subgraph calls that is followed."""

_LEAST_SAVING = 0.02
"""`--io` is suggested only if it saves this share of the arena."""


def multiplications(model: Model) -> int:
    """The multiplications of one call. A loop counts once, and an IF by its heavier branch."""
    calls = [[op for op in graph.operators if op.callees] for graph in model.subgraphs]
    own = [sum(map(_of_operator, graph.operators)) for graph in model.subgraphs]
    totals = own
    for _ in range(_MOST_DEPTH * any(calls)):
        totals = [
            n + sum(_of_call(op, totals) for op in ops) for n, ops in zip(own, calls, strict=True)
        ]
    return totals[0]


def _of_call(op: Operator, totals: list[int]) -> int:
    counts = [totals[callee] for callee in op.callees]
    return 0 if op.kind == "CALL_ONCE" else max(counts) if op.kind == "IF" else sum(counts)


def _of_operator(op: Operator) -> int:
    return _COUNTS[op.kind](op) if op.kind in _COUNTS else 0


def _rows(tensor: Tensor, axis: int = -1) -> int:
    return tensor.size // max(length(tensor, axis), 1)


def _gathering(axis: int) -> Callable[[Operator], int]:
    """Each output value is a sum over the weights of its channel, which `axis` runs over."""
    return lambda op: result(op).size * _rows(operand(op, 1), axis)


def _recurrent(op: Operator) -> int:
    matrices = (t for t in op.operands[1:] if len(t.shape) == 2 and not t.is_variable)
    return _rows(operand(op, 0)) * sum(tensor.size for tensor in matrices)


_COUNTS: dict[str, Callable[[Operator], int]] = by_kind(
    {
        "CONV_2D FULLY_CONNECTED": _gathering(0),
        "DEPTHWISE_CONV_2D CONV_3D": _gathering(-1),
        "TRANSPOSE_CONV CONV_3D_TRANSPOSE": lambda op: _rows(operand(op, 2)) * operand(op, 1).size,
        "BATCH_MATMUL": lambda op: (
            result(op).size * length(operand(op, 0), -2 if op.option("adj_x") else -1)
        ),
        "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM SVDF": _recurrent,
        "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN": _recurrent,
    }
)


class IntegerIO(Record):
    dtype: str
    arena_bytes: int


class Footprint(Record):
    weight_bytes: int
    """The bytes of all constants, without their scales."""
    arena_bytes: int | None
    """Enough for TFLite Micro with `kernel_library`. None where `compiler` has yet to decide it."""
    kernel_library: str
    larger_arenas: dict[str, int]
    """The target's `variants` whose kernels need more, and how much."""
    arena_peak: str | None
    """The operator at which the most activations live."""
    integer_io: IntegerIO | None
    """What `--io` would give, where float inputs and outputs cost RAM."""
    compiler: str | None
    multiplications: int
    """In the layers, for one call. Custom and compiled operators are not counted."""
    uncounted: list[str]
    """Custom operators, whose kernels may want more of the arena."""
    uncalled: list[str]
    """Signatures other than the first subgraph's, which TFLite Micro prepares but cannot call."""

    def lines(self, file_bytes: int) -> Iterator[str]:
        """Its lines in a summary."""
        rest = byte_size(max(file_bytes - self.weight_bytes, 0))
        parts = f"{byte_size(self.weight_bytes)} of weights, {rest} of names, scales and tables"
        before = f" before {self.compiler}" if self.compiler else ""
        yield printable(f"Flash      {byte_size(file_bytes)}{before}: {parts}")
        for number, line in enumerate(self._arena()):
            yield printable(f"{'' if number else 'Arena':<11}{line}")
        if self.multiplications:
            yield f"Work       {self.multiplications:,} multiplications"

    def other_kernels(self) -> Iterator[str]:
        """A sentence on each variant of the target for which the arena is too small."""
        for name, count in self.larger_arenas.items():
            yield f"{count:,} bytes with the kernels of `--target {name}`"

    def _arena(self) -> Iterator[str]:
        if self.arena_bytes is None:
            yield f"{self.compiler} decides it; `ptq inspect` reads it from the compiled model"
            return
        kernels = KERNEL_LIBRARIES[self.kernel_library].description
        yield f"{_bytes(self.arena_bytes)}, estimated for {kernels}"
        yield from self.other_kernels()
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


def footprint_of(model: Model, target: Target | None = None) -> Footprint:
    """What a model takes of a microcontroller; without a target, with the reference kernels."""
    compiler, library = (target.compiler, target.kernel_library) if target else ("", REFERENCE)
    buffers = {tensor.buffer for tensor in model.tensors if tensor.buffer and not tensor.producer}
    arena = None if compiler and not is_compiled(model) else arena_of(model, library)
    return Footprint(
        weight_bytes=sum(buffer.nbytes for buffer in buffers),
        arena_bytes=arena.nbytes if arena else None,
        kernel_library=library,
        larger_arenas=_larger_arenas(model, target, arena.nbytes) if arena and target else {},
        arena_peak=_label(arena.peak) if arena and arena.peak else None,
        integer_io=_integer_io(model, library, arena.nbytes) if arena else None,
        compiler=None if arena else compiler,
        multiplications=multiplications(model),
        uncalled=uncalled_signatures(model),
        uncounted=sorted({op.custom_code or "" for op in model.operators if not is_known(op)}),
    )


def _larger_arenas(model: Model, target: Target, nbytes: int) -> dict[str, int]:
    arenas = {
        variant.name: arena_of(model, variant.kernel_library).nbytes
        for variant in map(load_target, target.variants)
        if variant.kernel_library != target.kernel_library
    }
    return {name: count for name, count in arenas.items() if count > nbytes}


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


def _integer_io(model: Model, kernel_library: str, nbytes: int) -> IntegerIO | None:
    main = model.subgraphs[0]
    inner = [*map(_behind_input, main.inputs), *map(_behind_output, main.outputs)]
    if is_compiled(model) or not any(inner):
        return None
    dtype = max(filter(None, inner), key=lambda tensor: tensor.size).dtype
    twin = model.copy()
    for graph in {entry.subgraph for entry in twin.entries}:
        _give_integer_io(graph, Form.per_tensor(dtype, 1))
    less = arena_of(twin, kernel_library).nbytes
    return IntegerIO(dtype=dtype, arena_bytes=less) if less < (1 - _LEAST_SAVING) * nbytes else None


def _behind_input(tensor: Tensor) -> Tensor | None:
    """The integers that a float input becomes at once."""
    is_converted = tensor.is_float and [op.kind for op in tensor.readers] == ["QUANTIZE"]
    return next(iter(tensor.readers[0].outputs), None) if is_converted else None


def _behind_output(tensor: Tensor) -> Tensor | None:
    op = tensor.producer
    source = op.input(0) if op and op.kind == "DEQUANTIZE" and not tensor.readers else None
    return source if source and source.dtype in (DType.INT8, DType.INT16) else None


def _give_integer_io(graph: Subgraph, form: Form) -> None:
    """Changes the model as `--io` would: each float input or output loses or gains a conversion."""
    gone: set[object] = set()
    for place, port in enumerate(graph.inputs):
        if inner := _behind_input(port):
            graph.inputs[place] = inner
            gone |= {port, *port.readers}
        elif port.is_float:
            graph.inputs[place] = outer = port.like("", form)
            graph.operators.insert(0, Operator("DEQUANTIZE", [outer], [port]))
    for place, port in enumerate(graph.outputs):
        if inner := _behind_output(port):
            graph.outputs[place] = inner
            gone |= {port, port.producer}
        elif port.is_float:
            graph.outputs[place] = outer = port.like("", form)
            graph.operators.append(Operator("QUANTIZE", [port], [outer]))
    graph.operators = [op for op in graph.operators if op not in gone]
    graph.tensors = [tensor for tensor in graph.tensors if tensor not in gone]
    graph.link()
