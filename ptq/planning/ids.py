"""Ids and counts that enter or leave a model as floats. One step off, they mean something else."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ptq.errors import RecipeError
from ptq.graph import FLOAT, DType, Form, Model, Operator, Tensor
from ptq.ops.bounds import DETECTION, bounds, value_inputs, whole_numbers
from ptq.ops.domains import EVERYTHING, Domain
from ptq.planning.hazards import Hazard
from ptq.planning.plan import Plan
from ptq.planning.scales import Boundary
from ptq.planning.ties import Ties
from ptq.targets import Target

_UNBOUNDED = 2**31 - 1
"""Bounds this far apart come from the type of an index, and say nothing of its values."""


@dataclass
class Ids:
    model: Model
    ties: Ties
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _forms: dict[Tensor, Form] = field(default_factory=dict)

    def claim(
        self, inputs: Boundary, outputs: Boundary, target: Target, stated: Collection[Tensor]
    ) -> None:
        """Takes those that calibration must not scale out of the integer inputs and outputs."""
        has_float = DType.FLOAT32 in target.io
        floats = self._floats({*inputs, *outputs} - {*stated}) if has_float else {}
        for tensor, dtype in outputs.items():
            if tensor in floats or tensor in stated or not self._holds_ids(tensor):
                continue
            limits = self._bounds.get(tensor, EVERYTHING) if tensor in self._whole else EVERYTHING
            if form := _in_steps_of_one(limits, dtype):
                self._forms[tensor] = form
                self.notes.append(f"The output {tensor} holds ids or counts, so its scale is 1.")
            elif has_float:
                floats[tensor] = f"since {dtype} could change ids or counts"
            else:
                self._without_float(tensor, limits, target)
        self._leave_float(floats, inputs)
        for tensor in self._forms:
            outputs.pop(tensor, None)

    def claim_exact(
        self,
        readers: Mapping[Tensor, Operator],
        inputs: Boundary,
        target: Target,
        stated: Collection[Tensor],
    ) -> None:
        """Takes out of the integer `inputs` those whose values one of the `readers` needs exact."""
        states = {tensor for group in self.ties.states for tensor in group}
        floats = {}
        for tensor, op in readers.items():
            if tensor not in inputs:
                continue
            cause = f"the values of the input {tensor} reach {op}, which needs them exact"
            if tensor in stated or tensor in states:
                self.warnings.append(f"{cause}, but its range or its state makes it an integer")
            elif DType.FLOAT32 in target.io:
                floats[tensor] = f"since #{op.number} {op.kind} needs exact values"
            else:
                raise RecipeError(
                    f"{cause}, and {target.name} takes no float32; accept rounded ones by naming "
                    "the input under `ranges`"
                )
        self._leave_float(floats, inputs)

    def hazard(self) -> Hazard:
        """What moves ids to an output, or computes with them on the way."""
        outputs = [t for entry in self.model.entries for t in entry.outputs.values()]
        waiting = list(filter(self._holds_ids, outputs))
        found: dict[Operator, None] = {}
        while waiting:
            held = filter(self._holds_ids, self.ties.sources(waiting))
            makers = [t.producer for t in held if t.producer and t.producer not in found]
            found |= dict.fromkeys(makers)
            waiting = [t for op in makers for t in value_inputs(op) if t in self._whole]
        return Hazard(list(found), "it takes ids or counts to an output, and they must be exact")

    def add_to(self, plan: Plan) -> None:
        plan.outputs |= {tensor: form for tensor, form in self._forms.items() if form != FLOAT}

    def _leave_float(self, reasons: Mapping[Tensor, str], inputs: Boundary) -> None:
        for why in dict.fromkeys(reasons.values()):
            names = ", ".join(str(tensor) for tensor in reasons if reasons[tensor] == why)
            self.notes.append(f"Left in float32, {why}: {names}.")
        for tensor in reasons:
            inputs.pop(tensor, None)
            self._forms[tensor] = FLOAT

    def _floats(self, ends: Collection[Tensor]) -> dict[Tensor, str]:
        """Those that stay float whatever their bounds are, each with the reason."""
        return {tensor: why for tensor, why in self._reasons() if tensor in ends}

    def _reasons(self) -> Iterator[tuple[Tensor, str]]:
        for op in self.model.operators:
            if op.custom_code == DETECTION:
                yield from ((t, f"as apps expect of {DETECTION}") for t in op.outputs)
        for tensor in self._indices:
            yield tensor, "since ids or counts must arrive exactly"
        for group in self.ties.states if self._whole or self._indices else ():
            if any(map(self._holds_ids, group)):
                yield from ((tensor, "as state that holds ids or counts") for tensor in group)

    def _without_float(self, tensor: Tensor, limits: Domain, target: Target) -> None:
        """Gives an output the widest type with scale 1, unless that is known to change its ids."""
        widest = max(map(DType, target.io), key=lambda dtype: dtype.bits)
        form = _in_steps_of_one(limits, widest)
        if tensor not in self._whole or (form is None and limits[1] - limits[0] < _UNBOUNDED):
            raise RecipeError(
                f"the output {tensor} holds ids or counts, and {target.name} gives no type that "
                "keeps them; export them as an int32 output of their own, or accept rounded ones "
                "by naming the output under `ranges`"
            )
        self._forms[tensor] = form = form or Form.per_tensor(widest, 1)
        self.notes.append(
            f"The output {tensor} holds ids or counts: {widest} with scale 1, which keeps those "
            f"from {form.span[0]:g} to {form.span[1]:g}."
        )

    def _holds_ids(self, tensor: Tensor) -> bool:
        """Alone or beside other values. Flags of 0 and 1 survive the company."""
        if tensor in self._whole:
            return True
        if not (self._whole or self._indices):
            return False
        return any(
            t in self._indices or (t in self._whole and self._bounds[t] != (0, 1))
            for t in self.ties.sources([tensor])
        )

    @cached_property
    def _whole(self) -> set[Tensor]:
        return whole_numbers(self.model.operators)

    @cached_property
    def _bounds(self) -> dict[Tensor, Domain]:
        return bounds(self.model.operators)

    @cached_property
    def _indices(self) -> list[Tensor]:
        """The inputs from which values are only moved, or rounded, before they become integers."""
        read = [
            op.operands[0]
            for op in self.model.operators
            if op.kind == "CAST" and op.outputs[0].dtype in (DType.INT32, DType.INT64)
        ]
        rounded = [
            tensor.producer.operands[0]
            for tensor in self.ties.sources(read)
            if tensor.producer and tensor.producer.kind == "ROUND"
        ]
        inputs = {tensor for entry in self.model.entries for tensor in entry.inputs.values()}
        return [t for t in self.ties.sources(read + rounded) if t in inputs and t.is_float]


def _in_steps_of_one(limits: Domain, dtype: DType) -> Form | None:
    (low, high), (least, greatest) = limits, dtype.limits
    if least <= low and high <= greatest:
        return Form.per_tensor(dtype, 1)
    fits = dtype.bits == 8 and high - low <= greatest - least
    return Form.per_tensor(dtype, 1, least - int(low)) if fits else None
