"""Edits graphs and their constants, and builds new operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from ptq.graph.buffers import Buffer
from ptq.graph.forms import Array
from ptq.graph.model import Model, Operator, Subgraph, Tensor
from ptq.graph.options import Options

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


class Editor:
    """Edits a subgraph, and keeps the producers and readers of its tensors up to date.

    `graph.tensors` is not updated until `graph.link()` is called.
    """

    def __init__(self, graph: Subgraph) -> None:
        self.graph, self._cursor = graph, 0

    def insert_before(self, place: Operator, *ops: Operator) -> None:
        """Inserts operators, which get the `number` of `place` and so follow its recipe rules."""
        self._insert(self._index(place), place, ops)

    def insert_after(self, place: Operator, *ops: Operator) -> None:
        self._insert(self._index(place) + 1, place, ops)

    def replace(self, old: Operator, *ops: Operator) -> None:
        """Replaces an operator by others, which must write its outputs."""
        self.insert_before(old, *ops)
        self.erase(old)

    def erase(self, op: Operator) -> None:
        del self.graph.operators[self._index(op)]
        for tensor in dict.fromkeys(op.operands):
            tensor.readers.remove(op)
        for tensor in op.outputs:
            if tensor.producer is op:
                tensor.producer = None

    def set_input(self, op: Operator, position: int, tensor: Tensor) -> None:
        old, op.inputs[position] = op.inputs[position], tensor
        if old is not None and old not in op.inputs:
            old.readers.remove(op)
        if op not in tensor.readers:
            tensor.readers.append(op)

    def set_output(self, op: Operator, position: int, tensor: Tensor) -> None:
        op.outputs[position].producer = None
        op.outputs[position], tensor.producer = tensor, op

    def _insert(self, index: int, served: Operator, ops: tuple[Operator, ...]) -> None:
        self.graph.operators[index:index] = ops
        for op in ops:
            op.number = served.number
            for tensor in dict.fromkeys(op.operands):
                tensor.readers.append(op)
            for tensor in op.outputs:
                tensor.producer = op

    def _index(self, op: Operator) -> int:
        """Finds an operator. Starting at the last edit keeps a forward walk linear in time."""
        for start in (self._cursor, 0):
            with suppress(ValueError):
                self._cursor = self.graph.operators.index(op, start)
                return self._cursor
        raise ValueError(f"{op} is not in this subgraph")


class ModelEditor:
    """Edits constants in all subgraphs of a model, so that shared buffers stay shared."""

    def __init__(self, model: Model) -> None:
        editors = map(Editor, model.subgraphs)
        self.editors = {op: editor for editor in editors for op in editor.graph.operators}
        self._readers: dict[Buffer | None, list[Operator]] = defaultdict(list)
        for op in model.operators:
            for tensor in filter(lambda tensor: tensor.is_constant, op.operands):
                self._readers[tensor.buffer].append(op)
        self._made: dict[Hashable, Tensor] = {}

    def readers(self, constant: Tensor) -> list[Operator]:
        """Returns the operators that read the constant's buffer before any edit."""
        return self._readers[constant.buffer]

    def constant(self, name: str, key: Hashable, make: Callable[[], Array]) -> Tensor:
        """Returns a new float32 constant. Calls with equal keys share one buffer."""
        if key not in self._made:
            self._made[key] = Tensor.constant(name, np.ascontiguousarray(make(), np.float32))
        return self._made[key].like(name, self._made[key].form, self._made[key].buffer)

    def change(
        self, op: Operator, position: int, key: Hashable, how: Callable[[Array], Array]
    ) -> None:
        """Replaces a constant operand by `how(values)`, for this operator only.

        `key` identifies `how`: readers that change a buffer with equal keys share the result.
        """
        old = op.inputs[position]
        assert old is not None
        new = self.constant(old.name, (old.buffer, old.shape, key), lambda: how(old.stored()))
        self.editors[op].set_input(op, position, new)

    def change_rows(
        self, op: Operator, position: int, key: Hashable, how: Callable[[Array], Array]
    ) -> None:
        """Like `change`, in bounded memory: `how` gets a few rows at a time, and keeps the size."""
        old = op.inputs[position]
        assert old is not None
        if (key := (old.buffer, old.shape, key)) not in self._made:
            self._made[key] = old.with_rows(how)
        new = old.like(old.name, old.form, self._made[key].buffer)
        self.editors[op].set_input(op, position, new)

    def set(self, op: Operator, position: int, values: Array) -> None:
        """Sets an operand to a small constant. Equal values share one buffer."""
        name = old.name if (old := op.input(position)) else f"{op.name}_bias"
        op.inputs += [None] * (position + 1 - len(op.inputs))
        new = self.constant(name, (values.shape, values.tobytes()), lambda: values)
        self.editors[op].set_input(op, position, new)

    def insert_before(self, readers: list[Operator], *ops: Operator) -> None:
        """Inserts a chain of operators, and makes `readers` read its output, not its input."""
        editor, source, result = self.editors[readers[0]], ops[0].operands[0], ops[-1].outputs[0]
        editor.insert_before(min(readers, key=editor.graph.operators.index), *ops)
        self.editors |= dict.fromkeys(ops, editor)
        for op in readers:
            while source in op.inputs:
                editor.set_input(op, op.inputs.index(source), result)

    def insert_after(self, writer: Operator, *ops: Operator) -> None:
        """Inserts a chain of operators, which takes over the writer's output and is fed by it."""
        editor = self.editors[writer]
        self.editors |= dict.fromkeys(ops, editor)
        editor.set_output(writer, 0, ops[0].operands[0])
        editor.insert_after(writer, *ops)


