"""The positions of the operands of LSTM and SVDF, and the scales that their integer kernels fix."""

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
"""The scale of the input of a gate's sigmoid or tanh."""
PRODUCT_STEP = 2.0**-30
"""The scale of the product of two gates' outputs."""
NORMALIZED_STEP = 2.0**-10
"""The scale of a gate's values after layer normalization, before the normalization's weights."""
CELL_POWERS = range(-15, -8)
"""The scale of the cell state is 2 to one of these."""
LSTM_FEATURES = (
    "CIFG",
    "peepholes",
    "projection",
    "non_square_projection",
    "layer_normalization",
    "diagonal_weights",
)
"""The ways in which an LSTM's operands can differ from those of the plain one."""


def gates_of(op: Operator) -> list[LstmGate]:
    return [gate for gate in GATES if op.input(gate.weights)]


def states_of(op: Operator) -> list[Tensor | None]:
    """The state tensors of an LSTM or an SVDF."""
    return [op.input(at) for at in ((MEMORY,) if op.kind == "SVDF" else (HIDDEN, CELL))]


def lstm_features(op: Operator) -> list[str]:
    """Those of LSTM_FEATURES that an LSTM has."""
    if op.kind not in ("LSTM", SEQUENCE_LSTM):
        return []
    forget = GATES[1]
    projection, recurrent = op.input(PROJECTION), op.input(forget.recurrent)
    found = {
        "CIFG": not op.input(GATES[0].weights),
        "peepholes": op.input(forget.peephole),
        "projection": projection,
        "non_square_projection": projection and len(set(projection.shape)) > 1,
        "layer_normalization": op.input(forget.norm),
        "diagonal_weights": not recurrent or len(recurrent.shape) != 2,
    }
    return [name for name in LSTM_FEATURES if found[name]]


def activation_of(op: Operator) -> str:
    """The name of the fused activation, or "NONE"."""
    return str(op.option("fused_activation_function", "NONE"))


def is_beyond_litert(op: Operator) -> bool:
    """Whether it is an integer LSTM or SVDF that TFLite Micro runs, and LiteRT does not."""
    if op.kind == SEQUENCE_LSTM:
        return any(
            t.dtype is DType.INT16 or (t.form.is_quantized and not op.intermediates)
            for t in op.outputs
        )
    memory = op.input(MEMORY) if op.kind == "SVDF" else None
    if memory is None or not memory.form.is_quantized:
        return False
    return memory.dtype is DType.INT8 or activation_of(op) != "RELU"
