"""Operators that treat each element alone, and so take their operands in any order of axes."""

from collections.abc import Callable
from math import pi, sqrt

from ptq.export.onnx.graph import BOUNDS, Converter, Graph, real_type
from ptq.formats.reader import densified
from ptq.graph import DType, Operator, Tensor


def _each(formula: Callable[..., str]) -> Converter:
    """`formula` takes the graph, the operator and the value of each operand."""

    def convert(g: Graph, op: Operator) -> None:
        order = g.order(*op.operands)
        g.finish(op, formula(g, op, *(g.real(x, order) for x in op.operands)), order=order)

    return convert


def _chain(first: str, *others: str) -> Converter:
    """ONNX operators, each applied to the result of the one before."""

    def formula(g: Graph, op: Operator, *operands: str) -> str:
        y = g.node(first, *operands)
        for kind in others:
            y = g.node(kind, y)
        return y

    return _each(formula)


def _unfused(kind: str) -> Converter:
    """OpenCV takes these for an Add if a QuantizeLinear follows directly."""

    def formula(g: Graph, op: Operator, a: str, b: str) -> str:
        y = g.node(kind, a, b)
        return g.node("Identity", y) if op.outputs[0].form.is_quantized else y

    return _each(formula)


def _squared_difference(g: Graph, op: Operator, a: str, b: str) -> str:
    difference = g.node("Sub", a, b)
    return g.node("Mul", difference, difference)


def _floor_mod(g: Graph, op: Operator, a: str, b: str) -> str:
    if real_type(op.outputs[0]).is_integer:
        return g.node("Mod", a, b)
    return g.node("Sub", a, g.node("Mul", g.node("Floor", g.node("Div", a, b)), b))


def _hard_swish(g: Graph, op: Operator, x: str) -> str:
    if g.style.node_units:  # QNN fuses a float HardSigmoid and Mul into something else.
        line = g.node("Add", g.node("Mul", x, g.number(1 / 6)), g.number(0.5))
        return g.node("Mul", x, g.node("Clip", line, g.number(0), g.number(1)))
    return g.node("Mul", x, g.node("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _log(g: Graph, op: Operator, x: str) -> str:
    source = op.operands[0]
    if g.needs_units(source) and source.dtype is DType.INT16:
        x = g.node("Abs", x)  # QNN's 16-bit Log is wrong. Two nodes in a row run in float.
    return g.node("Log", x)


def _gelu(g: Graph, op: Operator, x: str) -> str:
    if op.option("approximate"):
        cubic = g.node("Mul", g.node("Pow", x, g.number(3)), g.number(0.044715))
        step = g.node("Tanh", g.node("Mul", g.node("Add", x, cubic), g.number(sqrt(2 / pi))))
    else:
        step = g.node("Erf", g.node("Div", x, g.number(sqrt(2))))
    return g.node("Mul", g.node("Mul", x, g.node("Add", step, g.number(1))), g.number(0.5))


def _select(g: Graph, op: Operator) -> None:
    condition, a, b = op.operands
    if len(condition.shape) != 1 or len(a.shape) < 2:
        return _where(g, op)
    # A vector chooses among rows, where broadcasting would have it choose among columns.
    rows = g.node("Unsqueeze", g.real(condition), g.ints(range(1, len(a.shape))))
    return g.finish(op, g.node("Where", rows, g.real(a), g.real(b)))


def _dequantize(g: Graph, op: Operator) -> None:
    if constant := g.constant(op.operands[0]):
        g.alias(op.outputs[0], constant)
    else:
        _convert(g, op)


def _densify(g: Graph, op: Operator) -> None:
    sparse = op.operands[0]
    g.alias(op.outputs[0], Tensor.constant(sparse.name, densified(sparse), sparse.form))


_where = _chain("Where")
_convert = _each(lambda g, op, x: x)

CONVERTERS: dict[str, Converter] = {
    "QUANTIZE": _convert,
    "DEQUANTIZE": _dequantize,
    "DENSIFY": _densify,
    "CAST": _each(lambda g, op, x: g.cast(x, real_type(op.outputs[0]))),
    "ADD": _chain("Add"),
    "SUB": _unfused("Sub"),
    "MUL": _chain("Mul"),
    "DIV": _unfused("Div"),
    "POW": _chain("Pow"),
    "FLOOR_MOD": _each(_floor_mod),
    "SQUARED_DIFFERENCE": _each(_squared_difference),
    "MAXIMUM": _unfused("Max"),
    "MINIMUM": _unfused("Min"),
    "EQUAL": _chain("Equal"),
    "NOT_EQUAL": _chain("Equal", "Not"),
    "GREATER": _chain("Greater"),
    "GREATER_EQUAL": _chain("GreaterOrEqual"),
    "LESS": _chain("Less"),
    "LESS_EQUAL": _chain("LessOrEqual"),
    "LOGICAL_AND": _chain("And"),
    "LOGICAL_OR": _chain("Or"),
    "LOGICAL_NOT": _chain("Not"),
    "SELECT": _select,
    "SELECT_V2": _where,
    **dict.fromkeys(
        ("RELU", *BOUNDS), _each(lambda g, op, x: g.activate(op.kind, x, op.outputs[0]))
    ),
    "LEAKY_RELU": _each(lambda g, op, x: g.node("LeakyRelu", x, alpha=op.option("alpha"))),
    "PRELU": _unfused("PRelu"),
    "HARD_SWISH": _each(_hard_swish),
    "GELU": _each(_gelu),
    "ELU": _chain("Elu"),
    "LOGISTIC": _chain("Sigmoid"),
    "TANH": _chain("Tanh"),
    "ABS": _chain("Abs"),
    "NEG": _chain("Neg"),
    "EXP": _chain("Exp"),
    "LOG": _each(_log),
    "SQUARE": _each(lambda g, op, x: g.node("Mul", x, x)),
    "SQRT": _chain("Sqrt"),
    "RSQRT": _chain("Sqrt", "Reciprocal"),
    "SIN": _chain("Sin"),
    "COS": _chain("Cos"),
    "FLOOR": _chain("Floor"),
}
