"""Folds what a model computes from constants alone, so that the result counts as a constant.

A folded tensor has its values, and remembers its operator. If some reader keeps the tensor as it
is, the transformer may write the operator again, so a file never grows for having been folded.

A *view* converts, rounds or reshapes one constant. Its values are made when they are read, and its
operator stays in the graph, since it tells how the weights are stored. Any other operator is run
once, by the numpy reference, and becomes its result's `formula`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator

import numpy as np

from ptq.analysis.prequantized import Prequantized, PrequantizedBuffer, prequantized_of
from ptq.errors import ModelError
from ptq.formats.reader import index_bytes
from ptq.graph import Array, Buffer, DType, Model, Operator, Tensor
from ptq.graph.buffers import Computed, spilled
from ptq.graph.calls import CONTROL, called_by, variables_of
from ptq.graph.forms import HALVES
from ptq.ops.levels import Levels
from ptq.ops.table import CONVERSIONS, bias_of
from ptq.reference import run_operator
from ptq.reference.interpreter import find_kernel

_VIEWS = (*CONVERSIONS, "CAST", "FAKE_QUANT", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
_OPERATOR_BYTES = 128
"""About what the tables of one more operator and tensor take in a file."""
_MOST_VALUES = 1 << 24
"""Nothing is computed that has more values than this, and than the model's largest constant."""
_NOT_NUMBERS = ("string", "resource", "variant", "float8")


def fold_constants(model: Model) -> None:
    """Gives its values to each tensor that depends only on constants, unless it would grow."""
    _fold_views(model)
    _Formulas(model).fold()
    if frozen := list(_frozen_reads(model)):
        for read, value in frozen:
            shape = Tensor.constant(f"{read.name}_shape", np.array(read.shape, np.int32))
            read.buffer, read.formula = value.buffer, Operator("RESHAPE", [value, shape], [read])
        fold_constants(model)


def drop_folded(model: Model) -> None:
    """Removes the operators that became formulas, and what only served a frozen variable."""
    gone = {op for op in model.operators if has_formula(op)}
    for accesses in variables_of(model).values():
        if gone.intersection(accesses):
            gone.update(accesses)
    for op in model.operators:
        if op.kind == "VAR_HANDLE" and (readers := op.outputs[0].readers):
            gone.update([op] if gone.issuperset(readers) else ())
    for op in (op for op in model.operators if op.kind == "CALL_ONCE"):
        inside = [each for graph in called_by(op, model) for each in graph.operators]
        if inside and all(each in gone or is_folded(each) for each in inside):
            gone.add(op)
    for graph in model.subgraphs if gone else ():
        graph.operators = [op for op in graph.operators if op not in gone]
        graph.link()


def unfolded(model: Model) -> Model:
    """A copy in which casts and formulas are computed at run time again."""
    model = model.copy()
    for op in filter(is_folded, model.operators):
        if has_formula(op) or op.kind == "CAST" or not all(t.is_constant for t in op.operands):
            for tensor in op.outputs:
                tensor.buffer = tensor.formula = None
    return model


def is_folded(op: Operator) -> bool:
    return any(tensor.is_constant for tensor in op.outputs)


def has_formula(op: Operator) -> bool:
    """Whether the operator is folded, and is no view."""
    return any(tensor.formula for tensor in op.outputs)


def maker_of(tensor: Tensor) -> Operator | None:
    """The operator that computes a folded constant in the given file. None for a stored one."""
    return tensor.formula or tensor.producer


def derivation(tensor: Tensor) -> tuple[list[Operator], list[Tensor]]:
    """The operators that compute a constant in the given file, and the stored ones they read."""
    ops: dict[Operator, None] = {}
    for each in (tensors := [tensor]):
        if (op := maker_of(each)) and op not in ops:
            ops[op] = None
            tensors += op.operands[:1] if op.kind in _VIEWS else op.operands
    stored = {each.buffer: each for each in tensors if not maker_of(each)}
    return list(ops), list(stored.values())


def stored_bytes(tensor: Tensor) -> int:
    """The bytes that a constant takes in the given file. A part of a larger one has its own."""
    total = sum(map(_own_bytes, derivation(tensor)[1]))
    return min(total, _own_bytes(tensor)) if tensor.formula else total


def is_cheaper_computed(tensor: Tensor) -> bool:
    """Whether a folded tensor takes less room as its operators than as its values."""
    ops, sources = derivation(tensor)
    if not ops:
        return False
    as_values = sum(map(_own_bytes, ops[0].outputs))
    # The file may hold a shared source anyway.
    others = {op for each in sources for op in each.readers if op.outputs}.difference(ops)
    shared = sum(_own_bytes(each) for each in sources if others.intersection(each.readers))
    own = sum(map(_own_bytes, sources)) - shared + _OPERATOR_BYTES * len(ops)
    return own < as_values and shared <= as_values


def has_half_constants(layer: Operator) -> bool:
    """Whether the given file has both a layer's weights and its bias as float16."""
    return _is_widened_half(layer.input(1)) and _is_widened_half(bias_of(layer))


