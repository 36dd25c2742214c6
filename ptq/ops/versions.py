"""The version and options that select an operator's kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from ptq.graph import DType, Operator, Options
from ptq.ops.precision import Precision, precision_of
from ptq.ops.table import CONVERSIONS, OPERATORS, bias_of, spec_of

_Predicate = Callable[[Operator, Precision], object]


def _weights(dtype: DType, activations: DType | None = None) -> _Predicate:
    return lambda _, p: p.weights is dtype and activations in (None, p.activations)


def _input(dtype: DType) -> _Predicate:
    return lambda op, _: op.operands[0].dtype is dtype


def _on_either_side(dtype: DType) -> _Predicate:
    return lambda op, _: dtype in (op.operands[0].dtype, op.outputs[0].dtype)


def _option(name: str) -> _Predicate:
    return lambda op, _: op.option(name) not in (None, False, "FLOAT32")


def _hybrid_per_channel(op: Operator, precision: Precision) -> bool:
    return precision.mode == "dynamic" and precision.granularity != "tensor"


def _amplifies(op: Operator, _: Precision) -> bool:
    steps = [t.form.step for t in op.operands + op.outputs if t.form.scale.size == 1]
    return len(steps) == 3 and steps[0] * steps[1] >= steps[2]


_ASYMMETRIC = _option("asymmetric_quantize_inputs")
_BIAS_TYPE = _option("quantized_bias_type")
_FEATURES: dict[str, dict[int, _Predicate]] = {
    "CONV_2D": {5: _hybrid_per_channel, 7: _weights(DType.INT4), 8: _BIAS_TYPE},
    "DEPTHWISE_CONV_2D": {7: _weights(DType.INT4)},
    "FULLY_CONNECTED": {
        9: _ASYMMETRIC,
        10: _weights(DType.INT4),
        11: _BIAS_TYPE,
        12: _hybrid_per_channel,
        13: _weights(DType.INT4, DType.INT16),
        14: _weights(DType.INT2),
    },
    "TRANSPOSE_CONV": {3: lambda op, _: op.input(3), 5: _BIAS_TYPE},
    "BATCH_MATMUL": {4: _ASYMMETRIC},
    "EMBEDDING_LOOKUP": {
        4: lambda op, p: _hybrid_per_channel(op, p) or p.weights is DType.INT4,
        5: _weights(DType.INT2),
    },
    "LSTM": {4: _ASYMMETRIC},
    "SVDF": {4: _ASYMMETRIC},
    **{kind: {3: _ASYMMETRIC} for kind in OPERATORS if kind.endswith(("_LSTM", "RNN"))},
    "DYNAMIC_UPDATE_SLICE": {3: _input(DType.FLOAT16)},
    "CAST": {5: _on_either_side(DType.FLOAT16), 7: _on_either_side(DType.BFLOAT16)},
    "MUL": {3: _amplifies},
    "QUANTIZE": {2: _on_either_side(DType.INT16)},
    "DEQUANTIZE": {
        2: _input(DType.INT8),
        3: lambda op, _: op.operands[0].dtype in (DType.INT16, DType.FLOAT16),
        5: lambda op, _: op.operands[0].form.scale.size > 1,
        6: _input(DType.INT4),
        7: _input(DType.INT2),
    },
}
"""For each operator, the versions above the operator table's, and the feature that needs each."""

_ALSO_IN_FLOAT = (*CONVERSIONS, "CAST", "DYNAMIC_UPDATE_SLICE")

_OPTION_TABLES = {
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
}


def select_kernel(op: Operator) -> None:
    """Gives an operator the options and the version that the types of its tensors need."""
    if _has_own_kernel(op, precision := precision_of(op)):
        bias = bias_of(op)
        op.options = _options(op.kind, op.options, precision, bias and bias.dtype)
        op.version = _version(op, precision)


def needed_version(op: Operator, precision: Precision | None, bias: DType | None) -> int:
    """The version that an operator needs in a precision and with a type of bias, or else as it is.

    It can exceed `op.version`, since other tools often write one that is too low.
    """
    if precision is None:
        precision = precision_of(op)
    else:
        op = replace(op, options=_options(op.kind, op.options, precision, bias))
    return _version(op, precision) if _has_own_kernel(op, precision) else op.version


def _has_own_kernel(op: Operator, precision: Precision) -> bool:
    is_float = precision.mode in ("float", "weight_only")
    return not is_float or (op.kind in _ALSO_IN_FLOAT and bool(op.operands and op.outputs))


def _version(op: Operator, precision: Precision) -> int:
    spec = spec_of(op)
    base = spec.hybrid if precision.mode == "dynamic" else spec.version(precision.activations)
    needed = [version for version, has in _FEATURES.get(op.kind, {}).items() if has(op, precision)]
    return max(op.version, base or 1, *needed)


@lru_cache(256)  # Many operators share few options.
def _options(
    kind: str, given: Options | None, precision: Precision, bias: DType | None
) -> Options | None:
    wanted: dict[str, object] = {}
    if precision.mode == "dynamic":
        # XNNPACK's kernels are asymmetric whatever this says; now the others agree.
        wanted = {"asymmetric_quantize_inputs": True}
    elif precision.activations is DType.INT16:
        bias_type = "INT32" if bias is DType.INT32 else "FLOAT32"
        wanted = {"pot_scale_int16": False, "quantized_bias_type": bias_type}
    options = Options(_OPTION_TABLES[kind]) if given is None and kind in _OPTION_TABLES else given
    known = {key: value for key, value in wanted.items() if key in (options or ())}
    return options.replace(**known) if options is not None and known else given
