"""`ptq inspect`: describes any model or bundle, and what of it a target will not run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainSerializer

from ptq.export.firmware.footprint import Footprint, footprint_of, is_compiled
from ptq.files import PathLike
from ptq.formats.opening import open_container
from ptq.graph import Buffer, DType, Model, Operator, Tensor
from ptq.ops import CONVERSIONS, precision_of
from ptq.ops.precision import unconverted
from ptq.record import Record
from ptq.targets import Status, target_for
from ptq.text import byte_size, counted, listed, printable, shortened, table

if TYPE_CHECKING:
    from ptq.targets import Target


_ANSWERS = {True: "yes", False: "no", None: None}
_NOT_NUMBERS = (DType.BOOL, DType.STRING, DType.RESOURCE, DType.VARIANT)

Numbers = Annotated[Any, PlainSerializer(lambda values: values.tolist(), return_type=list[Any])]
"""An array, which becomes a list only for JSON: a model can have millions of scales."""


class Storage(Record):
    dtype: str
    bits: int
    """0 where values have no fixed size."""
    signed: bool | None
    """None where values are not numbers."""


class Quantization(Record):
    """real = scale * (stored - zero_point)."""

    scale: Numbers
    zero_point: Numbers
    """One for each scale, or one for them all."""
    axis: int | None
    block_size: int | None

    def __str__(self) -> str:
        text = f"scale {_extent(self.scale, '.6g')}, zero point {_extent(self.zero_point, 'd')}"
        if self.block_size:
            return f"blocks of {self.block_size}: {text}"
        return text if self.axis is None else f"axis {self.axis}: {text}"


class TensorRecord(Record):
    subgraph: int
    index: int
    """Its position in its subgraph."""
    name: str
    shape: tuple[int, ...]
    """-1 stands for any size."""
    storage: Storage
    quantization: Quantization | None
    bytes: int | None
    """None unless it is a constant."""


class OperatorRecord(Record):
    index: int
    """As recipes select it: counted through all subgraphs."""
    subgraph: int
    type: str
    version: int
    name: str
    precision: str
    bytes: int
    inputs: list[int | None]
    outputs: list[int]


class SignatureRecord(Record):
    key: str | None
    subgraph: int
    inputs: dict[str, TensorRecord]
    outputs: dict[str, TensorRecord]

    def __str__(self) -> str:
        title = "No signature" if self.key is None else f"Signature '{printable(self.key)}'"
        sides = {"input": self.inputs, "output": self.outputs}
        rows = [
            (side, shortened(name), list(t.shape), t.storage.dtype, t.quantization)
            for side, tensors in sides.items()
            for name, t in tensors.items()
        ]
        headings = ["", "name", "shape", "dtype", "quantization"]
        return f"{title} (subgraph {self.subgraph})\n{table(headings, rows)}"


class Problem(Record):
    operator: int | None
    """None if the problem concerns the whole model."""
    type: str | None
    name: str | None
    problem: str

    @classmethod
    def of(cls, op: Operator | None, problem: str) -> Problem:
        if op is None:
            return cls(operator=None, type=None, name=None, problem=problem)
        kind = op.custom_code or op.kind
        return cls(operator=op.number, type=kind, name=op.name, problem=problem)

    def __str__(self) -> str:
        name = shortened(self.name or "")
        where = "" if self.operator is None else f"#{self.operator} {self.type} '{name}': "
        return printable(where + self.problem)


class Inspection(Footprint):
    """The description of one model."""

    bytes: int
    signatures: list[SignatureRecord]
    operators: list[OperatorRecord]
    tensors: list[TensorRecord]
    target: str | None
    problems: list[Problem]
    """Why the model will not run on the target."""
    risks: list[Problem]
    """What runs there, but is wrong for some values."""
    slow: list[Problem]

    def __str__(self) -> str:
        footprint = "\n".join(self.lines(self.bytes))
        return "\n\n".join([*self._contents(), footprint, *self._verdicts()])

    def in_bundle(self) -> str:
        """The text without the footprint, since no microcontroller runs a bundle."""
        return "\n\n".join([*self._contents(), *self._verdicts()])

    def _contents(self) -> Iterator[str]:
        yield from map(str, self.signatures)
        has_calls = any(tensor.subgraph for tensor in self.tensors)

        def label(subgraph: int, index: int | None) -> str:
            return "-" if index is None else f"{subgraph}:{index}" if has_calls else str(index)

        def flow(op: OperatorRecord) -> str:
            sides = ([label(op.subgraph, i) for i in side] for side in (op.inputs, op.outputs))
            return " > ".join(",".join(s if len(s) < 6 else [*s[:4], "..."]) for s in sides)

        yield "Tensors\n" + table(
            [">#", "shape", "dtype", ">bits", "signed", ">bytes", "quantization", "name"],
            (
                (
                    *(label(t.subgraph, t.index), list(t.shape), t.storage.dtype, t.storage.bits),
                    *(_ANSWERS[t.storage.signed], t.bytes, t.quantization, shortened(t.name)),
                )
                for t in self.tensors
            ),
        )
        yield "Operators\n" + table(
            [">#", "type", "precision", ">bytes", "tensors", "name"],
            (
                (op.index, op.type, op.precision, op.bytes, flow(op), shortened(op.name))
                for op in self.operators
            ),
        )
        totals = f"{byte_size(self.bytes)}, {counted(len(self.operators), 'operator')}"
        kinds = Counter(op.precision for op in self.operators).most_common()
        yield "\n  ".join([totals, *(f"{count} {precision}" for precision, count in kinds)])

    def _verdicts(self) -> Iterator[str]:
        if self.target is not None:
            verdict = "Will not run on {}:" if self.problems else "Runs on {}."
            yield "\n  - ".join([verdict.format(printable(self.target)), *map(str, self.problems)])
        for heading, found in (("Wrong for some values:", self.risks), ("Slow:", self.slow)):
            if found:
                yield "\n  - ".join([heading, *_by_reason(found)])


class SectionRecord(Record):
    type: str
    name: str | None
    """As rules select it."""
    bytes: int
    model: Inspection | None
    """None also for the main model, which the bundle's own keys describe."""


