"""Counts the multiplications of a model's layers."""

from collections.abc import Callable

from ptq.firmware.kernels import by_kind, length, operand, result
from ptq.graph import Model, Operator, Tensor


def multiplications(model: Model) -> int:
    """For one call of the first subgraph: a loop counts once, and an IF by its heavier branch."""
    calls = [
        [op for op in g.operators if op.options and op.options.callees] for g in model.subgraphs
    ]
    own = [sum(map(_of_operator, graph.operators)) for graph in model.subgraphs]
    totals = own
    for _ in range(_MOST_DEPTH * any(calls)):
        totals = [
            n + sum(_of_call(op, totals) for op in ops) for n, ops in zip(own, calls, strict=True)
        ]
    return totals[0]


def _of_call(op: Operator, totals: list[int]) -> int:
    assert op.options is not None
    counts = [totals[callee] for callee in op.options.callees]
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


_MOST_DEPTH = 8
"""Of calls within calls."""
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
