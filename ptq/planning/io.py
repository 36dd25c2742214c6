"""The model's inputs and outputs: their types, and the forms of pixels and ids."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import Domain
from ptq.analysis.ids import DETECTION, Ids
from ptq.analysis.pairs import conversion
from ptq.analysis.prequantized import is_activation_form, signed
from ptq.calibration import Range, Request
from ptq.errors import RecipeError
from ptq.formats.metadata import ENTRY, descriptions
from ptq.graph import FLOAT, DType, Form, Model, Operator, Tensor
from ptq.graph.forms import PLAIN
from ptq.graph.segments import successor
from ptq.planning.algorithm import Plan
from ptq.planning.caches import KVCaches
from ptq.planning.job import Job
from ptq.planning.ranges import Limits, Ranges, form_for
from ptq.planning.solve import IntegerTypes
from ptq.targets import Target
from ptq.targets.interface import float_ports
from ptq.text import quoted

_SLACK = 0.05
"""Resampling in floats overshoots a little."""
_UNBOUNDED = 2**31 - 1
"""Bounds this far apart come from the type of an index, and say nothing of its values."""


class ModelIO:
    """Decides the type of each input and output of the model."""

    def __init__(self, aliases: Aliases, job: Job, ranges: Ranges) -> None:
        graphs, io = [entry.subgraph for entry in aliases.model.entries], job.recipe.io
        inputs = [tensor for graph in graphs for tensor in graph.inputs]
        outputs = [tensor for graph in graphs for tensor in graph.outputs]
        self._aliases = aliases
        self._sides = (
            IOSide(inputs, job.inputs, io.inputs is not None, job.target),
            IOSide(outputs, job.outputs, io.outputs is not None, job.target),
        )
        fed_back = {output: job.inputs for output, _ in aliases.fed_back}
        self.inputs = _integers(dict.fromkeys(inputs, job.inputs))
        self.outputs = _integers(dict.fromkeys(outputs, job.outputs) | fed_back)
        """Like `inputs`: the float tensors that become integers with a calibrated scale."""
        self.ids = IdForms(aliases, Ids(aliases), job.target, ranges.stated, self.inputs)
        self.ids.claim(self.outputs)
        self.kv_caches = KVCaches(job, aliases, ranges.stated)

    def add_to(self, plan: Plan, ranges: Ranges) -> None:
        self.kv_caches.add_to(plan, ranges)
        plan.outputs |= {tensor: form for tensor, form in self.ids.forms.items() if form != FLOAT}
        for forms, side in zip((plan.inputs, plan.outputs), self._sides, strict=True):
            forms |= {t: form for t, form in side.halves().items() if t not in forms}
            forms |= side.converted()

    def types(self) -> list[str]:
        """The types of the real inputs and of the real outputs, as the summary names them."""
        return [side.types(self.ids.forms) for side in self._sides]

    def notes(self) -> list[str]:
        return self.kv_caches.notes() + self.ids.notes

    def unnamed_state(self, plan: Plan) -> Iterator[str]:
        """A note on inputs and outputs that look like state, but got different forms."""
        named, pairs = {tensor for group in self._aliases.states for tensor in group}, {}
        for entry in self._aliases.model.entries:
            free = {
                name: t for name, t in entry.outputs.items() if t in plan.outputs and t not in named
            }
            # The first input is the signal, even where an output has its shape.
            for name, tensor in entry.inputs.items():
                is_signal = tensor is entry.subgraph.inputs[0]
                if tensor in plan.inputs and tensor not in named and not is_signal:
                    found = successor(tensor, free.values())
                    output = next((key for key in free if free[key] is found), None)
                    if output and plan.outputs[free.pop(output)] != plan.inputs[tensor]:
                        pairs[name] = output
        if pairs:
            listed = ", ".join(
                f"{quoted(name)}: {quoted(output)}" for name, output in pairs.items()
            )
            yield (
                "If you feed outputs back to inputs, name them in the recipe so that each pair "
                f"gets one scale, such as `state: {{{listed}}}`."
            )


def _integers(types: IntegerTypes) -> IntegerTypes:
    return {
        tensor: dtype for tensor, dtype in types.items() if tensor.is_float and dtype.is_integer
    }


@dataclass
class IOSide:
    """The inputs or the outputs of a model. Integer ones change only if they have to."""

    tensors: list[Tensor]
    dtype: DType
    is_stated: bool
    target: Target

    def converted(self) -> dict[Tensor, Form]:
        """The new forms of the tensors that the given file has quantized already."""
        integers = (tensor for tensor in self.tensors if is_activation_form(tensor.form))
        return {
            tensor: _in_type(tensor.form, self.dtype)
            for tensor in integers
            if self.is_stated or tensor.dtype not in self.target.io
        }

    def halves(self) -> dict[Tensor, Form]:
        """The forms of the tensors that keep the 16-bit float type of the given file."""
        if self.is_stated or self.dtype.is_integer or self.target.microcontroller:
            return {}
        forms = {t: PLAIN[t.given_dtype] for t in self.tensors if t.given_dtype}
        if self.target.other_io and any(
            f.dtype not in self.target.other_io for f in forms.values()
        ):
            return {}
        casts = (
            conversion("CAST", tensor.like("", form), tensor) for tensor, form in forms.items()
        )
        return forms if all(self.target.check(cast).runs for cast in casts) else {}

    def types(self, exceptions: Mapping[Tensor, Form]) -> str:
        """Such as "uint8 and float32". The `exceptions` do not get the side's type."""
        reals = (t for t in self.tensors if t.is_float or t.form.is_quantized)
        types = {tensor: self.dtype if tensor.is_float else tensor.dtype for tensor in reals}
        forms = {**exceptions, **self.halves(), **self.converted()}
        types |= {tensor: forms[tensor].dtype for tensor in types if tensor in forms}
        return " and ".join(dict.fromkeys(types.values())) or self.dtype


