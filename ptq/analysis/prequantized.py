"""What a file has quantized already: its rounded constants, and its Q/DQ pairs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod

import numpy as np

from ptq.graph import Array, Buffer, DType, Form, Model, Operator, Tensor
from ptq.graph.buffers import Piece
from ptq.ops.levels import Levels
from ptq.ops.precision import Granularity, Precision
from ptq.ops.table import Role, Scale, data_inputs, data_outputs, spec_of
from ptq.ops.weights import Weights, weights_of

RELUS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")


@dataclass(frozen=True, eq=False)
class Prequantized:
    """How a constant was rounded: each value is a whole multiple of one of the `steps`."""

    steps: Array
    run: int
    """The steps take turns, each for so many consecutive values."""
    bounds: Callable[[], tuple[int, int]]
    """The least and the greatest multiple."""
    dtype: DType | None = None
    """Set if a hybrid kernel computed with these integers. Their type is then never widened."""
    in_blocks: bool = False

    @classmethod
    def of_integers(cls, tensor: Tensor) -> Prequantized | None:
        form = tensor.form
        if not form.is_quantized or tensor.sparsity or not tensor.size or not form.scale.min() > 0:
            return None

        def multiples() -> Array:
            values = form.blocked(tensor.stored())
            return np.asarray([values.min((0, 2)), values.max((0, 2))] - form.zero_point)

        run = form.block_size or prod(tensor.shape[(form.axis or 0) + 1 :])
        return cls(form.scale, run, _extremes(multiples), in_blocks=bool(form.block_size))

    @classmethod
    def of_levels(cls, levels: Levels, real: Callable[[], Array]) -> Prequantized:
        return cls(
            np.array([levels.step], np.float32), 1, _extremes(lambda: levels.multiples(real()))
        )

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The axis that has a step for each index."""
        layout = self.steps.size, self.run
        return next((a for a, n in enumerate(shape) if (n, prod(shape[a + 1 :])) == layout), None)

    def transposed(self, shape: Sequence[int], axes: Sequence[int]) -> Prequantized | None:
        if self.steps.size == 1:
            return self
        if (axis := self.axis_in(shape)) is None:
            return None
        return replace(self, run=prod(shape[later] for later in axes[axes.index(axis) + 1 :]))

    @property
    def granularity(self) -> Granularity:
        if self.in_blocks:
            return self.run
        return "tensor" if self.steps.size == 1 else "channel"

    def data_form(self) -> Form | None:
        """The form for a kernel that reads the constant as data, which may have a zero point."""
        if self.steps.size > 1:
            return None
        least, greatest = self.bounds()
        if least >= -128 and greatest < 128:
            return Form.per_tensor(DType.INT8, self.steps.item())
        levels = Levels(self.steps.item(), min(least, 0), max(greatest, 0))
        return levels.form() if levels.greatest - levels.least < 256 else None


class PrequantizedBuffer(Buffer):
    """Floats that were rounded. A pass that changes them makes a buffer of another class."""

    __slots__ = ("_floats", "rounding")

    def __init__(self, floats: Buffer, rounding: Prequantized) -> None:
        self._floats, self.nbytes, self.rounding = floats, floats.nbytes, rounding

    def pieces(self) -> Iterable[Piece[Array]]:
        return self._floats.pieces()

    def read(self) -> Array:
        return self._floats.read()

    def will_read(self, start: int, nbytes: int) -> None:
        self._floats.will_read(start, nbytes)


def prequantized_of(tensor: Tensor) -> Prequantized | None:
    """How the given file rounded a constant, if it did."""
    return tensor.buffer.rounding if isinstance(tensor.buffer, PrequantizedBuffer) else None


