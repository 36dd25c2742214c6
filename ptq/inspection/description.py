"""Describes any model, and what of it a target will not run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ptq.firmware.footprint import footprint_of, is_compiled
from ptq.graph import DType, Model, Operator, Tensor, read_model
from ptq.inspection.records import (
    Inspection,
    OperatorRecord,
    Problem,
    Quantization,
    SignatureRecord,
    Storage,
    TensorRecord,
)
from ptq.inspection.sizes import operator_bytes
from ptq.ops import CONVERSIONS, precision_of
from ptq.ops.limits import Status

if TYPE_CHECKING:
    from ptq.targets import Target

_NOT_NUMBERS = (DType.BOOL, DType.STRING, DType.RESOURCE, DType.VARIANT)


def inspect_model(path: Path, target: str | None = None) -> Inspection:
    return describe(read_model(path), target)


def describe(model: Model, name_or_path: str | None) -> Inspection:
    assert model.source is not None
    target = None if name_or_path is None else _loaded(name_or_path)
    problems = _problems(model, target) if target else []
    storage = {dtype: _storage(dtype) for dtype in DType}
    tensors = {
        tensor: _tensor(number, index, tensor, storage[tensor.dtype])
        for number, graph in enumerate(model.subgraphs)
        for index, tensor in enumerate(graph.tensors)
    }
    sizes = operator_bytes(model)
    return Inspection(
        **dict(footprint_of(model, target.compiler if target else "")),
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
        problems=[problem for status, problem in problems if status is Status.REFUSED],
        risks=[problem for status, problem in problems if status is Status.RISKY],
        slow=[problem for status, problem in problems if status is Status.SLOW],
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


def _loaded(name_or_path: str) -> Target:
    from ptq.targets import load_target

    return load_target(name_or_path)


def _problems(model: Model, target: Target) -> list[tuple[Status, Problem]]:
    from ptq.firmware.stripping import misread_zero_points
    from ptq.targets import findings

    found = [*misread_zero_points(model, target), *findings(model, target)]
    if target.compiler and is_compiled(model):
        found = [each for each in found if not (each.op and each.op.custom_code == "ethos-u")]
    return [
        (
            status,
            Problem(
                operator=op.number if op else None,
                type=(op.custom_code or op.kind) if op else None,
                name=op.name if op else None,
                problem=problem,
            ),
        )
        for op, problem, status in found
    ]