class BundleInspection(Inspection):
    """The description of a bundle's main model, followed by its sections."""

    section: str
    """The name of the main model's section."""
    sections: list[SectionRecord]

    def __str__(self) -> str:
        models = [(s.name, s.model) for s in self.sections if s.model] + [(self.section, self)]
        parts = [f"Section {name}\n\n{model.in_bundle()}" for name, model in models]
        rows = [(each.type, each.name, byte_size(each.bytes)) for each in self.sections]
        heading = f"A bundle of {counted(len(rows), 'section')}"
        return "\n\n".join([*parts, f"{heading}\n{table(['type', 'name', '>size'], rows)}"])


def inspect(model: PathLike | bytes, *, target: PathLike | None = None) -> Inspection:
    """Describes a model or a bundle: its signatures, tensors, operators, flash and RAM.

    With a `target`, the result's `problems` list what will not run there.
    """
    file = open_container(model)
    target = target and target_for(file, target)
    described = {
        section: describe(file.model(section), target)
        for section in file.models
        if section == file.main or not file.has_outside_weights(section)
    }
    main = described.pop(file.main)
    if not file.is_archive:
        return main
    main.bytes = file.size
    main.problems += [
        each.model_copy(update={"problem": f"in the section {section.name}, {each.problem}"})
        for section, other in described.items()
        for each in other.problems
    ]
    sections = [
        SectionRecord(type=s.kind, name=s.name or None, bytes=s.nbytes, model=described.get(s))
        for s in file.sections
    ]
    return BundleInspection(**dict(main), section=file.main.name, sections=sections)