def prequantized_form(weights: Weights, precision: Precision) -> Form | None:
    """The form of that precision in which the weights keep their integers, if there is one."""
    rounding, (_, dtype, granularity, _) = prequantized_of(weights.tensor), precision
    if rounding is None or dtype is None or granularity is None:
        return None
    own, is_int8 = rounding.granularity, dtype is DType.INT8
    if isinstance(granularity, int) or isinstance(own, int):
        form = Form(dtype, rounding.steps, block_size=rounding.run) if own == granularity else None
    elif own == "tensor" and (granularity == "tensor" or weights.channels == 1):
        form = Form(dtype, rounding.steps)
    elif granularity == "channel" and (
        own == "tensor" or rounding.axis_in(weights.tensor.shape) == weights.axis
    ):
        form = Form(dtype, np.resize(rounding.steps, weights.channels), axis=weights.axis)
    else:
        return None
    if form is None:
        return None
    # Training leaves a few weights at 128 steps, which int8 kernels cannot take, and Q4_0 has 8
    # where its scale is negative, which no kernel takes. They lose one.
    (least, greatest), (low, high) = dtype.limits, rounding.bounds()
    if not least <= low <= high <= greatest + (dtype.bits > 2):
        return None
    return replace(form, narrow_range=is_int8)


def keeps_integers(weights: Sequence[Weights], precision: Precision) -> bool:
    """Whether all the weights were rounded already, and that precision holds their integers."""
    return bool(weights) and all(prequantized_form(each, precision) for each in weights)


def as_rounded(asked: Precision, weights: Sequence[Weights]) -> Precision:
    """The precision that a rule means for prequantized weights: their own, where it fits."""
    rounding = prequantized_of(weights[0].tensor) if weights and asked.granularity else None
    if rounding is None:
        return asked
    own = asked._replace(granularity=rounding.granularity)
    if rounding.in_blocks:
        # Only dynamic kernels read blocks, and a rule that asks for none wants the speed.
        has_blocks = asked.mode == "dynamic" and isinstance(asked.granularity, int)
        return own if has_blocks and keeps_integers(weights, own) else asked
    if rounding.dtype and not is_narrower(asked.weights, rounding.dtype):
        return own._replace(weights=rounding.dtype)
    if asked.mode == "dynamic":
        # Its kernels are better with a scale for each channel, even if those are all the same.
        own = asked._replace(granularity="channel")
    return own if asked.granularity != "tensor" and keeps_integers(weights, own) else asked


def is_narrower(asked: DType | None, stored: DType) -> bool:
    """Whether a rule asks for fewer bits than the weights have."""
    return asked is not None and asked.bits < stored.bits


def _extremes(multiples: Callable[[], Array]) -> Callable[[], tuple[int, int]]:
    @cache
    def found() -> tuple[int, int]:
        values = np.nan_to_num(multiples())
        return int(values.min()), int(values.max())

    return found


def is_conversion(op: Operator) -> bool:
    """Whether it is a QUANTIZE or DEQUANTIZE of an activation, in forms that kernels take."""
    if op.kind not in ("QUANTIZE", "DEQUANTIZE") or len(op.operands) != 1 or len(op.outputs) != 1:
        return False
    source, result = op.operands[0], op.outputs[0]
    if source.is_constant or source.is_variable:
        return False
    if op.kind == "DEQUANTIZE":
        return result.is_float and is_activation_form(source.form)
    return is_activation_form(result.form) and (source.is_float or is_activation_form(source.form))


def is_activation_form(form: Form) -> bool:
    """Whether static kernels take activations of this form."""
    if form.scale.size != 1 or form.dtype not in (DType.INT8, DType.UINT8, DType.INT16):
        return False
    least, greatest = (0, 0) if form.dtype is DType.INT16 else form.dtype.limits
    return 2.0**-100 < form.step < 2.0**100 and least <= form.zero <= greatest


def signed(form: Form) -> Form:
    """The form with the same levels in int8, if it is a uint8 one."""
    is_unsigned = form.dtype is DType.UINT8
    return Form.per_tensor(DType.INT8, form.step, form.zero - 128) if is_unsigned else form


