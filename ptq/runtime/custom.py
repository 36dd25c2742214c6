"""Stand-ins for custom operators that LiteRT-LM has and LiteRT's interpreter lacks.

They serve only ptq's own runs. A file that ptq writes keeps the operator.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ptq.graph import Model, Operator, Options, Tensor
from ptq.graph.editing import Editor, OpBuilder

_CHUNK = 64
"""How many tokens of a recurrence are solved at once. The work for each grows with its square."""


def with_stand_ins(model: Model) -> Model:
    """A copy that has built-in operators in their place, or the model itself if it needs none."""
    if not any(map(_stand_in, model.operators)):
        return model
    model = replace(model.copy(), path=None)
    for graph in model.subgraphs:
        editor = Editor(graph)
        for op in list(graph.operators):
            if build := _stand_in(op):
                builder = _Builder(op)
                for result, output in zip(build(builder, *op.operands), op.outputs, strict=True):
                    builder.reshape_into(result, output)
                editor.replace(op, *builder.ops)
        graph.link()
    return model


class _Builder(OpBuilder):
    """Arithmetic on stacks of matrices."""

    def pairwise(self, kind: str, left: Tensor, right: Tensor) -> Tensor:
        """Appends ADD, SUB or MUL, with broadcasting."""
        shape = np.broadcast_shapes(left.shape, right.shape)
        return self.add(kind, left, right, options=Options(f"{kind.title()}Options"), shape=shape)

    def product(self, left: Tensor, right: Tensor, *, flips_right: bool = False) -> Tensor:
        shape = (*left.shape[:-1], right.shape[-2 if flips_right else -1])
        options = Options("BatchMatMulOptions", adj_y=flips_right)
        return self.add("BATCH_MATMUL", left, right, options=options, shape=shape)

    def exp_of_sums(self, x: Tensor) -> Tensor:
        """The exponential of the running sum down each column."""
        sums = self.add("CUMSUM", x, self.ints(2), options=Options("CumsumOptions"), like=x)
        return self.add("EXP", sums, like=x)

    def inverse(self, lower: Tensor) -> Tensor:
        """The inverse of the identity plus what lies below the diagonal, in doubling blocks."""
        rows, columns = np.indices(lower.shape[-2:])
        found = self.constant(np.broadcast_to(rows == columns, lower.shape))
        for level in range((len(rows) - 1).bit_length()):
            is_corner = (rows > columns) & ((rows ^ columns) >> level == 1)
            corners = self.pairwise("MUL", lower, self.constant(is_corner))
            if level:
                corners = self.product(self.product(found, corners), found)
            found = self.pairwise("SUB", found, corners)
        return found


def _gated_delta_update(build: _Builder, *operands: Tensor) -> tuple[Tensor, Tensor]:
    """Qwen3.5's linear attention, on [batch, head, token, channel]: its outputs and its state.

    For each token, S *= exp(g); S += k^T beta (v - k S); and the output is q S.
    """
    queries, keys, values, beta, g, state = operands
    batch, heads, length, _ = values.shape
    if keys.shape[1] != heads:
        shared = build.ints(np.arange(heads) // (heads // keys.shape[1]))
        options, shape = Options("GatherOptions", axis=1), (batch, heads, *keys.shape[2:])
        queries, keys = (
            build.add("GATHER", each, shared, options=options, shape=shape)
            for each in (queries, keys)
        )
    beta, g = (build.view(each, (batch, heads, length, 1)) for each in (beta, g))
    outputs = []
    for start in range(0, length, _CHUNK):
        span = {2: range(start, min(start + _CHUNK, length))}
        chunk = (build.slice(each, span) for each in (queries, keys, values, beta, g))
        output, state = _delta_chunk(build, state, *chunk)
        outputs.append(output)
    return build.concatenate(outputs, 2), state


def _delta_chunk(build: _Builder, state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrence over some tokens, as a triangular system for what each adds to the state."""
    queries, keys, values, beta, g = chunk
    length = g.shape[2]

    def times(left: Tensor, right: Tensor) -> Tensor:
        return build.pairwise("MUL", left, right)

    # What is left at each token of the given state, and of what each earlier token added.
    left = build.exp_of_sums(g)
    decay = build.exp_of_sums(times(g, build.constant(np.tri(length, k=-1))))
    decay = times(decay, build.constant(np.tri(length)))

    overlap = times(beta, times(decay, build.product(keys, keys, flips_right=True)))
    missing = times(beta, build.pairwise("SUB", values, times(left, build.product(keys, state))))
    added = build.product(build.inverse(overlap), missing) if length > 1 else missing
    scores = times(decay, build.product(queries, keys, flips_right=True))
    recalled = times(left, build.product(queries, state))
    output = build.pairwise("ADD", recalled, build.product(scores, added))

    last = {2: range(length - 1, length)}
    faded = times(build.transpose(keys, (0, 1, 3, 2)), build.slice(decay, last))
    kept = times(state, build.slice(left, last))
    return output, build.pairwise("ADD", kept, build.product(faded, added))


_Build = Callable[..., tuple[Tensor, ...]]
_STAND_INS: dict[tuple[str, tuple[int, ...], int], _Build] = {
    ("gated_delta_update", (4, 4, 4, 3, 3, 4), 2): _gated_delta_update
}
"""By the operator's name, the ranks of its inputs, and how many outputs it has."""


def _stand_in(op: Operator) -> _Build | None:
    if not op.custom_code or not all(t.is_float and -1 not in t.open_shape for t in op.operands):
        return None
    ranks = tuple(len(tensor.shape) for tensor in op.operands)
    return _STAND_INS.get((op.custom_code, ranks, len(op.outputs)))