def _in_type(form: Form, dtype: DType) -> Form:
    if not dtype.is_integer:
        return FLOAT
    wanted, form = DType.INT8 if dtype is DType.UINT8 else dtype, signed(form)
    form = form if form.dtype is wanted else form_for(form.span, wanted)
    return form if dtype is wanted else Form.per_tensor(dtype, form.step, form.zero + 128)


def pixel_ranges(model: Model, inputs: DType) -> dict[Tensor, Limits]:
    """For image inputs, the range with which the stored values are the pixels."""
    forms = _pixel_forms(model) if inputs is DType.UINT8 else ()
    return {tensor: form.span for tensor, form in forms}


def clipped_pixels(model: Model, ranges: Ranges) -> Iterator[str]:
    """Warns where uint8 inputs clip samples that lie beyond the range of pixels."""
    for tensor, form in _pixel_forms(model):
        if ranges.stated.get(tensor) != form.span:
            continue
        (low, high), found = form.span, ranges.measurements.get(Request(Range, tensor))
        if found and max(low - found.low, found.high - high) > _SLACK * (high - low):
            yield (
                f"the samples of {tensor} run from {found.low:.4g} to {found.high:.4g}, but by "
                f"{ENTRY} images give {low:.4g} to {high:.4g}; scale the samples as it says, or "
                "state the input's range under `ranges`"
            )


def _pixel_forms(model: Model) -> Iterator[tuple[Tensor, Form]]:
    for tensor, said in descriptions(model).items():
        is_image = said.is_image and tensor.is_float and tensor in model.subgraphs[0].inputs
        if is_image and said.normalization and (form := said.normalization.form):
            yield tensor, form


