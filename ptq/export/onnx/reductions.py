"""Operators that combine the values along some axes."""

from functools import partial

from ptq.export.onnx.graph import Converter, Graph
from ptq.export.onnx.movement import place, without
from ptq.graph import Operator

_AXES_AS_INPUT = {"ReduceSum": 13}
"""The opset from which each reduction takes its axes as an input. For others it is 18."""


def _reduced(g: Graph, kind: str, x: str, axes: list[int], keep: bool) -> str:
    if g.opset >= _AXES_AS_INPUT.get(kind, 18):
        return g.node(kind, x, g.ints(axes), keepdims=int(keep))
    return g.node(kind, x, axes=axes, keepdims=int(keep))


def _reduce(kind: str, g: Graph, op: Operator) -> None:
    x, given = op.operands
    order, keep = g.order(x), op.option("keep_dims", False)
    places = sorted({place(order, axis) for axis in g.known(given).ravel()})
    # To ONNX, no axes means all of them.
    y = _reduced(g, kind, g.real(x, order), places, keep) if places else g.real(x, order)
    g.finish(op, y, order=order if keep else without(order, [order[i] for i in places]))


def _arg(kind: str, g: Graph, op: Operator) -> None:
    x, axis = op.operands
    y = g.node(kind, g.real(x), axis=g.known(axis).item(), keepdims=0)
    g.finish(op, g.cast(y, op.outputs[0].dtype))


def _top_k(g: Graph, op: Operator) -> None:
    x, count = op.operands
    values, places = g.node_n("TopK", 2, g.real(x), g.ints(g.known(count).ravel()))
    g.finish(op, values, g.cast(places, op.outputs[1].dtype))


def _cumulative_sum(g: Graph, op: Operator) -> None:
    flags = {name: int(op.option(name, False)) for name in ("exclusive", "reverse")}
    g.finish(op, g.node("CumSum", *map(g.real, op.operands), **flags))


def _softmax(kind: str, g: Graph, op: Operator) -> None:
    x = g.real(op.operands[0])
    if (beta := op.option("beta", 1)) != 1:
        x = g.node("Mul", x, g.number(beta))
    g.finish(op, g.node(kind, x, axis=-1))


def _l2_normalization(g: Graph, op: Operator) -> None:
    x = g.real(op.operands[0])
    length = g.node("Max", _reduced(g, "ReduceL2", x, [-1], keep=True), g.number(1e-6))
    g.finish(op, g.node("Div", x, length))


CONVERTERS: dict[str, Converter] = {
    "MEAN": partial(_reduce, "ReduceMean"),
    "SUM": partial(_reduce, "ReduceSum"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "ARG_MAX": partial(_arg, "ArgMax"),
    "ARG_MIN": partial(_arg, "ArgMin"),
    "TOPK_V2": _top_k,
    "CUMSUM": _cumulative_sum,
    "SOFTMAX": partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "L2_NORMALIZATION": _l2_normalization,
}
