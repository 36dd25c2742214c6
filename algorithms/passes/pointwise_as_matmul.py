"""Writes a 1x1 convolution as the matrix product that it is, where the target runs that faster."""

from collections.abc import Iterator

from ptq.plugin import Operator, Options, PassContext, Status, Tensor

from ._lowering import Lowering, Replacement


class PointwiseAsMatmul(Lowering):
    kinds = ("CONV_2D",)
    note = "For speed, FULLY_CONNECTED replaces these 1x1 convolutions: {}."

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        return status is Status.SLOW

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        image, filters = op.operands[:2]
        is_strided = (op.option("stride_h"), op.option("stride_w")) != (1, 1)
        if (
            is_strided
            or filters.shape[1:] != (1, 1, *image.shape[3:])
            or not has_plain_values(filters)
        ):
            return
        matrix = Tensor(filters.name, filters.shape[::3], filters.form, filters.buffer)
        activation = op.option("fused_activation_function")
        options = Options(
            "FullyConnectedOptions", fused_activation_function=activation, keep_num_dims=True
        )
        way = Replacement(op)
        way.add("FULLY_CONNECTED", image, matrix, op.input(2), options=options)
        yield way


def has_plain_values(tensor: Tensor) -> bool:
    """Stored as floats. A new tensor would lose a sparse layout, or scales from training."""
    if tensor.producer and tensor.producer.kind == "DEQUANTIZE":
        tensor = tensor.producer.operands[0]
    is_special = tensor.producer or tensor.sparsity or tensor.form.is_quantized
    return tensor.is_constant and not is_special
