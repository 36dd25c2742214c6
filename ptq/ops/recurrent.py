"""Where the operands of LSTM and SVDF stand, and the scales that their integer kernels fix."""

from typing import NamedTuple

from ptq.graph import DType, Operator, Tensor

SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


class LstmGate(NamedTuple):
    """The positions of one gate's operands."""

    weights: int
    recurrent: int
    peephole: int | None
    bias: int
    norm: int


GATES = (
    LstmGate(1, 5, 9, 12, 20),
    LstmGate(2, 6, 10, 13, 21),
    LstmGate(3, 7, None, 14, 22),
    LstmGate(4, 8, 11, 15, 23),
)
"""Input, forget, cell and output. Intermediates 0 to 3 have this order too."""
PROJECTION, PROJECTION_BIAS, HIDDEN, CELL = range(16, 20)
FEATURE_WEIGHTS, TIME_WEIGHTS, SVDF_BIAS, MEMORY = range(1, 5)

GATE_STEP = 2.0**-12
"""Of what enters a gate's sigmoid or tanh."""
PRODUCT_STEP = 2.0**-30
"""Of the product of two of their results."""
NORMALIZED_STEP = 2.0**-10
"""Of a gate's values after layer normalization, and before its weights."""
CELL_POWERS = range(-15, -8)
"""The scale of the cell state is 2 to one of these."""


def gates_of(op: Operator) -> list[LstmGate]:
    return [gate for gate in GATES if op.input(gate.weights)]


def states_of(op: Operator) -> list[Tensor | None]:
    return [op.input(at) for at in ((MEMORY,) if op.kind == "SVDF" else (HIDDEN, CELL))]


def lstm_variant(op: Operator) -> str | None:
    """The first thing in which it differs from the plain LSTM."""
    forget = GATES[1]
    found = {
        "no input gate (CIFG)": not op.input(GATES[0].weights),
        "peepholes": op.input(forget.peephole),
        "a projection": op.input(PROJECTION),
        "layer normalization": op.input(forget.norm),
        "an activation other than TANH": activation_of(op) != "TANH",
    }
    return next(filter(found.get, found), None)


def activation_of(op: Operator) -> str:
    return str(op.option("fused_activation_function", "NONE"))


def is_beyond_litert(op: Operator) -> bool:
    """It has a form that LiteRT cannot load or misreads, and TFLite Micro runs."""
    if op.kind == SEQUENCE_LSTM:
        return any(
            t.dtype is DType.INT16 or (t.form.is_quantized and not op.intermediates)
            for t in op.outputs
        )
    memory = op.input(MEMORY) if op.kind == "SVDF" else None
    if memory is None or not memory.form.is_quantized:
        return False
    return memory.dtype is DType.INT8 or activation_of(op) != "RELU"