@dataclass
class IdForms:
    """Gives the inputs and outputs that hold ids a form that keeps them exact."""

    aliases: Aliases
    found: Ids
    target: Target
    stated: Collection[Tensor]
    inputs: IntegerTypes
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    forms: dict[Tensor, Form] = field(default_factory=dict)

    def claim(self, outputs: IntegerTypes) -> None:
        """Removes from `inputs` and `outputs` the ids, whose scale must not be calibrated."""
        has_float = DType.FLOAT32 in self.target.io
        free = {*self.inputs, *outputs} - {*self.stated}
        reasons = self._always_float() if has_float else ()
        floats = {tensor: why for tensor, why in reasons if tensor in free}
        demanded = float_ports(self.aliases.model, self.target)
        floats = {t: why for t, why in demanded if t in self.inputs or t in outputs} | floats
        for tensor, dtype in outputs.items():
            if tensor in floats or tensor in self.stated or not self.found.are_in(tensor):
                continue
            limits = self.found.bounds_of(tensor)
            if form := _in_steps_of_one(limits, dtype):
                self.forms[tensor] = form
                self.notes.append(f"The output {tensor} holds ids or counts, so its scale is 1.")
            elif has_float:
                floats[tensor] = f"since {dtype} could change ids or counts"
            else:
                self._without_float(tensor, limits)
        self._leave_float(floats)
        for tensor in self.forms:
            outputs.pop(tensor, None)

    def claim_exact(self, readers: Mapping[Tensor, Operator]) -> None:
        """Removes from `inputs` the tensors whose exact values one of the `readers` needs."""
        states = {tensor for group in self.aliases.states for tensor in group}
        floats = {}
        for tensor, op in readers.items():
            if tensor not in self.inputs:
                continue
            cause = f"the values of the input {tensor} reach {op}, which needs them exact"
            if tensor in self.stated or tensor in states:
                self.warnings.append(f"{cause}, but its range or its state makes it an integer")
            elif DType.FLOAT32 in self.target.io:
                floats[tensor] = f"since #{op.number} {op.kind} needs exact values"
            else:
                raise RecipeError(
                    f"{cause}, and {self.target.name} takes no float32; accept rounded ones by "
                    "naming the input under `ranges`"
                )
        self._leave_float(floats)

    def _leave_float(self, reasons: Mapping[Tensor, str]) -> None:
        for why in dict.fromkeys(reasons.values()):
            names = ", ".join(str(tensor) for tensor in reasons if reasons[tensor] == why)
            self.notes.append(f"Left in float32, {why}: {names}.")
        for tensor in reasons:
            self.inputs.pop(tensor, None)
            self.forms[tensor] = FLOAT

    def _always_float(self) -> Iterator[tuple[Tensor, str]]:
        """Tensors that stay float whatever their bounds are, each with the reason."""
        for op in self.aliases.model.operators:
            if op.custom_code == DETECTION:
                yield from ((tensor, f"as apps expect of {DETECTION}") for tensor in op.outputs)
        for tensor in self.found.inputs:
            yield tensor, "since ids or counts must arrive exactly"
        for group in self.found.states:
            yield from ((tensor, "as state that holds ids or counts") for tensor in group)

    def _without_float(self, tensor: Tensor, limits: Domain) -> None:
        """Gives an output the widest type with scale 1, unless that is known to change its ids."""
        widest = max(map(DType, self.target.io), key=lambda dtype: dtype.bits)
        form = _in_steps_of_one(limits, widest)
        if tensor not in self.found.whole or (form is None and limits[1] - limits[0] < _UNBOUNDED):
            raise RecipeError(
                f"the output {tensor} holds ids or counts, and {self.target.name} gives no type "
                "that keeps them; export them as an int32 output of their own, or accept rounded "
                "ones by naming the output under `ranges`"
            )
        self.forms[tensor] = form = form or Form.per_tensor(widest, 1)
        self.notes.append(
            f"The output {tensor} holds ids or counts: {widest} with scale 1, which keeps those "
            f"from {form.span[0]:g} to {form.span[1]:g}."
        )


def _in_steps_of_one(limits: Domain, dtype: DType) -> Form | None:
    (low, high), (least, greatest) = limits, dtype.limits
    if least <= low and high <= greatest:
        return Form.per_tensor(dtype, 1)
    fits = dtype.bits == 8 and high - low <= greatest - least
    return Form.per_tensor(dtype, 1, least - int(low)) if fits else None