def _is_widened_half(tensor: Tensor | None) -> bool:
    op = tensor.producer if tensor and tensor.is_constant else None
    return op is not None and op.kind == "DEQUANTIZE" and op.operands[0].dtype is DType.FLOAT16


def sparse_source(tensor: Tensor) -> Tensor | None:
    """The sparse constant that a folded tensor is a conversion of."""
    while tensor.producer and tensor.is_constant and tensor.producer.kind in CONVERSIONS:
        tensor = tensor.producer.operands[0]
    return tensor if tensor.sparsity else None


def _own_bytes(constant: Tensor) -> int:
    assert constant.buffer is not None
    return constant.buffer.nbytes + index_bytes(constant)


def _fold_views(model: Model) -> None:
    shared: dict[object, Buffer] = {}
    for op in model.operators:
        if _is_view(op) and not (has_formula(op) or prequantized_of(op.outputs[0])):
            source, output = op.operands[0], op.outputs[0]
            stored = source.buffer, source.shape, source.form, id(source.sparsity)
            key = stored, output.form, _axes(op), Levels.of_fake_quant(op)
            output.buffer = shared.setdefault(key, _marked(op, _on_demand(model, op, 0)))


def _is_view(op: Operator) -> bool:
    if op.kind not in _VIEWS or len(op.outputs) != 1 or not op.operands:
        return False
    if not all(tensor.is_constant for tensor in op.operands) or not find_kernel(op):
        return False
    source, output = op.operands[0], op.outputs[0]
    has_scales = op.kind != "CAST"  # It ignores them.
    are_real = all(
        t.is_float or t.dtype in HALVES or (has_scales and t.form.is_quantized)
        for t in (source, output)
    )
    fits = source.size == output.size and (source.sparsity is not None) == (op.kind == "DENSIFY")
    is_known = {"TRANSPOSE": _axes, "FAKE_QUANT": Levels.of_fake_quant}.get(op.kind)
    return are_real and fits and (is_known is None or is_known(op) is not None)


def _on_demand(model: Model, op: Operator, position: int) -> Buffer:
    """An output of an operator on constants. It is computed each time that it is read."""
    output = op.outputs[position]

    def compute() -> Array:
        return output.dtype.pack(run_operator(model, op, {})[position])

    return Computed.whole(output.dtype.nbytes(output.size), compute)


def _marked(view: Operator, values: Buffer) -> Buffer:
    """The values of a view, marked as prequantized if they are."""
    rounding = _rounding(view) if view.outputs[0].is_float else None
    return PrequantizedBuffer(values, rounding) if rounding else values


def _axes(op: Operator) -> tuple[int, ...] | None:
    """The permutation of a TRANSPOSE, if it is one."""
    order, rank = op.input(1), len(op.operands[0].shape)
    if op.kind != "TRANSPOSE" or order is None or order.dtype is not DType.INT32 or order.sparsity:
        return None
    axes = tuple(axis + rank * (axis < 0) for axis in order.stored().ravel().tolist())
    return axes if sorted(axes) == list(range(rank)) else None


def _rounding(op: Operator) -> Prequantized | None:
    source = op.operands[0]
    if levels := Levels.of_fake_quant(op):
        return Prequantized.of_levels(levels, source.stored) if source.size else None
    rounding = prequantized_of(source) or Prequantized.of_integers(source)
    return rounding.transposed(source.shape, axes) if rounding and (axes := _axes(op)) else rounding