def describe(model: Model, name_or_path: PathLike | None) -> Inspection:
    """Describes one model, for the target of that name or path if there is one."""
    assert model.source is not None
    target, problems = None, defaultdict[Status, list[Problem]](list)
    if name_or_path is not None:
        from ptq.targets import load_target

        target = load_target(name_or_path)
        for op, text, status in _findings(model, target):
            problems[status].append(Problem.of(op, text))
    storage = {dtype: _storage(dtype) for dtype in DType}
    tensors = {
        tensor: _tensor(number, index, tensor, storage[tensor.dtype])
        for number, graph in enumerate(model.subgraphs)
        for index, tensor in enumerate(graph.tensors)
    }
    sizes = operator_bytes(model)
    return Inspection(
        **dict(footprint_of(model, target)),
        bytes=model.source.nbytes,
        signatures=[
            SignatureRecord(
                key=entry.key,
                subgraph=model.subgraphs.index(entry.subgraph),
                inputs={name: tensors[tensor] for name, tensor in entry.inputs.items()},
                outputs={name: tensors[tensor] for name, tensor in entry.outputs.items()},
            )
            for entry in model.entries
        ],
        operators=[
            OperatorRecord(
                index=op.number,
                subgraph=number,
                type=op.custom_code or op.kind,
                version=op.version,
                name=op.name,
                precision=_precision(op),
                bytes=sizes[op],
                inputs=[None if tensor is None else tensors[tensor].index for tensor in op.inputs],
                outputs=[tensors[tensor].index for tensor in op.outputs],
            )
            for number, graph in enumerate(model.subgraphs)
            for op in graph.operators
        ],
        tensors=list(tensors.values()),
        target=target.name if target else None,
        problems=problems[Status.REFUSED],
        risks=problems[Status.RISKY],
        slow=problems[Status.SLOW],
    )


def _precision(op: Operator) -> str:
    if op.kind in CONVERSIONS and op.operands and op.outputs:
        return f"{op.operands[0].dtype} to {op.outputs[0].dtype}"
    return str(precision_of(op))


def _storage(dtype: DType) -> Storage:
    signed = None if dtype in _NOT_NUMBERS else not dtype.startswith("uint")
    return Storage(dtype=dtype.value, bits=dtype.bits, signed=signed)


def _tensor(subgraph: int, index: int, tensor: Tensor, storage: Storage) -> TensorRecord:
    form, quantization = tensor.form, None
    if form.is_quantized:
        quantization = Quantization(
            scale=form.scale, zero_point=form.zero_point, axis=form.axis, block_size=form.block_size
        )
    return TensorRecord(
        subgraph=subgraph,
        index=index,
        name=tensor.name,
        shape=tensor.open_shape,
        storage=storage,
        quantization=quantization,
        bytes=tensor.buffer.nbytes if tensor.buffer else None,
    )


def _findings(model: Model, target: Target) -> Sequence[tuple[Operator | None, str, Status]]:
    from ptq.export.firmware.files import misread_zero_points
    from ptq.targets import findings

    found = [*misread_zero_points(model, target), *findings(model, target)]
    if target.compiler and is_compiled(model):
        found = [each for each in found if not (each.op and each.op.custom_code == "ethos-u")]
    return found


def operator_bytes(model: Model) -> dict[Operator, int]:
    """The bytes of each operator's constants and scales. Shared ones count for the first reader."""
    sizes = dict.fromkeys(model.operators, 0)
    seen: set[Buffer] = set()
    for op in sorted(sizes, key=lambda op: op.kind in CONVERSIONS):
        for tensor in map(unconverted, op.operands):
            if tensor.buffer and tensor.buffer not in seen:
                seen.add(tensor.buffer)
                sizes[op] += tensor.buffer.nbytes + _scale_bytes(tensor)
    return sizes


def _scale_bytes(tensor: Tensor) -> int:
    scales = tensor.block_scales
    return scales.dtype.nbytes(scales.size) if scales else tensor.form.scale.nbytes


def _by_reason(problems: list[Problem]) -> Iterator[str]:
    places: dict[str, list[str]] = {}
    for each in problems:
        places.setdefault(each.problem, []).append(f"#{each.operator} {each.type}")
    for why, names in places.items():
        yield printable(f"{listed(names)}: {why}")


def _extent(values: Any, style: str) -> str:
    low, high = values.min(), values.max()
    return f"{low:{style}}" if low == high else f"{low:{style}} to {high:{style}}"
