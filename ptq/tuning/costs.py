"""Estimates of what an operator costs. Only their differences matter; real files correct them."""

from ptq.graph import DType, Operator, Tensor
from ptq.ops import Precision, data_inputs, spec_of, weights_of
from ptq.ops.limits import Status
from ptq.targets import Target

_SLOWDOWNS = {DType.INT8: 0, DType.INT16: 0.05, DType.FLOAT32: 0.2}
_DYNAMIC = 0.1
_SLOW_KERNEL = 4
_SCALE_BYTES = 4
_CONVERSION_BYTES = 128
"""The tables of one more operator and tensor, without its name."""


def slowdown(op: Operator, precision: Precision, target: Target | None) -> float:
    """Wide activations cost time and memory, but hardly any bytes. So that they are used only where
    they help, a model that has them throughout counts as larger by this share."""
    # Passes find most narrow layers a fast kernel, and the rest are only a little slower.
    if precision.mode == "static" and precision.weights:
        precision = precision._replace(weights=DType.INT8)
    if target and target.check(op, precision).status is Status.SLOW:
        return _SLOW_KERNEL
    if precision.mode == "dynamic":
        return _DYNAMIC
    return _SLOWDOWNS[precision.activations or DType.FLOAT32]


def conversion_bytes(tensor: Tensor) -> int:
    return _CONVERSION_BYTES + len(tensor.name)


def constant_bytes(op: Operator, precision: Precision, target: Target) -> dict[object, int]:
    """By buffer, since operators can share one."""
    data = precision.activations or DType.FLOAT32
    found: dict[object, int] = {
        tensor.buffer: data.nbytes(tensor.size)
        for tensor in [*data_inputs(op).values(), *(w.tensor for w in weights_of(op))]
        if tensor.is_constant
    }
    for weights in weights_of(op) if precision.weights else ():
        assert precision.weights is not None
        tensor, granularity = weights.tensor, precision.granularity
        scales = _SCALE_BYTES * weights.channels * (granularity == "channel")
        if isinstance(granularity, int):
            scales = DType.FLOAT16.nbytes(tensor.size // granularity)
        widening = conversion_bytes(tensor) * (precision.mode == "weight_only")
        found[tensor.buffer] = precision.weights.nbytes(tensor.size) + scales + widening
    if (position := spec_of(op).bias) is not None:
        channels = sum(weights.channels for weights in weights_of(op)[:1])
        is_static, has_bias = precision.mode == "static", op.input(position) is not None
        scales = _SCALE_BYTES * channels * (is_static and precision.granularity == "channel")
        values = target.bias_type(precision.activations).nbytes(channels)
        found[op] = values * (is_static or has_bias) + scales
    return found