class _Formulas:
    """Folds the operators that are no views of stored constants.

    A *result* is a tensor that they hand to the rest of the graph. Only results are kept.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._refused: set[Operator] = set()
        self._order: dict[Operator, int] = {}
        self._makers: dict[Tensor, Operator] = {}
        self._keys: dict[Tensor, Hashable] = {}
        """Equal for tensors that are computed alike, as in two signatures with the same weights."""
        self._numbers: dict[Hashable, int] = {}
        self._results: dict[Hashable, Buffer] = {}

    def fold(self) -> None:
        while results := self._find():
            if not (refused := self._growing(results) or self._failing(results)):
                break
            self._refused.update(refused)
        shared: dict[Hashable, Buffer] = {}
        for op in self._order:
            for position, tensor in enumerate(op.outputs):
                key = self._keys[tensor]
                values = self._results.get(key) or _on_demand(self._model, op, position)
                values = _marked(op, values) if _is_view(op) else values
                tensor.buffer, tensor.formula = shared.setdefault(key, values), op

    def _find(self) -> list[Tensor]:
        """Finds the operators that can be folded, and returns their results."""
        self._order, self._makers = {}, {}
        for graph in self._model.subgraphs:
            ports = {*graph.inputs, *graph.outputs}
            for op in graph.operators:
                is_known = all(t.is_constant or t in self._makers for t in op.operands)
                if is_known and ports.isdisjoint(op.outputs) and self._can_run(op):
                    self._add(op)
        return [t for t in self._makers if any(op not in self._order for op in t.readers)]

    def _can_run(self, op: Operator) -> bool:
        if op in self._refused or op.kind in CONTROL or is_folded(op) or not find_kernel(op):
            return False
        tensors = op.operands + op.outputs
        if any(t.is_variable or t.dtype.startswith(_NOT_NUMBERS) for t in tensors):
            return False
        if op.kind not in _VIEWS and any(t.dtype is DType.BFLOAT16 for t in tensors):
            return False
        is_fixed = all(-1 not in t.open_shape and t not in self._makers for t in op.outputs)
        if not (op.operands and op.outputs and is_fixed):
            return False
        size = max(tensor.size for tensor in op.outputs)
        return size <= _MOST_VALUES or any(t.buffer and t.size >= size for t in self._model.tensors)

    def _add(self, op: Operator) -> None:
        self._order[op] = len(self._order)
        inputs = tuple(tensor and self._key(tensor) for tensor in op.inputs)
        for position, tensor in enumerate(op.outputs):
            how = op.kind, op.options, inputs, position, tensor.shape, tensor.form
            self._keys[tensor] = self._numbers.setdefault(how, len(self._numbers))
            self._makers[tensor] = op

    def _key(self, tensor: Tensor) -> Hashable:
        if (buffer := tensor.buffer) is None:
            return self._keys[tensor]
        is_small = buffer.nbytes <= _OPERATOR_BYTES and not tensor.sparsity
        return buffer.read().tobytes() if is_small else buffer, tensor.shape, tensor.form

    def _steps(self, result: Tensor) -> list[Operator]:
        """The operators that compute a result, in their order."""
        seen = set(steps := [self._makers[result]])
        for op in steps:
            earlier = {self._makers[t] for t in op.operands if t in self._makers} - seen
            steps += earlier
            seen |= earlier
        return sorted(steps, key=self._order.__getitem__)

    def _growing(self, results: Collection[Tensor]) -> list[Operator]:
        """The makers of results that have more values than their share of the stored constants.

        Those would enlarge the file in any type, as a TILE or a product of thin matrices does.
        """
        distinct = {self._keys[result]: result for result in results}
        steps = {key: self._steps(result) for key, result in distinct.items()}
        sources = {
            key: {t.buffer: t for op in ops for t in op.operands if t.is_constant}
            for key, ops in steps.items()
        }
        demand = Counter[Buffer | None]()
        for key, result in distinct.items():
            demand.update(dict.fromkeys(sources[key], result.size))

        def grows(key: Hashable, size: int) -> bool:
            # A source of under a byte for each value would grow in int8.
            shares = (
                min(source.size, stored_bytes(source)) * size / (demand[buffer] or 1)
                for buffer, source in sources[key].items()
            )
            return size > sum(shares) + len(steps[key]) * _OPERATOR_BYTES / 4

        return [self._makers[t] for t in results if grows(self._keys[t], t.size)]

    def _failing(self, results: Collection[Tensor]) -> list[Operator]:
        """Computes the results. Returns the operators that fail, or give another shape."""
        failing = (self._compute(t) for t in results if self._keys[t] not in self._results)
        return list(filter(None, failing))

    def _compute(self, result: Tensor) -> Operator | None:
        values: dict[Tensor, Array] = {}
        for op in self._steps(result):
            try:
                values.update(zip(op.outputs, run_operator(self._model, op, values), strict=True))
            except (ModelError, MemoryError):
                return op
            if any(values[tensor].shape != tensor.shape for tensor in op.outputs):
                return op
        self._results[self._keys[result]] = spilled(result.dtype.pack(values[result]))
        return None


def _frozen_reads(model: Model) -> Iterator[tuple[Tensor, Tensor]]:
    """Each read of a variable that only its initializer writes, with the constant that it gives."""
    calls = [op for op in model.operators if op.kind == "CALL_ONCE"]
    if not calls or None in (variables := variables_of(model)):
        return
    handles = {op.outputs[0] for op in model.operators if op.kind == "VAR_HANDLE" and op.outputs}
    if any(op.kind not in CONTROL for handle in handles for op in handle.readers):
        return  # A custom operator may write to it.
    initial = {op for call in calls for graph in called_by(call, model) for op in graph.operators}
    outputs = {tensor for graph in model.subgraphs for tensor in graph.outputs}
    for accesses in variables.values():
        writes = [op for op in accesses if op.kind == "ASSIGN_VARIABLE"]
        value = writes[0].input(1) if writes and initial.issuperset(writes) else None
        if value is None or not value.is_constant or value.sparsity:
            continue
        reads = [tensor for op in accesses for tensor in op.outputs]
        is_one_value = all((t := op.input(1)) and t.buffer is value.buffer for op in writes)
        fits = all((read.open_shape, read.form) == (value.shape, value.form) for read in reads)
        if is_one_value and fits and outputs.isdisjoint(reads):
            yield from ((read, value) for read in reads if not read.is_constant)
