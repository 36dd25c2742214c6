"""The conversions between a file's floats and its integers, and the forms that they dictate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ptq.graph import DType, Form, Model, Operator, Tensor
from ptq.ops.grids import grid_of, keeps_integers
from ptq.ops.precision import Precision
from ptq.ops.table import Role, Scale, data_inputs, data_outputs, spec_of
from ptq.ops.weights import weights_of

RELUS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")


def is_seam(op: Operator) -> bool:
    """A conversion of an activation, which the transformer writes only where it is still needed."""
    if op.kind not in ("QUANTIZE", "DEQUANTIZE") or len(op.operands) != 1 or len(op.outputs) != 1:
        return False
    source, result = op.operands[0], op.outputs[0]
    if source.is_constant or source.is_variable:
        return False
    if op.kind == "DEQUANTIZE":
        return result.is_float and is_activation_form(source.form)
    return is_activation_form(result.form) and (source.is_float or is_activation_form(source.form))


def is_activation_form(form: Form) -> bool:
    """Whether static kernels take it."""
    if form.scale.size != 1 or form.dtype not in (DType.INT8, DType.UINT8, DType.INT16):
        return False
    least, greatest = (0, 0) if form.dtype is DType.INT16 else form.dtype.limits
    return 2.0**-100 < form.step < 2.0**100 and least <= form.zero <= greatest


def signed(form: Form) -> Form:
    """The same levels, without uint8."""
    is_unsigned = form.dtype is DType.UINT8
    return Form.per_tensor(DType.INT8, form.step, form.zero - 128) if is_unsigned else form


@dataclass
class Trained:
    """The forms of the float tensors that a model rounds itself. They need no calibration."""

    forms: dict[Tensor, Form] = field(default_factory=dict)
    exact: set[Tensor] = field(default_factory=set)
    """Those that lose nothing in their form. For the others, it is only what a kernel gives."""

    @classmethod
    def of(cls, model: Model) -> Trained:
        found = cls()
        for graph in model.subgraphs:
            if any(map(is_seam, graph.operators)):
                for op in graph.operators:
                    found._forwards(op)
                written = [t for op in reversed(graph.operators) for t in op.outputs]
                ends = set(graph.outputs)
                for tensor in written + graph.inputs:
                    if tensor.is_float and tensor not in ends and tensor not in found.forms:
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
        if is_seam(op):
            self._add(outputs, signed(op.operands[0].form), is_exact=True)
            return
        table = op.input(spec.position(Role.TABLE)) if spec.scale is Scale.SAME else None
        inputs = [*data_inputs(op).values(), *filter(None, [table])]
        for tensor in inputs:
            if (grid := grid_of(tensor)) and (form := grid.data_form()):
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
        if is_seam(op):
            return [signed(op.outputs[0].form)]
        if op.kind == "SHAPE":
            return []
        commutes = op.kind in RELUS or (spec.scale is Scale.SAME and not spec.mixes)
        if not commutes or not outputs or len(outputs) < len(op.outputs):
            return [None]
        return [self.forms[tensor] if tensor in self.exact else None for tensor in outputs]


def untouchable(model: Model, asked: Callable[[Operator], Precision]) -> set[Tensor]:
    """What a pass must leave as it is, or the model's own scales would no longer serve."""
    forms = Trained.of(model).forms
    found = set(forms)
    for op in model.operators:
        weights = weights_of(op)
        if any(grid_of(each.tensor) for each in weights) and keeps_integers(weights, asked(op)):
            found.update(each.tensor for each in weights)
        elif weights and not forms.keys().isdisjoint(op.operands + op.outputs):
            # Rescaling such a layer would add an activation, and that would need data.
            found.update(each.tensor for each in weights if asked(op).mode == "static")
    return found
