"""What the passes share that get around a target's limits on shapes and options."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

import numpy as np

from ptq.plugin import Array, Operator, Options, PassContext, Status, Tensor

from ._lowering import Lowering, Replacement

Amounts = Sequence[tuple[int, int]]
_PART_COUNTS = (2, 4, 8, 16, 32, 64)


class ShapeLowering(Lowering):
    """It is not optional: without it the operator is refused, and nothing would name the fix."""

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        """The new operators spell out every size but the batch, so those must be known."""
        tensors = [tensor for tensor in op.operands + op.outputs if not tensor.is_constant]
        is_fixed = all(
            min(tensor.open_shape[1:], default=1) > 0 < tensor.size for tensor in tensors
        )
        is_dense = not any(tensor.sparsity for tensor in op.operands)
        return status is Status.REFUSED and is_fixed and is_dense


class Moves(Replacement):
    """Knows the shapes that operators give, and keeps a free batch free."""

    def ints(self, values: object) -> Tensor:
        return self.constant(np.asarray(values), np.int32)

    def on(
        self,
        kind: str,
        *inputs: Tensor | None,
        shape: Sequence[int],
        options: Options | None = None,
    ) -> Tensor:
        """An operator whose result has the type and the batch of its first input."""
        first = inputs[0]
        assert first is not None
        result = self.add(kind, *inputs, options=options, shape=shape, like=first)
        if _is_free(first):
            result.shape_signature = (-1, *shape[1:])
        return result

    def shaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        sizes = (-1, *shape[1:]) if _is_free(x) else shape
        return self.on("RESHAPE", x, self.ints(sizes), shape=shape)

    def finish(self, x: Tensor) -> Moves:
        """Gives the result the shape of the old one."""
        shape = self.old.outputs[0].shape
        if x.shape != shape or not self.ops:
            self.on("RESHAPE", x, self.ints((-1, *shape[1:]) if shape else ()), shape=shape)
        return self

    def around(self, x: Tensor, first: int, last: int | None = None) -> Tensor:
        """In three axes: all before some axes, those, and all after them."""
        end = (first if last is None else last) + 1
        return self.shaped(x, [*map(prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))])

    def sliced(self, x: Tensor, kept: dict[int, range]) -> Tensor:
        """Ranges that run forwards, by axis."""
        spans = [kept.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        if (shape := tuple(map(len, spans))) == x.shape:
            return x
        whole = sum(1 << axis for axis, size in enumerate(x.shape) if shape[axis] == size)
        bounds = ((each[0], each[-1] + 1, each.step if len(each) > 1 else 1) for each in spans)
        operands = map(self.ints, zip(*bounds, strict=True))
        options = Options("StridedSliceOptions", end_mask=whole)
        return self.on("STRIDED_SLICE", x, *operands, shape=shape, options=options)

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        options = Options("ConcatenationOptions", axis=axis)
        return self.on("CONCATENATION", *parts, shape=shape, options=options)

    def padded(self, image: Tensor, amounts: Amounts, *, mirrors: bool = False) -> Tensor:
        """With zeros, or with the values at the edge in reverse order."""
        if not np.any(widths := [(0, 0), *amounts, (0, 0)]):
            return image
        shape = np.add(image.shape, np.sum(widths, axis=1)).tolist()
        options = Options("MirrorPadOptions", mode=1) if mirrors else None
        kind = "MIRROR_PAD" if mirrors else "PAD"
        return self.on(kind, image, self.ints(widths), shape=shape, options=options)

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.on("TRANSPOSE", x, self.ints(order), shape=[x.shape[axis] for axis in order])

    def taken(self, x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
        """numpy's `take`, as the fewest slices that give the indices when they take turns."""
        if list(indices) == list(range(x.shape[axis])):
            return x
        rows, phases = self.around(x, axis), _phases(indices)
        parts = list(map(cache(lambda phase: self.sliced(rows, {1: phase})), phases))
        if len(parts) > 1:
            parts = [self.joined(parts, 2 if len(phases[0]) > 1 else 1)]
        return self.shaped(parts[0], _with(x.shape, axis, len(indices)))

    def filtered(
        self, image: Tensor, taps: Array, shape: Sequence[int], **fields: object
    ) -> Tensor:
        """A depthwise convolution with the same taps for every channel."""
        depth = image.shape[3]
        weights = self.constant(np.repeat(taps[None, :, :, None], depth, axis=3))
        options = Options("DepthwiseConv2DOptions", depth_multiplier=1, **fields)
        bias = self.constant(np.zeros(depth))
        return self.on("DEPTHWISE_CONV_2D", image, weights, bias, shape=shape, options=options)


def divided(length: int) -> Iterator[list[range]]:
    """An axis in 2, 4, 8 and more parts of about equal length."""
    for count in (n for n in _PART_COUNTS if n <= length):
        yield [range(length * i // count, length * (i + 1) // count) for i in range(count)]


def _is_free(x: Tensor) -> bool:
    return x.open_shape[:1] == (-1,)


def _with(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _phases(indices: Sequence[int]) -> list[range]:
    for count in (n for n in range(1, len(indices) // 2 + 1) if len(indices) % n == 0):
        table = np.reshape(indices, (-1, count))
        steps = np.diff(table, axis=0)
        if steps.min() > 0 and (steps == steps[0]).all():
            return [range(*each) for each in zip(table[0], table[-1] + 1, steps[0], strict=True)]
    return [range(index, index + 1) for index in indices]
