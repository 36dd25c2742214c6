"""The result of `ptq inspect`, as JSON and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import PlainSerializer

from ptq.firmware.footprint import Footprint
from ptq.record import Record
from ptq.text import byte_size, counted, listed, printable, shortened, table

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
    """Its place in its subgraph."""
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
    """None where the fault is the whole model's."""
    type: str | None
    name: str | None
    problem: str

    def __str__(self) -> str:
        name = shortened(self.name or "")
        where = "" if self.operator is None else f"#{self.operator} {self.type} '{name}': "
        return printable(where + self.problem)


class Inspection(Footprint):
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
        """No microcontroller runs a bundle, so this leaves out the footprint."""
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


def _by_reason(problems: list[Problem]) -> Iterator[str]:
    places: dict[str, list[str]] = {}
    for each in problems:
        places.setdefault(each.problem, []).append(f"#{each.operator} {each.type}")
    for why, names in places.items():
        yield printable(f"{listed(names)}: {why}")


_ANSWERS = {True: "yes", False: "no", None: None}


def _extent(values: Any, style: str) -> str:
    low, high = values.min(), values.max()
    return f"{low:{style}}" if low == high else f"{low:{style}} to {high:{style}}"
