"""Stores weights as float16 behind a DEQUANTIZE. Everything else stays float32."""

from collections.abc import Iterator

from ptq.plugin import (
    Algorithm,
    Config,
    Context,
    DType,
    Form,
    Layer,
    TensorTransformationParams,
    Transformation,
)


class FloatCasting(Algorithm):
    def refusal(self, config: Config) -> str | None:
        if config.weights.dtype != "float16":
            return f"it stores float16, not {config.weights.dtype}; `uniform` makes integers"
        if config.mode != "weight_only":
            return (
                f"float16 weights have no kernel in {config.mode} mode; "
                "add `mode: weight_only`, or use integer weights"
            )
        if config.activations is not None:
            return "float16 weights leave activations in float32; remove `activations`"
        if config.weightless:
            return f"{config.weightless} has no weights to store as float16; do not select it"
        return None

    def materialize(self, layer: Layer, context: Context) -> Iterator[TensorTransformationParams]:
        half = Form(DType.FLOAT16)
        for operand in layer.operands:
            if operand.weights:
                yield TensorTransformationParams(operand, Transformation.ADD_DEQUANTIZE, half)
            else:
                yield TensorTransformationParams(operand, Transformation.NO_QUANTIZE)