@dataclass
class PrequantizedActivations:
    """The forms of the float tensors that a model rounds itself. They need no calibration."""

    forms: dict[Tensor, Form] = field(default_factory=dict)
    exact: set[Tensor] = field(default_factory=set)
    """The tensors that lose nothing in their form. The others only inherit it from a kernel."""

    @classmethod
    def of(cls, model: Model) -> PrequantizedActivations:
        found = cls()
        for graph in model.subgraphs:
            if any(map(is_conversion, graph.operators)):
                for op in graph.operators:
                    found._forwards(op)
                written = [t for op in reversed(graph.operators) for t in op.outputs]
                outputs = set(graph.outputs)
                for tensor in written + graph.inputs:
                    if tensor.is_float and tensor not in outputs and tensor not in found.forms:
                        found._backwards(tensor)
        return found

    def rounding_of(self, tensor: Tensor) -> Form | None:
        """The form in which the model holds an activation's values, at once or before any use."""
        if is_activation_form(tensor.form):
            return tensor.form
        return self.forms[tensor] if tensor in self.exact else None

    def _add(self, tensors: Sequence[Tensor], form: Form, *, is_exact: bool) -> None:
        self.forms |= dict.fromkeys(tensors, form)
        self.exact.update(tensors if is_exact else ())

    def _forwards(self, op: Operator) -> None:
        """Values that were rounded stay so when they are moved."""
        spec, outputs = spec_of(op), [tensor for tensor in op.outputs if tensor.is_float]
        if is_conversion(op):
            self._add(outputs, signed(op.operands[0].form), is_exact=True)
            return
        table = op.input(spec.position(Role.TABLE)) if spec.scale is Scale.SAME else None
        inputs = [*data_inputs(op).values(), *filter(None, [table])]
        for tensor in inputs:
            if (rounding := prequantized_of(tensor)) and (form := rounding.data_form()):
                self._add([tensor], form, is_exact=True)
        forms = {self.forms.get(tensor) for tensor in inputs}
        if len(forms) != 1 or (form := forms.pop()) is None:
            return
        if op.kind == "RELU" or (spec.scale is Scale.SAME and not spec.symmetric):
            self._add(outputs, form, is_exact=not spec.mixes and self.exact.issuperset(inputs))
        elif op.kind in RELUS:
            self._add(outputs, form, is_exact=False)
        elif op.kind != "LOG_SOFTMAX" and form.dtype in spec.fixed:  # That one has no bound.
            self._add(outputs, spec.fixed[form.dtype], is_exact=False)

    def _backwards(self, tensor: Tensor) -> None:
        """Values that are only moved or clamped before they are rounded may be rounded at once."""
        source = tensor.producer
        if tensor.is_constant or (source and (spec_of(source).mixes or spec_of(source).recurrent)):
            return  # An average has the form of its input, and a cell reads its own result again.
        wanted = [form for op in tensor.readers for form in self._wanted_by(op)]
        forms = list(filter(None, wanted))
        if not forms or len(forms) < len(wanted):
            return
        widest = max(forms, key=lambda form: form.span[1] - form.span[0])
        if all(widest.span[0] <= f.span[0] and f.span[1] <= widest.span[1] for f in forms):
            self._add([tensor], widest, is_exact=len({*forms}) == 1)

    def _wanted_by(self, op: Operator) -> list[Form | None]:
        spec, outputs = spec_of(op), data_outputs(op)
        if is_conversion(op):
            return [signed(op.outputs[0].form)]
        if op.kind == "SHAPE":
            return []
        commutes = op.kind in RELUS or (spec.scale is Scale.SAME and not spec.mixes)
        if not commutes or not outputs or len(outputs) < len(op.outputs):
            return [None]
        return [self.forms[tensor] if tensor in self.exact else None for tensor in outputs]


def untouchable(model: Model, asked: Callable[[Operator], Precision]) -> set[Tensor]:
    """The tensors that a pass must not change, or the model's own scales would no longer fit."""
    forms = PrequantizedActivations.of(model).forms
    found = set(forms)
    for op in model.operators:
        weights = weights_of(op)
        is_rounded = any(prequantized_of(each.tensor) for each in weights)
        if is_rounded and keeps_integers(weights, asked(op)):
            found.update(each.tensor for each in weights)
        elif weights and not forms.keys().isdisjoint(op.operands + op.outputs):
            # Rescaling such a layer would add an activation, and that would need data.
            found.update(each.tensor for each in weights if asked(op).mode == "static")
    return found