@dataclass
class OpBuilder:
    """Builds the operators that replace `old`. The graph is unchanged until `apply`.

    Most methods append operators to `ops` and return the last output. `batched`, and the methods
    after it, keep a dynamic batch dynamic; all other sizes must be fixed.
    """

    old: Operator
    ops: list[Operator] = field(default_factory=list)
    absorbed: Operator | None = None
    """A neighbour of `old` whose work the new operators do too. `apply` erases it."""

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        name = f"{self.old.name}_{len(self.ops)}_constant"
        return Tensor.constant(name, np.array(values, dtype, order="C"))

    def add(
        self,
        kind: str,
        *inputs: Tensor | None,
        options: Options | None = None,
        shape: Sequence[int] | None = None,
        like: Tensor | None = None,
        result: Tensor | None = None,
    ) -> Tensor:
        """Appends an operator and returns its output, which is `result` if that is given.

        Otherwise the output is a new tensor with the type of `like` and, unless `shape` is given,
        its shape. `like` defaults to the output of the old operator.
        """
        if result is None:
            like = like or self.old.outputs[0]
            name = f"{self.old.name}_{len(self.ops)}_{kind.lower()}"
            result = (
                like.like(name, like.form) if shape is None else Tensor(name, (*shape,), like.form)
            )
        self.ops.append(Operator(kind, list(inputs), [result], options, number=self.old.number))
        return result

    def binary(
        self,
        kind: str,
        left: Tensor,
        right: Tensor | float,
        *,
        like: Tensor | None = None,
        fused: str = "NONE",
    ) -> Tensor:
        """Appends ADD, SUB or MUL. `like` defaults to the left operand."""
        right = right if isinstance(right, Tensor) else self.constant(right)
        options = Options(f"{kind.title()}Options", fused_activation_function=fused)
        return self.add(kind, left, right, options=options, like=like or left)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Appends a RESHAPE. One size may be -1, and is dynamic if a size of the tensor is."""
        sizes = np.broadcast_to(0, tensor.shape).reshape(shape).shape
        result = self.add(
            "RESHAPE", tensor, self.constant(shape, np.int32), shape=sizes, like=tensor
        )
        if -1 in tensor.open_shape:
            result.shape_signature = (*shape,)
        return result

    def reshape_into(self, tensor: Tensor, result: Tensor) -> Tensor:
        """Appends a RESHAPE that writes the given tensor."""
        shape = Tensor.constant(f"{result.name}_shape", np.array(result.open_shape, np.int32))
        return self.add("RESHAPE", tensor, shape, result=result)

    def ints(self, values: object) -> Tensor:
        return self.constant(np.asarray(values), np.int32)

    def batched(
        self,
        kind: str,
        *inputs: Tensor | None,
        shape: Sequence[int],
        options: Options | None = None,
    ) -> Tensor:
        """Appends an operator whose output has the type and the batch size of its first input."""
        first = inputs[0]
        assert first is not None
        result = self.add(kind, *inputs, options=options, shape=shape, like=first)
        if _has_dynamic_batch(first):
            result.shape_signature = (-1, *shape[1:])
        return result

    def view(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Reshapes `x`, unless it has that shape already."""
        if x.shape == tuple(shape):
            return x
        sizes = (-1, *shape[1:]) if _has_dynamic_batch(x) else shape
        return self.batched("RESHAPE", x, self.ints(sizes), shape=shape)

    def finish(self, x: Tensor) -> OpBuilder:
        """Reshapes `x` to the old operator's output if need be, and returns the builder."""
        shape = self.old.outputs[0].shape
        if x.shape != shape or not self.ops:
            self.batched("RESHAPE", x, self.ints((-1, *shape[1:]) if shape else ()), shape=shape)
        return self

    def three_axes(self, x: Tensor, first: int, last: int | None = None) -> Tensor:
        """Reshapes `x` to three axes: those before `first`, `first` to `last`, and the rest."""
        end = (first if last is None else last) + 1
        return self.view(x, [*map(prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))])

    def slice(self, x: Tensor, kept: dict[int, range]) -> Tensor:
        """Slices `x`. `kept` maps axes to ascending ranges of indices."""
        spans = [kept.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        if (shape := tuple(map(len, spans))) == x.shape:
            return x
        whole = sum(1 << axis for axis, size in enumerate(x.shape) if shape[axis] == size)
        bounds = ((each[0], each[-1] + 1, each.step if len(each) > 1 else 1) for each in spans)
        operands = map(self.ints, zip(*bounds, strict=True))
        options = Options("StridedSliceOptions", end_mask=whole)
        return self.batched("STRIDED_SLICE", x, *operands, shape=shape, options=options)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        options = Options("ConcatenationOptions", axis=axis)
        return self.batched("CONCATENATION", *parts, shape=shape, options=options)

    def pad(
        self, image: Tensor, amounts: Sequence[tuple[int, int]], *, mirrors: bool = False
    ) -> Tensor:
        """Pads the height and the width with zeros, or by mirroring the edge."""
        if not np.any(widths := [(0, 0), *amounts, (0, 0)]):
            return image
        shape = np.add(image.shape, np.sum(widths, axis=1)).tolist()
        options = Options("MirrorPadOptions", mode=1) if mirrors else None
        kind = "MIRROR_PAD" if mirrors else "PAD"
        return self.batched(kind, image, self.ints(widths), shape=shape, options=options)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.batched(
            "TRANSPOSE", x, self.ints(order), shape=[x.shape[axis] for axis in order]
        )

    def take(self, x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
        """Does numpy's `take` by interleaving as few strided slices as possible."""
        if list(indices) == list(range(x.shape[axis])):
            return x
        rows, phases = self.three_axes(x, axis), _phases(indices)
        parts = list(map(cache(lambda phase: self.slice(rows, {1: phase})), phases))
        if len(parts) > 1:
            parts = [self.concatenate(parts, 2 if len(phases[0]) > 1 else 1)]
        return self.view(parts[0], _resized(x.shape, axis, len(indices)))

    def depthwise(
        self, image: Tensor, taps: Array, shape: Sequence[int], **fields: object
    ) -> Tensor:
        """Appends a depthwise convolution with the same taps for every channel."""
        depth = image.shape[3]
        weights = self.constant(np.repeat(taps[None, :, :, None], depth, axis=3))
        options = Options("DepthwiseConv2DOptions", depth_multiplier=1, **fields)
        bias = self.constant(np.zeros(depth))
        return self.batched("DEPTHWISE_CONV_2D", image, weights, bias, shape=shape, options=options)

    def apply(self, editor: Editor) -> None:
        """Puts the new operators in the place of the old one."""
        last = self.old
        if self.absorbed:
            editor.erase(self.absorbed)
            if self.old.outputs[0] in self.absorbed.inputs:
                last = self.absorbed
        self.ops[-1].outputs = last.outputs[:]
        editor.replace(self.old, *self.ops)


@contextmanager
def pruning(model: Model) -> Iterator[None]:
    """On exit, erases the operators whose outputs lost their last reader inside the block."""
    read = {tensor for op in model.operators for tensor in op.operands}
    yield
    for editor in map(Editor, model.subgraphs):
        for op in editor.graph.operators[::-1]:
            is_used = any(t.readers or t in editor.graph.outputs for t in op.outputs)
            if read.intersection(op.outputs) and not (is_used or op.callees):
                editor.erase(op)


def _has_dynamic_batch(x: Tensor) -> bool:
    return x.open_shape[:1] == (-1,)


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _phases(indices: Sequence[int]) -> list[range]:
    """Returns the fewest ranges that give the indices when interleaved."""
    for count in (n for n in range(1, len(indices) // 2 + 1) if len(indices) % n == 0):
        table = np.reshape(indices, (-1, count))
        steps = np.diff(table, axis=0)
        if steps.min() > 0 and (steps == steps[0]).all():
            return [range(*each) for each in zip(table[0], table[-1] + 1, steps[0], strict=True)]
    return [range(index, index + 1) for index in indices]
